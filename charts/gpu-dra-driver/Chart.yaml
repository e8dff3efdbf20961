apiVersion: v2
name: gpu-dra-driver
description: A Kubernetes DRA driver for NVIDIA GPUs whose MPS works on any driver root
type: application
version: 0.1.0
appVersion: "0.1.0"
# There is no kubeVersion: `helm template` would compare it with a made-up version. The chart
# checks for the DRA API itself.
