{{- with include "gpu-dra.refusals" . }}
{{- fail (printf "these values ask for what this driver cannot do:%s" .) }}
{{- end }}
