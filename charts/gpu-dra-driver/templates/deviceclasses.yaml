{{- $apiVersion := include "gpu-dra.resourceApiVersion" . }}
{{- range $type := list "gpu" "mig" }}
---
apiVersion: {{ $apiVersion }}
kind: DeviceClass
metadata:
  name: {{ $type }}.nvidia.com
  labels: {{- include "gpu-dra.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
  {{- if and (eq $type "gpu") (eq $apiVersion "resource.k8s.io/v1") $.Values.extendedResourceName }}
  extendedResourceName: {{ $.Values.extendedResourceName }}
  {{- end }}
{{- end }}
