{{/*
The keys of NVIDIA's chart for what this driver lacks. One that asks for a feature fails the
install. One that only spells out NVIDIA's default gets a warning in the notes.
*/}}

{{- define "gpu-dra.ownGates" -}}
DynamicMIG MPSSupport NVMLDeviceHealthCheck TimeSlicingSettings
{{- end }}

{{/* Not empty if NVIDIA's driver may serve other nodes of this cluster. */}}
{{- define "gpu-dra.besideNvidias" -}}
{{ .Values.takeover.namespace | default (include "gpu-dra.off" .Values.deviceClasses.create) }}
{{- end }}

{{/* Gates whose feature is missing here, with what to do instead. */}}
{{- define "gpu-dra.missingGates" -}}
ConsumableShares: set sharingPolicies
DRAListTypeAttributes: numaNode is published as a single int
DeviceMetadata: read a device's attributes from its ResourceSlice
FabricManagerPartitioning: activate fabric partitions outside the driver
HostManagedIMEXDaemon: run NVIDIA's chart beside this one, with resources.gpus.enabled=false
NodeLocalFabricIPC: run NVIDIA's chart beside this one, with resources.gpus.enabled=false
PassthroughSupport: keep NVIDIA's driver on the nodes that pass GPUs to virtual machines
{{- end }}

{{/* One line for each value that cannot be honoured. */}}
{{- define "gpu-dra.refusals" -}}
{{- $values := .Values | toJson | fromJson }}
{{- range $gate, $instead := include "gpu-dra.missingGates" . | fromYaml }}
{{- if include "gpu-dra.on" (dig "featureGates" $gate false $values) }}
- featureGates.{{ $gate }} is not supported: remove it; {{ $instead }}
{{- end }}
{{- end }}
{{- if include "gpu-dra.off" (dig "resources" "gpus" "enabled" true $values) }}
- resources.gpus.enabled is false, but GPUs are all that this driver serves: for ComputeDomains alone, install NVIDIA's chart
{{- end }}
{{- if ne (dig "resources" "computeDomains" "imex" "mode" "driverManaged" $values) "driverManaged" }}
- resources.computeDomains.imex.mode asks for ComputeDomains, which are not supported: remove it, and run NVIDIA's chart beside this one, with resources.gpus.enabled=false
{{- end }}
{{- if include "gpu-dra.on" (dig "kubeletPlugin" "containers" "computeDomains" "gpuCliqueLabelEnabled" false $values) }}
- kubeletPlugin.containers.computeDomains.gpuCliqueLabelEnabled is not supported: remove it, and let GPU Feature Discovery set the label
{{- end }}
{{- if not (has (toString (.Values.consumableShares | default "")) (list "" "disabled")) }}
- consumableShares is not supported: remove it, and set sharingPolicies
{{- end }}
{{- if .Values.namespace }}
- namespace is not a value: use helm's --namespace, or namespaceOverride
{{- end }}
{{- if .Values.nvidiaCtkPath }}
- nvidiaCtkPath is not a value: no container toolkit is needed; for its hooks, set nvidiaCDIHookPath
{{- end }}
{{- if not (has (toString (dig "kubeletPlugin" "updateStrategy" "rollingUpdate" "maxSurge" 0 $values)) (list "0" "0%")) }}
- kubeletPlugin.updateStrategy.rollingUpdate.maxSurge is not supported, as a node runs one plugin at a time: use maxUnavailable
{{- end }}
{{- if not (include "gpu-dra.on" (dig "kubeletPlugin" "containers" "gpus" "securityContext" "privileged" false $values)) }}
- kubeletPlugin.containers.gpus.securityContext.privileged must be true: the plugin opens GPUs and mounts /dev/shm for MPS
{{- end }}
{{- end }}

{{/* One line for each value that has no effect, where the user may expect one. */}}
{{- define "gpu-dra.warnings" -}}
{{- $values := .Values | toJson | fromJson }}
{{- if include "gpu-dra.namesNvidiasImage" . }}
- image.repository and image.tag name NVIDIA's image, which lacks this driver's programs, so {{ include "gpu-dra.image" . }} is used instead.
{{- else if has (base .Values.image.repository) (list "k8s-dra-driver" "k8s-dra-driver-gpu" "dra-driver-nvidia-gpu") }}
- image.repository looks like a mirror of NVIDIA's image. If it is one, no pod will start: set it to an image of this driver.
{{- end }}
{{- if not (contains "/" (include "gpu-dra.image" .)) }}
- The image {{ include "gpu-dra.image" . }} names no registry, so it runs only on nodes that hold it already. Otherwise push it, and set image.repository.
{{- end }}
{{- if or (include "gpu-dra.on" (dig "resources" "computeDomains" "enabled" false $values)) (include "gpu-dra.on" (get $values "resources.computeDomains.enabled")) }}
- resources.computeDomains.enabled is ignored: this driver has no ComputeDomains. For multi-node NVLink, run NVIDIA's chart beside it, with resources.gpus.enabled=false.
{{- end }}
{{- if include "gpu-dra.off" (get $values "resources.gpus.enabled") }}
- The dotted key resources.gpus.enabled is ignored, as in NVIDIA's chart: GPUs are served.
{{- end }}
{{- if include "gpu-dra.on" (dig "webhook" "enabled" false $values) }}
- webhook.enabled is ignored: admission.configs checks configs, with no webhook or certificate.
{{- end }}
{{- if .Values.controller.metrics.profilePath }}
- controller.metrics.profilePath is ignored: this driver serves no profiles.
{{- end }}
{{- if include "gpu-dra.off" (dig "controller" "leaderElection" "enabled" true $values) }}
- controller.leaderElection.enabled is ignored: controllers always hold a Lease.
{{- end }}
{{- if compact (values (dig "controller" "containers" "computeDomain" dict $values)) }}
- controller.containers.computeDomain is ignored: use controller.containers.controller.
{{- end }}
{{- if include "gpu-dra.on" .Values.maskNvidiaDriverParams }}
- maskNvidiaDriverParams is ignored: /proc/driver/nvidia/params is left as it is.
{{- end }}
{{- $quiet := concat (include "gpu-dra.ownGates" . | splitList " ") (include "gpu-dra.missingGates" . | fromYaml | keys) }}
{{- range $gate, $_ := .Values.featureGates }}
{{- if not (has $gate $quiet) }}
- featureGates.{{ $gate }} is ignored: this driver has no such gate.
{{- end }}
{{- end }}
{{- if and (eq (include "gpu-dra.namespace" .) "default") (not (include "gpu-dra.on" .Values.allowDefaultNamespace)) }}
- The driver runs privileged pods in the namespace "default". Prefer one of its own, or set allowDefaultNamespace.
{{- end }}
{{- end }}
