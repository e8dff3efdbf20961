{{- define "gpu-dra.takeover.rules" }}
# To remove the MPS daemon of an adopted claim. Its name cannot be known beforehand.
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, delete]
{{- end }}

{{- with .Values.takeover.namespace }}
{{- include "gpu-dra.rbac" (dict
  "root" $
  "name" (printf "%s-takeover" (include "gpu-dra.name" $))
  "account" (include "gpu-dra.pluginAccount" $)
  "namespace" .
  "namespaceRules" (include "gpu-dra.takeover.rules" $)
) }}
{{- end }}
