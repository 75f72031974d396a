{{- /* What values.schema.json cannot say, or not clearly. */ -}}
{{- $workers := .Values.workers -}}
{{- $ranks := mul $workers.pods $workers.ranksPerPod -}}
{{- if gt $ranks 1024 -}}
{{- fail "workers.pods times workers.ranksPerPod must be at most 1024" -}}
{{- end -}}
{{- if mod $ranks (get .Values.flags "expert-parallel-size" | default 1) -}}
{{- fail (printf "flags.expert-parallel-size must divide the %d ranks" $ranks) -}}
{{- end -}}
{{- if and (eq $workers.kind "LeaderWorkerSet") (mod $workers.pods $workers.leaderWorkerSet.size) -}}
{{- fail "workers.leaderWorkerSet.size must divide workers.pods" -}}
{{- end -}}
{{- if and (hasPrefix "/" .Values.model.name) (not .Values.model.volume) -}}
{{- fail "model.name is a folder, so model.volume must say where it is" -}}
{{- end -}}
{{- if and $workers.cacheVolume (not (regexMatch "^/cache(/|$)" (get .Values.flags "kv-offloading-dir" | toString))) -}}
{{- fail "workers.cacheVolume needs flags.kv-offloading-dir to be /cache, or a folder in it" -}}
{{- end -}}
{{- if and $workers.hostNetwork .Values.networkPolicy.enabled -}}
{{- fail "workers.hostNetwork needs networkPolicy.enabled=false, since a policy cannot select such pods" -}}
{{- end -}}
{{- if ne (empty .Values.controlTls.coordinatorSecret) (empty .Values.controlTls.workerSecret) -}}
{{- fail "controlTls needs both coordinatorSecret and workerSecret" -}}
{{- end -}}
{{- range $name, $setting := pick .Values "apiKey" "huggingFaceToken" -}}
{{- if and $setting.value $setting.existingSecret -}}
{{- fail (printf "%s takes a value or an existingSecret, not both" $name) -}}
{{- end -}}
{{- end -}}
