{{- define "conclave.clientContainer" -}}
{{ include "conclave.image" . }}
env:
  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
  {{- include "conclave.secretVariable" (list . "CONCLAVE_API_KEY" "apiKey") | indent 2 }}
resources:
  limits: {cpu: 250m, memory: 256Mi}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
{{- end -}}

{{- /* Conclave's own clients use gRPC. */ -}}
{{- $over_http := get .Values.flags "disable-grpc" -}}
{{- $url := printf "http://%s:%d" (include "conclave.name" .) (int .Values.service.httpPort) -}}
{{- $server := printf "--server=%s:%d" (include "conclave.name" .) (int .Values.service.grpcPort) -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "conclave.name" . }}-test
  labels: {{- include "conclave.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "conclave.podSettings" (list . (pick .Values.coordinator "nodeSelector" "tolerations")) | nindent 2 }}
  restartPolicy: Never
  {{ if .Values.test.question }}initContainers{{ else }}containers{{ end }}:
    - name: status
      {{- include "conclave.clientContainer" . | nindent 6 }}
      {{- if $over_http }}
      command: [curl, --silent, --show-error, --fail-with-body]
      args: [{{ printf "%s/health" $url | quote }}]
      {{- else }}
      command: [conclave]
      args: [status, {{ $server | quote }}]
      {{- end }}
  {{- with .Values.test.question }}
  containers:
    - name: ask
      {{- include "conclave.clientContainer" $ | nindent 6 }}
      {{- if $over_http }}
      command: [curl, --silent, --show-error, --fail-with-body]
      args:
        - {{ printf "%s/v1/chat/completions" $url | quote }}
        {{- if include "conclave.secretKey" (list $ "apiKey") }}
        - --oauth2-bearer
        - $(CONCLAVE_API_KEY)
        {{- end }}
        - --json
        - {{ include "conclave.literal" (dict "messages" (list (dict "role" "user" "content" .)) "max_tokens" 32 "temperature" 0) }}
      {{- else }}
      command: [conclave]
      args:
        - chat
        - {{ $server | quote }}
        {{- include "conclave.flags" (dict "quick" . "max-tokens" 32 "temperature" 0) | indent 8 }}
      {{- end }}
  {{- end }}
