{{- define "gpu-dra.admission.configs" }}
{{- $sections := include "gpu-dra.config.sections" . | fromYamlArray }}
{{- $entries := "(request.kind.kind == 'DeviceClass' ? dyn(object).spec.?config : request.kind.kind == 'ResourceClaim' ? dyn(object).spec.?devices.?config : dyn(object).spec.?spec.?devices.?config).orValue([])" }}
matchConstraints:
  resourceRules:
    # Their specs are immutable, and one that is there already must be able to lose its finalizer.
    - apiGroups: [resource.k8s.io]
      apiVersions: ["*"]
      resources: [resourceclaims, resourceclaimtemplates]
      operations: [CREATE]
    - apiGroups: [resource.k8s.io]
      apiVersions: ["*"]
      resources: [deviceclasses]
      operations: [CREATE, UPDATE]
matchConditions:
  - name: has-a-config-for-this-driver
    expression: {{ printf "%s.exists(entry, entry.?opaque.?driver.orValue('') == 'gpu.nvidia.com')" $entries | quote }}
  - name: is-new-or-changed
    expression: oldObject == null || dyn(oldObject).spec.?config != dyn(object).spec.?config
variables:
  - name: entries
    expression: {{ quote $entries }}
  - name: path
    expression: >-
      {'DeviceClass': 'spec', 'ResourceClaim': 'spec.devices', 'ResourceClaimTemplate': 'spec.spec.devices'}[request.kind.kind]
  # A section is a list of {path, value, kind}, one for each entry that has it.
  - name: parameters
    expression: >-
      variables.entries.transformList(index, entry,
      entry.?opaque.?driver.orValue('') == 'gpu.nvidia.com'
      {{- if include "gpu-dra.besideNvidias" . }}
      && entry.opaque.parameters.?kind.orValue('') != 'VfioDeviceConfig'
      {{- end }},
      {'path': dyn(variables.path + '.config[' + string(index) + '].opaque.parameters'),
      'value': dyn(entry.opaque.parameters), 'kind': dyn(entry.opaque.parameters.?kind.orValue(''))})
  {{- $all := list }}
  {{- range $sections }}
  {{- if .parent }}
  - name: {{ .name }}
    expression: >-
      variables.{{ .parent }}.filter(s, type(s.value.?{{ .name }}.orValue(null)) == map).map(s,
      {'path': dyn(s.path + '.{{ .name }}'), 'value': dyn(s.value.{{ .name }}), 'kind': dyn(s.kind)})
  {{- end }}
  - name: {{ .name }}Mistakes
    expression: |-
      variables.{{ .name }}.map(s,
        {{- include (empty .fields | ternary "gpu-dra.config.deviceMistakes" "gpu-dra.config.fieldMistakes") .fields | nindent 8 }}).join()
  {{- $all = append $all (printf "variables.%sMistakes" .name) }}
  {{- end }}
  - name: mistakes
    expression: {{ join " + " $all }}
validations:
  - expression: variables.mistakes == ''
    messageExpression: >-
      variables.mistakes.split('\n').transformList(index, text, index < 3 && text != '', text).join(', and ')
    message: the config for gpu.nvidia.com is not valid; `gpu-dra validate FILE` says why
{{- end }}

{{- if include "gpu-dra.on" .Values.admission.configs.enabled }}
{{- include "gpu-dra.admissionPolicy" (dict "root" . "name" "configs" "spec" (include "gpu-dra.admission.configs" .)) }}
{{- end }}
