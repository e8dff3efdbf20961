{{- /* RBAC cannot tell one node's plugin from another's. Its token can: it names the pod's node. */}}
{{- define "gpu-dra.admission.pluginNode" }}
matchConstraints:
  resourceRules:
    - apiGroups: [dra-driver.internal]
      apiVersions: ["*"]
      resources: [gpunodes]
      operations: [CREATE, UPDATE, DELETE]
    - apiGroups: [apps, policy]
      apiVersions: [v1]
      resources: [deployments, poddisruptionbudgets]
      operations: [CREATE, UPDATE, DELETE]
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [pods]
      operations: [DELETE]
    - apiGroups: [resource.k8s.io]
      apiVersions: ["*"]
      resources: [resourceclaims/status]
      operations: [UPDATE]
matchConditions: {{- include "gpu-dra.admission.fromPlugin" . | nindent 2 }}
variables:
  - name: node
    expression: {{ include "gpu-dra.admission.token" "node-name" }}
  - name: kind
    expression: request.kind.kind
  - name: versions
    expression: "[dyn(oldObject), dyn(object)].filter(it, it != null)"
  - name: who
    expression: "'the kubelet plugin of ' + variables.node"
  - name: foreignDevices
    expression: >-
      variables.versions.map(it, it.?status.?devices.orValue([])
      .filter(device, device.driver != 'gpu.nvidia.com' || device.pool != variables.node))
validations:
  - reason: Forbidden
    expression: variables.kind != 'GpuNode' || variables.versions.all(it, it.metadata.name == variables.node)
    messageExpression: variables.who + ' may write only the GpuNode of that name'
  # Ours are owned by their Node. NVIDIA's, which an adopted claim brings, have a nodeName.
  - reason: Forbidden
    expression: >-
      !(variables.kind in ['Deployment', 'PodDisruptionBudget']) || variables.versions.all(it,
      it.metadata.name.startsWith('mps-control-daemon-') && (
      it.metadata.?ownerReferences.orValue([]).map(owner, owner.kind + '/' + owner.name) == ['Node/' + variables.node] ||
      request.operation == 'DELETE' && it.spec.?template.?spec.?nodeName.orValue('') == variables.node))
    messageExpression: variables.who + " may write only the objects of that node's MPS daemons"
  # A pod that waits for the scheduler is tied to its node by affinity alone.
  - reason: Forbidden
    expression: >-
      variables.kind != 'Pod' || variables.versions.all(it,
      it.metadata.?labels[?'app.kubernetes.io/component'].orValue('') == 'mps-control-daemon' &&
      (has(it.spec.nodeName) ? it.spec.nodeName == variables.node : {{ include "gpu-dra.admission.pinned" "it.spec" }}))
    messageExpression: variables.who + " may delete only the pods of that node's MPS daemons"
  # The API server itself takes an entry only for a device that is allocated to the claim.
  - reason: Forbidden
    expression: >-
      variables.kind != 'ResourceClaim' ||
      variables.versions[0].status.?allocation == variables.versions[1].status.?allocation &&
      variables.versions[0].status.?reservedFor == variables.versions[1].status.?reservedFor &&
      size(variables.foreignDevices[0]) == size(variables.foreignDevices[1]) &&
      variables.foreignDevices[0].all(device, device in variables.foreignDevices[1])
    messageExpression: variables.who + " may change only the entries of that node's GPUs in status.devices"
{{- end }}

{{- if include "gpu-dra.on" .Values.admission.plugin.enabled }}
{{- include "gpu-dra.admissionPolicy" (dict "root" . "name" "plugin-node" "spec" (include "gpu-dra.admission.pluginNode" .)) }}
{{- end }}
