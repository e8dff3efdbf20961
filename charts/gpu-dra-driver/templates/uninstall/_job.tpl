{{/*
A hook Job that runs where the controller may. Takes a dict of root, name, hook, account and
command. A failed Job stays, for its log; Helm 3.18 and later also print that log.
*/}}
{{- define "gpu-dra.hookJob" -}}
{{- $values := .root.Values.controller -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .name }}
  namespace: {{ include "gpu-dra.namespace" .root }}
  labels: {{- include "gpu-dra.labels" .root | nindent 4 }}
  annotations:
    helm.sh/hook: {{ .hook }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # Within Helm's default timeout, so that a pod that cannot start ends as a failed Job.
  activeDeadlineSeconds: 280
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- include "gpu-dra.componentLabels" (list .root "uninstall") | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ .account }}
      enableServiceLinks: false
      {{- include "gpu-dra.podPlacement" (list .root $values) | trim | nindent 6 }}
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
          resources: {{- toYaml $values.containers.controller.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
