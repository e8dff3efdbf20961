"""Ways to make the plugin fail, shared by the property test, the cluster tests and the soak."""
