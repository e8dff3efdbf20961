"""Taking the driver out of a cluster and off a node, and never from under a workload."""
