# MIG devices are carved from one 40 GB A100 as pods need them: a 3g.20gb under MPS, and two 1g.5gb.
# The pod that wants the 7g.40gb waits until those have gone. The GPU must be in MIG mode.
# demo: values=dynamic-mig.yaml
# demo: gates=DRAPartitionableDevices
# demo: gpus=empty-mig-a100
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: half
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: mig.nvidia.com
          selectors:
            - cel:
                expression: device.attributes["gpu.nvidia.com"].profile == "3g.20gb"
    config:
      - opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: resource.nvidia.com/v1beta1
            kind: MigDeviceConfig
            sharing:
              strategy: MPS
              mpsConfig:
                defaultActiveThreadPercentage: 50
                defaultPinnedDeviceMemoryLimit: 8Gi
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: small-1
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: mig.nvidia.com
          selectors:
            - cel:
                expression: device.attributes["gpu.nvidia.com"].profile == "1g.5gb"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: small-2
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: mig.nvidia.com
          selectors:
            - cel:
                expression: device.attributes["gpu.nvidia.com"].profile == "1g.5gb"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: full
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: mig.nvidia.com
          selectors:
            - cel:
                expression: device.attributes["gpu.nvidia.com"].profile == "7g.40gb"
---
apiVersion: v1
kind: Pod
metadata:
  name: half
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimName: half}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata:
  name: small-1
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimName: small-1}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata:
  name: small-2
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimName: small-2}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata:
  name: full
  annotations:
    demo/waits: "true"
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimName: full}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
