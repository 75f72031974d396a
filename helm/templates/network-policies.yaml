{{- if .Values.networkPolicy.enabled -}}
{{- $workers := include "conclave.selector" (list . "worker") -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "conclave.name" . }}-coordinator
  labels: {{- include "conclave.labels" (list . "coordinator") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "conclave.selector" (list . "coordinator") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 29550}]
      from:
        - podSelector:
            matchLabels: {{- $workers | nindent 14 }}
    - ports:
        - port: 8000
        {{- if not (get .Values.flags "disable-grpc") }}
        - port: 50051
        {{- end }}
      {{- with .Values.networkPolicy.clients }}
      from:
        - podSelector:
            matchLabels: {{- include "conclave.selector" (list $ "test") | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "conclave.name" . }}-workers
  labels: {{- include "conclave.labels" (list . "worker") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $workers | nindent 6 }}
  policyTypes: [Ingress]
  # On any port, since the system picks those of the all-to-all.
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- $workers | nindent 14 }}
{{- end }}
