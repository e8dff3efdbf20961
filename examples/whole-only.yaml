# A claim that insists on a whole GPU, in a cluster where a policy shares some of them.
# demo: values=replicas.yaml
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].sharingStrategy == 'None'
---
apiVersion: v1
kind: Pod
metadata:
  name: whole-only
spec:
  terminationGracePeriodSeconds: 2
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  resourceClaims: [{name: gpu, resourceClaimTemplateName: whole}]
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, infinity]
      resources: {claims: [{name: gpu}]}
