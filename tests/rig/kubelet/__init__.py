"""A stand-in for the kubelet, which runs each pod's real command with just that pod's mounts.

A real kubelet rewrites the cgroups and kernel settings of its machine, so it runs only in the
virtual node of `make e2e`.
"""
