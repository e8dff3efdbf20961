{{- range $component, $values := dict "controller" .Values.controller "kubelet-plugin" .Values.kubeletPlugin }}
{{- if include "gpu-dra.on" $values.networkPolicy.enabled }}
---
# Only the API server is called. The kubelet's probes are exempt from every policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gpu-dra.name" $ }}-{{ $component }}
  namespace: {{ include "gpu-dra.namespace" $ }}
  labels: {{- include "gpu-dra.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "gpu-dra.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- with include "gpu-dra.metricsPort" $values.metrics }}
  ingress:
    - ports:
        - {protocol: TCP, port: {{ int . }}}
  {{- end }}
  egress:
    - ports:
        - {protocol: TCP, port: 443}
        - {protocol: TCP, port: 6443}
{{- end }}
{{- end }}
