{{- if include "gpu-dra.on" .Values.uninstallHooks.enabled }}
{{- /* The Job's name is all that an older Helm prints when it fails. */}}
{{ include "gpu-dra.hookJob" (dict
  "root" .
  "name" (printf "%s-check-no-gpu-in-use" (include "gpu-dra.name" .))
  "hook" "pre-delete"
  "account" (include "gpu-dra.controllerAccount" .)
  "command" (list "gpu-dra" "uninstall-check")
) }}
{{- end }}
