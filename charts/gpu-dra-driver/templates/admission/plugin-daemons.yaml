{{- /* As PodSettings.image_label in kubelet_plugin/mps/manifests.py. */}}
{{- define "gpu-dra.imageLabel" -}}
{{- $parts := list (include "gpu-dra.image" .) }}
{{- range .Values.imagePullSecrets }}
{{- $parts = append $parts .name }}
{{- end }}
{{- join "," $parts | sha256sum | trunc 16 }}
{{- end }}

{{- /* A plugin makes privileged pods. These policies keep it to the one in templates/. */}}
{{- define "gpu-dra.admission.pluginDaemons" }}
matchConstraints:
  resourceRules:
    - apiGroups: [apps, policy]
      apiVersions: [v1]
      resources: [deployments, poddisruptionbudgets]
      operations: [CREATE, UPDATE]
matchConditions: {{- include "gpu-dra.admission.fromPlugin" . | nindent 2 }}
variables:
  - name: node
    expression: {{ include "gpu-dra.admission.token" "node-name" }}
  - name: spec
    expression: dyn(object).spec
  - name: isBudget
    expression: request.kind.kind == 'PodDisruptionBudget'
  - name: pod
    expression: variables.spec.template.spec
  - name: container
    expression: variables.pod.containers[0]
  - name: isLeftToTheNextPolicy
    expression: >-
      request.operation == 'CREATE' &&
      {{ include "gpu-dra.admission.token" "pod-name" }}.startsWith('{{ include "gpu-dra.name" . }}-kubelet-plugin-') &&
      object.metadata.?labels[?'dra-driver.internal/image'].orValue('') != '{{ include "gpu-dra.imageLabel" . }}'
validations:
  - reason: Forbidden
    expression: >-
      'mps-control-daemon-' + variables.spec.?selector.?matchLabels[?'dra-driver.internal/daemon'].orValue('?') == object.metadata.name &&
      'dra-driver.internal/daemon' in object.metadata.?labels.orValue({})
    message: an MPS daemon's Deployment and budget must have the label of the daemon that they are named after, and select by it
  - reason: Forbidden
    expression: >-
      variables.isBudget || variables.spec.replicas <= 1 && !has(variables.pod.nodeName) &&
      {{ include "gpu-dra.admission.pinned" "variables.pod" }}
    messageExpression: "'an MPS daemon must be one pod with an affinity for the node ' + variables.node"
  - reason: Forbidden
    expression: >-
      variables.isBudget ||
      variables.spec.template.metadata.labels[?'app.kubernetes.io/component'].orValue('') == 'mps-control-daemon' &&
      size(variables.pod.containers) == 1 && !has(variables.pod.initContainers) &&
      variables.container.?command.orValue([]) == ['gpu-dra-mps-daemon', 'run'] &&
      !has(variables.container.lifecycle) &&
      ['startupProbe', 'readinessProbe', 'livenessProbe'].all(probe, !(probe in variables.container) ||
      variables.container[probe].?exec.?command.orValue([''])[0] == 'gpu-dra-mps-daemon')
    message: an MPS daemon must be labelled as one, and may run nothing but gpu-dra-mps-daemon
  # A node may read any Secret, and get a token of any account, that one of its pods names.
  - reason: Forbidden
    expression: >-
      variables.isBudget ||
      variables.pod.?serviceAccountName.orValue('default') in ['default', '{{ include "gpu-dra.pluginAccount" . }}'] &&
      !variables.pod.?automountServiceAccountToken.orValue(true) && !has(variables.pod.resourceClaims) &&
      variables.pod.?volumes.orValue([]).all(volume, has(volume.hostPath)) &&
      !has(variables.container.envFrom) &&
      variables.container.?env.orValue([]).all(it, it.name == 'NVIDIA_VISIBLE_DEVICES' && !has(it.valueFrom))
    message: an MPS daemon may have no other account, no token, no claim, no variable of its own, and no volume but host paths
  - reason: Forbidden
    expression: >-
      variables.isBudget || variables.isLeftToTheNextPolicy ||
      variables.container.image == {{ include "gpu-dra.image" . | toJson }} &&
      variables.pod.?imagePullSecrets.orValue([]).all(it, it in {{ .Values.imagePullSecrets | default list | toJson }})
    message: an MPS daemon must have the image {{ include "gpu-dra.image" . }}, and no pull secret but the chart's
{{- end }}

{{- /*
The parameter is the caller's own pod, so a plugin that a rollout has yet to replace keeps its
image. A list of images made by `lookup` would be wrong after `helm rollback`, and under Argo CD.
The API server tries every plugin's pod, so this policy skips a daemon labelled as up to date.
*/}}
{{- define "gpu-dra.admission.pluginImage" }}
paramKind: {apiVersion: v1, kind: Pod}
matchConstraints:
  namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: {{ include "gpu-dra.namespace" . | quote }}
  objectSelector:
    matchExpressions:
      - {key: dra-driver.internal/daemon, operator: Exists}
      - {key: dra-driver.internal/image, operator: NotIn, values: [{{ include "gpu-dra.imageLabel" . | quote }}]}
  resourceRules:
    - apiGroups: [apps]
      apiVersions: [v1]
      resources: [deployments]
      operations: [CREATE]
matchConditions:
  - name: from-this-pod
    expression: params != null && params.metadata.uid == {{ include "gpu-dra.admission.token" "pod-uid" }}
variables:
  - name: images
    expression: params.spec.containers.filter(it, it.name == 'gpus')[0].env.filter(it, it.name == 'IMAGE_NAME').map(it, it.value)
validations:
  - reason: Forbidden
    expression: >-
      object.spec.template.spec.containers.all(it, it.image in variables.images) &&
      object.spec.template.spec.?imagePullSecrets.orValue([]).all(it, dyn(it) in params.spec.?imagePullSecrets.orValue([]))
    messageExpression: >-
      'an MPS daemon must have the image ' + variables.images.join() + ", and no pull secret but its plugin's"
{{- end }}

{{- if include "gpu-dra.on" .Values.admission.plugin.enabled }}
{{- include "gpu-dra.admissionPolicy" (dict "root" . "name" "plugin-daemons" "spec" (include "gpu-dra.admission.pluginDaemons" .)) }}
{{- include "gpu-dra.admissionPolicy" (dict
  "root" .
  "name" "plugin-image"
  "spec" (include "gpu-dra.admission.pluginImage" .)
  "paramRef" (dict
    "namespace" (include "gpu-dra.namespace" .)
    "selector" (dict "matchLabels" (dict "app.kubernetes.io/component" "kubelet-plugin"))
    "parameterNotFoundAction" "Allow"
  )
) }}
{{- end }}
