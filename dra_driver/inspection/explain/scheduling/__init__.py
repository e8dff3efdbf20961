"""Why the scheduler places a pod nowhere, found by retracing its steps."""
