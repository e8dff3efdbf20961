"""Enough of CEL to find the mistakes that people make in device selectors."""
