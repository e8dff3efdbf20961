{{- if include "gpu-dra.on" .Values.serviceAccount.create }}
{{- range list (include "gpu-dra.pluginAccount" .) (include "gpu-dra.controllerAccount" .) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  namespace: {{ include "gpu-dra.namespace" $ }}
  labels: {{- include "gpu-dra.labels" $ | nindent 4 }}
  {{- with $.Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
