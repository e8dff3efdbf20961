# Two GPUs that are linked by NVLink. For two under one PCIe root, or on one NUMA node, match
# resource.kubernetes.io/pcieRoot or resource.kubernetes.io/numaNode instead.
# demo: gpus=nvlink-pairs
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: linked-pair
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
      constraints:
        - matchAttribute: gpu.nvidia.com/nvlinkGroup
---
apiVersion: v1
kind: Pod
metadata:
  name: linked-pair
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: linked-pair}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
