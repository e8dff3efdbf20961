"""A small Kubernetes client that speaks plain JSON."""
