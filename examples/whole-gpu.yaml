# Two pods get one whole GPU each. To see which:
#   kubectl exec whole-gpu-a -- nvidia-smi -L
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: whole-gpu-a
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: one-gpu}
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
  name: whole-gpu-b
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: one-gpu}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
