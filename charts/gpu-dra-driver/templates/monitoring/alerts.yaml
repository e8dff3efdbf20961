{{- if include "gpu-dra.on" .Values.monitoring.alerts.enabled }}
{{- include "gpu-dra.requireOperator" (list . "PrometheusRule" "monitoring.alerts.enabled") }}
{{- if not (include "gpu-dra.metricsPort" .Values.controller.metrics) }}
{{- fail "monitoring.alerts.enabled needs controller.metrics.enabled, or GpuDraControllerHasNoLeader would always fire" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "gpu-dra.monitoringMetadata" (list . "alerts" .Values.monitoring.alerts) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
