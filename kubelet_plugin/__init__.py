"""Reports the GPUs of one node, and prepares claims for its kubelet."""
