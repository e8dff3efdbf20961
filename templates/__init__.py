"""The objects that the plugin creates for an MPS control daemon, as YAML."""
