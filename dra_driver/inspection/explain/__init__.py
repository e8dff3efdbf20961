"""`gpu-dra explain`."""
