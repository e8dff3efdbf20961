"""`gpu-dra status`."""
