{{- define "conclave.coordinatorFlags" -}}
{{- $model := .Values.model }}
{{- include "conclave.flags" (dict "model" $model.name "revision" $model.revision) }}
{{- range $model.servedNames }}
{{- include "conclave.flags" (dict "served-model-name" .) }}
{{- end }}
{{- include "conclave.flags" (dict "host" .Values.listenAddress "log-format" .Values.logFormat) }}
- --port=8000
{{- if not (get .Values.flags "disable-grpc") }}
- --grpc-port=50051
{{- end }}
- --control-port=29550
- --data-parallel-size={{ mul .Values.workers.pods .Values.workers.ranksPerPod }}
{{- include "conclave.tlsFlags" . }}
{{- include "conclave.flags" .Values.flags }}
{{- include "conclave.arguments" .Values.coordinator.extraArgs }}
{{- end -}}

{{- define "conclave.coordinatorContainer" -}}
{{ include "conclave.program" . }}
env:
  {{- /* A CUDA image would otherwise be given every GPU of its node. */}}
  {{- include "conclave.env" (list . (dict "NVIDIA_VISIBLE_DEVICES" "void") dict) | indent 2 }}
  {{- include "conclave.secretVariable" (list . "CONCLAVE_API_KEY" "apiKey") | indent 2 }}
resources: {{- include "conclave.resources" (list . .Values.coordinator.resources) | nindent 2 }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
volumeMounts: {{- include "conclave.mounts" . | nindent 2 }}
{{- end -}}

{{- $settings := .Values.coordinator -}}
{{- $selector := include "conclave.selector" (list . "coordinator") -}}
{{- $annotations := deepCopy $settings.podAnnotations -}}
{{- with .Values.apiKey.value }}{{ $_ := set $annotations "checksum/api-key" (sha256sum .) }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "conclave.name" . }}-coordinator
  labels: {{- include "conclave.labels" (list . "coordinator") | nindent 4 }}
spec:
  replicas: 1
  # A second coordinator could not become ready while the first one has the workers.
  strategy:
    type: Recreate
  progressDeadlineSeconds: {{ add $settings.startupSeconds .Values.workers.startupSeconds }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "conclave.withLabels" (list $selector $settings.podLabels) | nindent 8 }}
      annotations: {{- toYaml $annotations | nindent 8 }}
    spec:
      {{- include "conclave.podSettings" (list . $settings) | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "conclave.gracePeriod" . }}
      # Process 1 ignores a signal that it has no handler for, and a download has none for SIGTERM.
      shareProcessNamespace: true
      {{- if .Values.check.enabled }}
      initContainers:
        - name: check
          {{- include "conclave.coordinatorContainer" . | nindent 10 }}
          args:
            - check
            {{- include "conclave.flags" (dict "gpu" .Values.check.gpu) | indent 12 }}
            {{- include "conclave.coordinatorFlags" . | indent 12 }}
      {{- end }}
      containers:
        - name: coordinator
          {{- include "conclave.coordinatorContainer" . | nindent 10 }}
          args:
            - coordinator
            {{- include "conclave.coordinatorFlags" . | indent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            {{- if not (get .Values.flags "disable-grpc") }}
            - {name: grpc, containerPort: 50051}
            {{- end }}
            - {name: control, containerPort: 29550}
          startupProbe: {{- include "conclave.probe" (list "/live" "http" $settings.startupSeconds) | nindent 12 }}
          livenessProbe: {{- include "conclave.probe" (list "/live" "http" 30) | nindent 12 }}
          # /health fails during a recovery, but requests are accepted and wait. There is no other
          # coordinator to send them to, so it stays in the Service for as long as they would wait.
          readinessProbe: {{- include "conclave.probe" (list "/health" "http" (get .Values.flags "recovery-timeout-seconds")) | nindent 12 }}
      volumes: {{- include "conclave.volumes" (list . .Values.controlTls.coordinatorSecret) | nindent 8 }}
