{{- define "gpu-dra.controller.clusterRules" }}
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch, create, update, delete]
# It marks a GpuNode as not ready once its plugin's pod is gone.
- apiGroups: [dra-driver.internal]
  resources: [gpunodes]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
# The check before an uninstall runs under this account.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [list]
{{- end }}

{{- define "gpu-dra.controller.namespaceRules" }}
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]
# RBAC cannot limit a create by name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [gpu-dra-controller]
  verbs: [get, update]
{{- end }}

{{- include "gpu-dra.rbac" (dict
  "root" .
  "name" (printf "%s-controller" (include "gpu-dra.name" .))
  "account" (include "gpu-dra.controllerAccount" .)
  "clusterRules" (include "gpu-dra.controller.clusterRules" .)
  "namespaceRules" (include "gpu-dra.controller.namespaceRules" .)
) }}
