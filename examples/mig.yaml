# A pod gets one MIG device. The GPU must already be partitioned; 1g.5gb is a profile of the
# 40 GB A100. To see the device:
#   kubectl exec one-mig-device -- nvidia-smi -L
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: small-mig-device
spec:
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
apiVersion: v1
kind: Pod
metadata:
  name: one-mig-device
spec:
  terminationGracePeriodSeconds: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: small-mig-device}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
