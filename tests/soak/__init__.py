"""`make soak`: thousands of claims on one node, with random faults, and a real API server."""
