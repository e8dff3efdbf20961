"""What is known of each node, and whether its devices may be on offer."""
