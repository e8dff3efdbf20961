"""This node as the API server knows it, and the GpuNode that tells it more."""
