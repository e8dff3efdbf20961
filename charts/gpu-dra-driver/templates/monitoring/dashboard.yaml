{{- if include "gpu-dra.on" .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpu-dra.monitoringMetadata" (list . "dashboard" .Values.monitoring.dashboard) | nindent 2 }}
data:
  gpu-dra-driver.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
