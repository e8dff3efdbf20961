"""What the plugin leaves on a node, shared with `gpu-dra cleanup`."""
