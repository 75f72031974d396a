# The defaults serve a small model on one GPU. docs/deployment.md is the manual.

image:
  # No image is published. Build one with deploy/Dockerfile.cuda or deploy/Dockerfile.cpu.
  repository: conclave
  # By default the chart's appVersion and workers.device, as in VERSION-cuda.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

model:
  # A Hugging Face name, which is downloaded to the volume. Or a folder on the volume, written as
  # /models/FOLDER; the volume is then read-only, and its files keep their owners.
  name: ibm-granite/granite-3.1-1b-a400m-instruct
  # A branch, tag or commit. With a commit, a restart cannot pick up other weights.
  revision: ""
  # The model's names in the API; by default model.name.
  servedNames: []
  # What every pod mounts at /models: a volume source, such as
  # {persistentVolumeClaim: {claimName: models}}. It wins over `claim`. With neither, each pod
  # downloads a copy of its own to an emptyDir.
  volume: {}
  # With an emptyDir, the ephemeral storage that each pod asks for. Set it to a little more than
  # the model's size.
  downloadSize: 4Gi
  # With a size, the chart makes one claim that all pods share.
  claim:
    size: ""
    storageClassName: ""
    accessMode: ReadWriteMany

# The coordinator's flags, by the names in docs/flags.md. `true` passes a flag that takes no value,
# and a map is passed as JSON. --data-parallel-size is workers.pods times workers.ranksPerPod.
flags:
  # The pods' grace periods follow from this one,
  drain-timeout-seconds: 25
  # and the patience of the coordinator's readiness probe from this one.
  recovery-timeout-seconds: 120
  # Closes the clients' gRPC port, and takes it out of the Service and the NetworkPolicy.
  disable-grpc: false

# text or json.
logFormat: json

# Variables for the coordinator and the workers: NAME: text, or NAME: {valueFrom: ...}.
env: {}

# Use "::" where pods have only IPv6 addresses.
listenAddress: 0.0.0.0

# `conclave check` runs before the coordinator, with the same flags.
check:
  enabled: true
  # h20, h20-141g, h800, h100, h200, a100, a100-40g, or a size such as 48GiB. Unless the model fits
  # that card, the coordinator never starts.
  gpu: ""

coordinator:
  # The longest that it may take to download and open the checkpoint.
  startupSeconds: 3600
  # Appended to its arguments, and to those of `conclave check`.
  extraArgs: []
  resources:
    requests: {cpu: "1", memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

workers:
  pods: 1
  # With cuda, a pod asks for this many GPUs.
  ranksPerPod: 1
  # cuda or cpu.
  device: cuda
  gpuResource: nvidia.com/gpu
  # StatefulSet or LeaderWorkerSet.
  kind: StatefulSet
  leaderWorkerSet:
    # Pods in each of its groups. Above 1, deleting a group's first pod deletes its others too.
    size: 1
    # A node label. Each group then gets a domain of it, such as a rack, to itself.
    exclusiveTopology: ""
  # Recreate replaces all pods at once. RollingUpdate replaces one at a time where old and new pods
  # can work together.
  update: Recreate
  # The longest that a pod may take to load its weights, with the wait for the coordinator and for
  # the other pods.
  startupSeconds: 7200
  healthPort: 8081
  # The limit of /dev/shm, which NCCL uses within a pod. What is used counts as the pod's memory.
  sharedMemory: 4Gi
  # A volume source that each worker pod mounts at /cache, for `flags: {kv-offloading-dir: /cache}`.
  cacheVolume: {}
  rdma:
    # The device plugin's resource, such as rdma/ib. NCCL is then forbidden to fall back to TCP.
    resource: ""
    count: 1
    # For nodes whose container runtime limits locked memory: run the workers as root, with IPC_LOCK
    # as their only capability. Kubernetes gives no capability to any other user.
    lockMemoryAsRoot: false
  # It needs networkPolicy.enabled: false.
  hostNetwork: false
  runtimeClassName: ""
  # Added to `env`.
  env: {}
  extraArgs: []
  # The chart adds the GPUs and the RDMA devices.
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

# What workers prove themselves with. Without a Secret of yours, one is generated and then kept.
clusterToken:
  existingSecret: ""
  key: token

# What clients must send. With neither a value nor a Secret, the API is open.
apiKey:
  value: ""
  existingSecret: ""
  key: api-key

# For gated and private models.
huggingFaceToken:
  value: ""
  existingSecret: ""
  key: token

# Mutual TLS between the coordinator and the workers. Each Secret holds tls.crt, tls.key and ca.crt.
controlTls:
  coordinatorSecret: ""
  workerSecret: ""
  # The name in the coordinator's certificate; by default that of the control Service.
  serverName: ""

# The Service for clients.
service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 50051
  annotations: {}

# An existing account. Its token is not mounted.
serviceAccountName: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Only workers may reach the control port, or each other.
networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the API and /metrics; by default anyone. Include Prometheus.
  clients: []

disruptionBudget:
  enabled: true
  # Worker pods that may be evicted at once.
  maxUnavailable: 1
  # Refuse to evict the coordinator. Its node then drains only once you delete the pod.
  protectCoordinator: false

monitoring:
  # These two need the Prometheus Operator. Its Prometheus selects them by their labels.
  serviceMonitor:
    enabled: false
    labels: {}
    interval: 15s
    # For /metrics/experts, which has a series for each expert of each layer, and is scraped
    # with apiKey. "" leaves it out.
    expertsInterval: 60s
  rules:
    enabled: false
    labels: {}
  # A ConfigMap, for Grafana's sidecar to find.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# `helm test` checks that the server can serve, and then asks this. Use "" for a model that has no
# chat template.
test:
  question: What is the capital of France?
