apiVersion: v1
kind: Service
metadata:
  name: {{ include "conclave.name" . }}
  labels: {{- include "conclave.labels" (list . "api") | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "conclave.selector" (list . "coordinator") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: http}
    {{- if not (get .Values.flags "disable-grpc") }}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
---
# Not headless, so that workers find a new coordinator without waiting for a DNS cache.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "conclave.controlService" . }}
  labels: {{- include "conclave.labels" (list . "control") | nindent 4 }}
spec:
  # The coordinator is ready only after its workers have joined it through this Service.
  publishNotReadyAddresses: true
  selector: {{- include "conclave.selector" (list . "coordinator") | nindent 4 }}
  ports:
    - {name: control, port: 29550, targetPort: control}
