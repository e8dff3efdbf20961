"""One run of nvidia-cuda-mps-control: its process, its commands, its limits and its folder."""
