"""Reads the YAML and JSON files that people give to `gpu-dra`, as kubectl would."""
