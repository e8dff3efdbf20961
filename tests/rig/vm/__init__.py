"""The virtual node: a real kubelet and containerd in QEMU, which never run on this machine."""
