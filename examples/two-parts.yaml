# Two equal parts of the same GPU add up: here, to half of its memory and threads.
# Install the chart with values/replicas.yaml first.
# demo: values=replicas.yaml
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-parts
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].sharingStrategy == 'MPS'
      constraints:
        - matchAttribute: gpu.nvidia.com/parentUUID
---
apiVersion: v1
kind: Pod
metadata:
  name: two-parts
spec:
  terminationGracePeriodSeconds: 2
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  resourceClaims: [{name: gpu, resourceClaimTemplateName: two-parts}]
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources: {claims: [{name: gpu}]}
