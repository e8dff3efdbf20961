"""Searching one driver root."""
