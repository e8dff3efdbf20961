{{/*
A hook Job that runs where the controller may. Takes a dict of root, name, hook, account, command
and optionally weight. With claimTemplate it gets that claim, and runs where the plugin may.
A failed Job stays, for its log; Helm 3.18 and later also print that log.
*/}}
{{- define "gpu-dra.hookJob" -}}
{{- $values := .root.Values.controller }}
{{- $placement := $values }}
{{- $resources := $values.containers.controller.resources | default dict }}
{{- if .claimTemplate }}
{{- $placement = merge (pick $values "podSecurityContext") (pick .root.Values.kubeletPlugin "nodeSelector" "affinity" "tolerations") }}
{{- $resources = merge (dict "claims" (list (dict "name" "gpu"))) $resources }}
{{- end -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .name }}
  namespace: {{ include "gpu-dra.namespace" .root }}
  labels: {{- include "gpu-dra.labels" .root | nindent 4 }}
  annotations:
    helm.sh/hook: {{ .hook }}
    helm.sh/hook-weight: {{ .weight | default 1 | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # Within Helm's default timeout, so that a pod that cannot start ends as a failed Job.
  activeDeadlineSeconds: 280
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- include "gpu-dra.componentLabels" (list .root (eq .hook "test" | ternary "test" "uninstall")) | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ .account }}
      enableServiceLinks: false
      {{- include "gpu-dra.podPlacement" (list .root $placement) | trim | nindent 6 }}
      {{- with .claimTemplate }}
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: {{ . }}}
      {{- end }}
      containers:
        - name: gpu-dra
          image: {{ include "gpu-dra.image" .root | quote }}
          imagePullPolicy: {{ .root.Values.image.pullPolicy }}
          command: {{ toJson .command }}
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          securityContext: {{- toYaml $values.containers.controller.securityContext | nindent 12 }}
          resources: {{- toYaml $resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
