"""From a GpuNode's status to the writes that publish it. Nothing here calls the API server."""
