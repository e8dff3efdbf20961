"""What the plugin tells of its work: Prometheus metrics, and the limits in a claim's status."""
