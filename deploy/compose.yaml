# Conclave on this machine's CPUs, with Prometheus and Grafana. docs/deployment.md is the manual.
name: conclave

services:
  conclave:
    image: conclave:0.1.0-cpu
    build:
      context: ..
      dockerfile: deploy/Dockerfile.cpu
    pull_policy: never
    command:
      - serve
      - --model=${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
      - --data-parallel-size=${RANKS:-2}
      - --host=0.0.0.0
      - --drain-timeout-seconds=25
    # Each is passed on only if it is set.
    environment: [CONCLAVE_API_KEY, HF_TOKEN]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    volumes: ["models:/models"]
    healthcheck:
      test: [CMD, conclave, status]
      interval: 15s
      start_period: 1h
    # It passes signals on even while the model is being downloaded.
    init: true
    stop_grace_period: 35s
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  prometheus:
    image: prom/prometheus:v3.5.0
    # Prometheus takes the key for /metrics/experts from a file. A server with no key ignores it.
    environment: [CONCLAVE_API_KEY]
    entrypoint:
      - sh
      - -c
      - printf %s "$${CONCLAVE_API_KEY:-none}" >/tmp/api-key && exec prometheus "$$@"
      - prometheus
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    tmpfs: [/tmp]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/files/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      # Anyone on this machine may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/conclave.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/conclave.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/conclave.yaml:ro
      - ../helm/files/dashboard.json:/etc/grafana/dashboards/conclave.json:ro
    restart: unless-stopped

volumes:
  models:
  prometheus:
