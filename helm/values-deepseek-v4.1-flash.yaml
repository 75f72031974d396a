# DeepSeek-V4.1-Flash on one node of 8 H20s.

model:
  name: deepseek-ai/DeepSeek-V4.1-Flash
  servedNames: [deepseek-v4.1-flash]
  claim:
    size: 600Gi

flags:
  kv-cache-dtype: fp8
  max-num-seqs: 64
  distributed-timeout-seconds: 60
  spare-ranks: 2
  speculative-config: {method: dspark, num_speculative_tokens: 5}

check:
  gpu: h20

coordinator:
  startupSeconds: 10800
  resources:
    requests: {cpu: "4", memory: 8Gi}

workers:
  ranksPerPod: 8
  startupSeconds: 14400
  sharedMemory: 16Gi
  resources:
    # The ranks share 189 GiB of Engram's tables, which stay in host memory.
    requests: {cpu: "32", memory: 320Gi}
