"""MPS control daemons, as the plugin sees them."""
