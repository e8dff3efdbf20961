"""Checks manifests with no cluster: what would be refused, and what is surely unmeant."""
