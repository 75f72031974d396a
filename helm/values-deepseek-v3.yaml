# DeepSeek-V3 on two nodes of 8 H800s, joined by InfiniBand.

model:
  name: deepseek-ai/DeepSeek-V3
  servedNames: [deepseek-v3]
  claim:
    size: 750Gi

flags:
  kv-cache-dtype: fp8
  max-model-len: 64K
  max-num-seqs: 64
  distributed-timeout-seconds: 60
  gpu-memory-utilization: 0.95
  spare-ranks: 1
  speculative-config: {method: mtp, num_speculative_tokens: 1}

check:
  gpu: h800

coordinator:
  startupSeconds: 21600
  resources:
    requests: {cpu: "4", memory: 8Gi}

workers:
  pods: 2
  ranksPerPod: 8
  startupSeconds: 25200
  sharedMemory: 16Gi
  rdma:
    # The name is your device plugin's.
    resource: rdma/ib
  env:
    NCCL_SOCKET_IFNAME: eth0
  resources:
    requests: {cpu: "32", memory: 128Gi}
