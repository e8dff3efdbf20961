"""Finds out whether a node can serve GPU claims, and if not, why."""
