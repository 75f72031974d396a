{{- $name := include "conclave.name" . -}}
{{- $labels := include "conclave.labels" (list . "monitoring") -}}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- include "conclave.withLabels" (list $labels .labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "conclave.selector" (list $ "api") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
    {{- with .expertsInterval }}
    - port: http
      path: /metrics/experts
      interval: {{ . }}
      {{- with include "conclave.secretKey" (list $ "apiKey") }}
      authorization:
        credentials: {{- . | nindent 10 }}
      {{- end }}
      # With the same labels, the two targets would write to the same `up` series.
      relabelings:
        - action: replace
          targetLabel: endpoint
          replacement: experts
    {{- end }}
{{- end }}
{{- end }}
{{- if .Values.monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- include "conclave.withLabels" (list $labels .Values.monitoring.rules.labels) | nindent 4 }}
spec: {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- include "conclave.withLabels" (list $labels .Values.monitoring.dashboard.labels) | nindent 4 }}
data:
  conclave.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
