# Two containers share one GPU under MPS. Each CUDA process may use half of its threads and 10 GiB.
# To read a limit back from the daemon:
#   echo get_default_active_thread_percentage | kubectl exec -i two-clients -- nvidia-cuda-mps-control
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: half-each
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
                strategy: MPS
                mpsConfig:
                  defaultActiveThreadPercentage: 50
                  defaultPinnedDeviceMemoryLimit: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: two-clients
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: half-each}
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
