"""Runs NVIDIA's MPS control daemon and keeps it within its limits. Standard library only."""
