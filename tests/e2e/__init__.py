"""The built image and the chart, on a real kubelet and containerd. See docs/e2e.md."""
