"""`gpu-dra`, the command for people."""
