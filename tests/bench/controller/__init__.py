"""The rows that measure the controller."""
