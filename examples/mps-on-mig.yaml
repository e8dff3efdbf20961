# Two containers share one MIG device under MPS. The GPU must already be partitioned; 3g.20gb is a
# profile of the 40 GB A100.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: half-a-mig-device-each
spec:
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
apiVersion: v1
kind: Pod
metadata:
  name: two-mig-clients
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: half-a-mig-device-each}
  containers:
    - name: first
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
    - name: second
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
