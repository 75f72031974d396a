{{- define "conclave.workerResources" -}}
{{- $workers := .Values.workers }}
{{- $limits := deepCopy ($workers.resources.limits | default dict) }}
{{- if eq $workers.device "cuda" }}{{ $_ := set $limits $workers.gpuResource $workers.ranksPerPod }}{{ end }}
{{- with $workers.rdma.resource }}{{ $_ := set $limits . $workers.rdma.count }}{{ end }}
{{- include "conclave.resources" (list . (set (deepCopy $workers.resources) "limits" $limits)) }}
{{- end -}}

{{- define "conclave.workerSecurityContext" -}}
{{- $context := deepCopy .Values.securityContext }}
{{- if .Values.workers.rdma.lockMemoryAsRoot }}
{{- $added := append (dig "capabilities" "add" list $context) "IPC_LOCK" | uniq }}
{{- $context = mergeOverwrite $context (dict "runAsUser" 0 "runAsNonRoot" false "capabilities" (dict "add" $added)) }}
{{- end }}
{{- toYaml $context }}
{{- end -}}

{{- define "conclave.workerPodSpec" -}}
{{- $workers := .Values.workers -}}
{{- $control := include "conclave.controlService" . -}}
{{ include "conclave.podSettings" (list . $workers) }}
terminationGracePeriodSeconds: {{ include "conclave.gracePeriod" . }}
{{- if $workers.hostNetwork }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
containers:
  - name: worker
    {{- include "conclave.program" . | nindent 4 }}
    args:
      - worker
      - --coordinator={{ $control }}:29550
      - --advertise-address=$(POD_IP)
      {{- include "conclave.flags" (dict "local-ranks" $workers.ranksPerPod "device" $workers.device) | indent 6 }}
      {{- include "conclave.flags" (dict "health-host" .Values.listenAddress "health-port" $workers.healthPort) | indent 6 }}
      - --log-format={{ .Values.logFormat }}
      {{- if .Values.controlTls.workerSecret }}
      {{- include "conclave.tlsFlags" . | indent 6 }}
      {{- include "conclave.flags" (dict "control-tls-server-name" (.Values.controlTls.serverName | default $control)) | indent 6 }}
      {{- end }}
      {{- include "conclave.arguments" $workers.extraArgs | indent 6 }}
    env:
      - name: POD_IP
        valueFrom:
          fieldRef: {fieldPath: status.podIP}
      {{- $defaults := ternary dict (dict "NCCL_NET" "IB") (empty $workers.rdma.resource) }}
      {{- include "conclave.env" (list . $defaults $workers.env) | indent 6 }}
    ports:
      - {name: health, containerPort: {{ $workers.healthPort }}}
    startupProbe: {{- include "conclave.probe" (list "/started" "health" $workers.startupSeconds) | nindent 6 }}
    # /live does not depend on the coordinator or on other pods, so their loss restarts nothing here.
    livenessProbe: {{- include "conclave.probe" (list "/live" "health" 30) | nindent 6 }}
    readinessProbe: {{- include "conclave.probe" (list "/health" "health" 10) | nindent 6 }}
    resources: {{- include "conclave.workerResources" . | nindent 6 }}
    securityContext: {{- include "conclave.workerSecurityContext" . | nindent 6 }}
    volumeMounts:
      {{- include "conclave.mounts" . | nindent 6 }}
      - name: shm
        mountPath: /dev/shm
      {{- if $workers.cacheVolume }}
      - name: cache
        mountPath: /cache
      {{- end }}
volumes:
  {{- include "conclave.volumes" (list . .Values.controlTls.workerSecret) | nindent 2 }}
  - name: shm
    emptyDir:
      medium: Memory
      sizeLimit: {{ $workers.sharedMemory | quote }}
  {{- with $workers.cacheVolume }}
  - name: cache
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}

{{/*
A digest in the workload's name, so that an upgrade which changes it replaces all pods at once.

A rolling update waits for each new pod to be ready, and a worker is ready only with its whole group.
So it would wait for ever if the old pods cannot join the new coordinator, or never worked at all.
*/}}
{{- define "conclave.workerGeneration" -}}
{{- $workers := .Values.workers }}
{{- $shared := list (include "conclave.program" .) (omit .Values.model "servedNames") .Values.clusterToken .Values.controlTls }}
{{- $shared = append $shared (pick $workers "kind" "device" "ranksPerPod" "hostNetwork" "rdma" "leaderWorkerSet") }}
{{- if eq $workers.update "Recreate" }}
{{- $shared = concat $shared (list (include "conclave.workerPodSpec" . | fromYaml) $workers.podAnnotations $workers.podLabels) }}
{{- end }}
{{- toJson $shared | sha256sum | trunc 6 }}
{{- end -}}
