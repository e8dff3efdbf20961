"""From the configuration of NVIDIA's device plugin to this chart's Helm values."""
