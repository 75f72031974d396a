{{/* What the coordinator's, the workers' and the test's pods share. */}}

{{/*
A value as an argument or a variable, which the program will receive unchanged. Kubernetes expands
$(NAME) in both, and turns $$ into $. JSON keeps Helm from writing 1048576 as 1.048576e+06.
*/}}
{{- define "conclave.literal" -}}
{{ ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | quote }}
{{- end -}}

{{/* Takes a map, and gives list items. With "=", a value that starts with a dash is still a value. */}}
{{- define "conclave.flags" -}}
{{- range $name, $value := . }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- --{{ $name }}
{{- end }}
{{- else if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
{{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
- {{ include "conclave.literal" (printf "--%s=%s" $name $text) }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "conclave.arguments" -}}
{{- range . }}
- {{ include "conclave.literal" . }}
{{- end }}
{{- end -}}

{{- define "conclave.tlsFlags" -}}
{{- if .Values.controlTls.coordinatorSecret }}
- --control-tls-cert=/etc/conclave/tls/tls.crt
- --control-tls-key=/etc/conclave/tls/tls.key
- --control-tls-ca=/etc/conclave/tls/ca.crt
{{- end }}
{{- end -}}

{{/* Takes (list $ SETTING), and gives nothing if it is not set. The chart's Secret has each value under its setting's name. */}}
{{- define "conclave.secretKey" -}}
{{- $setting := get (first .).Values (last .) }}
{{- if $setting.existingSecret -}}
name: {{ $setting.existingSecret | quote }}
key: {{ $setting.key | quote }}
{{- else if or $setting.value (eq (last .) "clusterToken") -}}
name: {{ include "conclave.name" (first .) }}
key: {{ last . }}
{{- end }}
{{- end -}}

{{/* Takes (list $ VARIABLE SETTING). */}}
{{- define "conclave.secretVariable" -}}
{{- $name := index . 1 }}
{{- with include "conclave.secretKey" (list (first .) (last .)) }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: {{- . | nindent 6 }}
{{- end }}
{{- end -}}

{{/* Gives nothing unless each pod downloads the model to its node's own disk. */}}
{{- define "conclave.downloadsToNode" -}}
{{- $volume := .Values.model.volume }}
{{- if $volume }}
{{- if and (hasKey $volume "emptyDir") (not (get ($volume.emptyDir | default dict) "medium")) }}true{{ end }}
{{- else if not .Values.model.claim.size }}true{{ end }}
{{- end -}}

{{/* Takes (list $ RESOURCES). A node that is short of disk first evicts the pods that use more than they asked for. */}}
{{- define "conclave.resources" -}}
{{- $ := first . }}
{{- $resources := deepCopy (last .) }}
{{- $requests := $resources.requests | default dict }}
{{- $is_given := or (hasKey $requests "ephemeral-storage") (hasKey ($resources.limits | default dict) "ephemeral-storage") }}
{{- if and (include "conclave.downloadsToNode" $) $.Values.model.downloadSize (not $is_given) }}
{{- $_ := set $resources "requests" (set $requests "ephemeral-storage" $.Values.model.downloadSize) }}
{{- end }}
{{- toYaml $resources }}
{{- end -}}

{{/* Takes (list $ DEFAULTS OVERRIDES). `env` comes between the two maps. */}}
{{- define "conclave.env" -}}
{{- $ := first . }}
{{- $variables := dict "HOME" "/tmp" "HF_HUB_CACHE" "/models" }}
{{- /* By default the kubelet starts to evict pods when less than 10% or 15% of a disk is free. */}}
{{- if include "conclave.downloadsToNode" $ }}{{ $_ := set $variables "CONCLAVE_DISK_RESERVE_PERCENT" 15 }}{{ end }}
{{- range list (index . 1) $.Values.env (last .) }}
{{- range $name, $value := . }}{{ $_ := set $variables $name $value }}{{ end }}
{{- end }}
{{- range $name, $value := $variables }}
{{- if kindIs "map" $value }}
- name: {{ $name | quote }}
  {{- toYaml $value | nindent 2 }}
{{- else if not (kindIs "invalid" $value) }}
- name: {{ $name | quote }}
  value: {{ include "conclave.literal" $value }}
{{- end }}
{{- end }}
{{- include "conclave.secretVariable" (list $ "CONCLAVE_CLUSTER_TOKEN" "clusterToken") }}
{{- include "conclave.secretVariable" (list $ "HF_TOKEN" "huggingFaceToken") }}
{{- end -}}

{{- define "conclave.image" -}}
{{- $tag := .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion .Values.workers.device) -}}
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{- define "conclave.program" -}}
{{ include "conclave.image" . }}
command: [conclave]
{{- end -}}

{{- define "conclave.mounts" -}}
- name: models
  mountPath: /models
  readOnly: {{ hasPrefix "/" .Values.model.name }}
- name: tmp
  mountPath: /tmp
{{- if .Values.controlTls.coordinatorSecret }}
- name: tls
  mountPath: /etc/conclave/tls
  readOnly: true
{{- end }}
{{- end -}}

{{/*
The kubelet gives all of a volume's files to fsGroup unless its source is read-only, whatever the
mount says. These are all the kinds of source that have the field.
*/}}
{{- define "conclave.modelSource" -}}
{{- $volume := deepCopy .Values.model.volume }}
{{- $kinds := list "awsElasticBlockStore" "azureDisk" "azureFile" "cephfs" "cinder" "csi" "fc" "flexVolume" "gcePersistentDisk" }}
{{- $kinds = concat $kinds (list "glusterfs" "iscsi" "nfs" "persistentVolumeClaim" "portworxVolume" "quobyte" "rbd" "scaleIO" "storageos") }}
{{- if hasPrefix "/" .Values.model.name }}
{{- range $kind, $source := $volume }}
{{- if has $kind $kinds }}{{ $_ := set $source "readOnly" true }}{{ end }}
{{- end }}
{{- end }}
{{- toYaml $volume }}
{{- end -}}

{{/* Takes (list $ TLS_SECRET). */}}
{{- define "conclave.volumes" -}}
{{- $ := first . -}}
- name: models
  {{- if $.Values.model.volume }}
  {{- include "conclave.modelSource" $ | nindent 2 }}
  {{- else if $.Values.model.claim.size }}
  persistentVolumeClaim:
    claimName: {{ include "conclave.name" $ }}-models
  {{- else }}
  emptyDir: {}
  {{- end }}
- name: tmp
  emptyDir: {}
{{- with last . }}
- name: tls
  secret:
    secretName: {{ . | quote }}
    defaultMode: 0440
{{- end }}
{{- end -}}

{{/* Takes (list $ SETTINGS), the latter being `coordinator` or `workers`. */}}
{{- define "conclave.podSettings" -}}
{{- $ := first . -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml $.Values.podSecurityContext | nindent 2 }}
{{- with $.Values.serviceAccountName }}
serviceAccountName: {{ . | quote }}
{{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- $placement := pick (last .) "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{- range $name, $value := $placement }}
{{- if $value }}
{{ dict $name $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/* A drain, and then time to exit. */}}
{{- define "conclave.gracePeriod" -}}
{{ add (get .Values.flags "drain-timeout-seconds") 10 }}
{{- end -}}

{{/* Takes (list PATH PORT SECONDS): a probe that gives up when it has failed for longer than that. */}}
{{- define "conclave.probe" -}}
httpGet:
  path: {{ first . }}
  port: {{ index . 1 }}
periodSeconds: 5
timeoutSeconds: 4
failureThreshold: {{ add (div (add (last .) 4) 5) 1 }}
{{- end -}}
