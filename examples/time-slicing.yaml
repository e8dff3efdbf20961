# Two containers take turns on one GPU, with no limit on memory.
# The interval is Default, Short, Medium or Long.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: long-turns
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: TimeSlicing
                timeSlicingConfig:
                  interval: Long
---
apiVersion: v1
kind: Pod
metadata:
  name: taking-turns
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: long-turns}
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
