# Qwen3-Coder-30B-A3B in AWQ on one H100. The weights are a third party's.

model:
  name: QuantTrio/Qwen3-Coder-30B-A3B-Instruct-AWQ
  servedNames: [qwen3-coder]
  downloadSize: 20Gi

flags:
  max-model-len: 256K
  max-num-seqs: 64
  distributed-timeout-seconds: 60

check:
  gpu: h100

workers:
  resources:
    requests: {cpu: "4", memory: 16Gi}
