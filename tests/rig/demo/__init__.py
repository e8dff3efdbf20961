"""`make demo`: run a manifest on the local cluster, and show each step."""
