"""The rows that measure a node."""
