global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: conclave
    static_configs:
      - targets: ["conclave:8000"]

  # A series for each expert of each layer.
  - job_name: conclave-experts
    metrics_path: /metrics/experts
    scrape_interval: 60s
    authorization:
      credentials_file: /tmp/api-key
    static_configs:
      - targets: ["conclave:8000"]
