"""What a container runtime is told to give a container, in the Container Device Interface."""
