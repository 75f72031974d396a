# For `promtool test rules`. In each case a job named `bad` fires, beside jobs that nearly do.
rule_files: [../../helm/files/rules.yaml]
evaluation_interval: 1m

tests:
  - name: a target stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="bad",instance="a"}', values: 1x4 0x600}
      - {series: 'conclave_serving{job="bad",instance="a"}', values: 1x4 stale}
      - {series: 'up{job="bad",instance="neighbour"}', values: 1x600}
      - {series: 'conclave_serving{job="bad",instance="neighbour"}', values: 1x600}
      - {series: 'up{job="bad",instance="not-conclave"}', values: 0x600}
      - {series: 'up{job="only-experts-fail",instance="a",path="experts"}', values: 0x600}
      - {series: 'conclave_serving{job="only-experts-fail",instance="a"}', values: 1x600}
    alert_rule_test:
      - {alertname: ConclaveTargetGone, eval_time: 7m, exp_alerts: []}
      - alertname: ConclaveTargetGone
        eval_time: 8m
        exp_alerts: &target_down
          - exp_labels: {severity: critical, job: bad, instance: a}
            exp_annotations:
              summary: Prometheus gets no metrics from a coordinator of bad.
              runbook: docs/runbook.md#conclavetargetgone
      - {alertname: ConclaveTargetGone, eval_time: 8h, exp_alerts: *target_down}

  - name: a job's only target stops answering, which is one alert
    interval: 1m
    input_series:
      - {series: 'up{job="bad",instance="a"}', values: 1x4 0x10}
      - {series: 'conclave_serving{job="bad",instance="a"}', values: 1x4 stale}
    alert_rule_test:
      - {alertname: ConclaveTargetGone, eval_time: 8m, exp_alerts: *target_down}

  - name: a target leaves service discovery
    interval: 1m
    input_series:
      - {series: 'conclave_serving{namespace="x",job="bad",instance="a"}', values: 1x4 stale}
      - {series: 'conclave_serving{namespace="y",job="bad",instance="a"}', values: 1x400}
      - {series: 'conclave_serving{job="moved",instance="old"}', values: 1x4 stale}
      - {series: 'conclave_serving{job="moved",instance="new"}', values: _x7 1x400}
    alert_rule_test:
      - alertname: ConclaveTargetGone
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: x, job: bad}
            exp_annotations:
              summary: Prometheus gets no metrics from a coordinator of bad.
              runbook: docs/runbook.md#conclavetargetgone
      # It may have been uninstalled.
      - {alertname: ConclaveTargetGone, eval_time: 6h10m, exp_alerts: []}

  - name: not serving, and not starting
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x4 0x40}
      - {series: 'conclave_serving{job="bad",model_name="new"}', values: 0x40}
      - {series: 'conclave_serving{job="pauses"}', values: 1x5 0 0 1x40}
      - {series: 'conclave_serving{job="loads-slowly"}', values: 0x25 1x20}
    alert_rule_test:
      - {alertname: ConclaveNotServing, eval_time: 6m, exp_alerts: []}
      - alertname: ConclaveNotServing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad, model_name: m}
            exp_annotations:
              summary: No group of m can take requests.
              runbook: docs/runbook.md#conclavenotserving
      - {alertname: ConclaveNotStarting, eval_time: 25m, exp_alerts: []}
      - alertname: ConclaveNotStarting
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad, model_name: new}
            exp_annotations:
              summary: The coordinator of new is still waiting for its ranks.
              runbook: docs/runbook.md#conclavenotstarting

  - name: stalled
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x20}
      - {series: 'vllm:num_requests_running{job="bad",model_name="m"}', values: 3x20}
      - {series: 'conclave_step_seconds_count{job="bad",model_name="m",rank="0"}', values: 0+9x5 45x15}
      - {series: 'conclave_serving{job="long-prefill"}', values: 1x20}
      - {series: 'vllm:num_requests_running{job="long-prefill"}', values: 1x20}
      - {series: 'conclave_step_seconds_count{job="long-prefill",group="0"}', values: 0+1x20}
      - {series: 'conclave_step_seconds_count{job="long-prefill",group="1"}', values: 7x20}
      - {series: 'conclave_serving{job="just-woken"}', values: 1x20}
      - {series: 'vllm:num_requests_running{job="just-woken"}', values: 0x9 1x10}
      - {series: 'conclave_step_seconds_count{job="just-woken"}', values: 7x20}
      - {series: 'vllm:num_requests_running{job="vllm"}', values: 3x20}
    alert_rule_test:
      - {alertname: ConclaveStalled, eval_time: 9m, exp_alerts: []}
      - alertname: ConclaveStalled
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad, model_name: m}
            exp_annotations:
              summary: The ranks of m hold requests and make no steps.
              runbook: docs/runbook.md#conclavestalled

  - name: errors
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x10}
      - series: vllm:request_success_total{job="bad",model_name="m",finished_reason="error"}
        values: 0+1x10
      - series: vllm:request_success_total{job="bad",model_name="m",finished_reason="stop"}
        values: 0+9x10
      - {series: 'conclave_serving{job="few"}', values: 1x10}
      - {series: 'vllm:request_success_total{job="few",finished_reason="error"}', values: 0+4x10}
      - {series: 'vllm:request_success_total{job="few",finished_reason="abort"}', values: 0+96x10}
      - {series: 'conclave_serving{job="idle"}', values: 1x10}
      - {series: 'vllm:request_success_total{job="idle",finished_reason="error"}', values: 5x10}
      - {series: 'vllm:request_success_total{job="vllm",finished_reason="error"}', values: 0+1x10}
    alert_rule_test:
      - {alertname: ConclaveErrors, eval_time: 4m, exp_alerts: []}
      - alertname: ConclaveErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad, model_name: m}
            exp_annotations:
              summary: 10% of requests to m fail.
              runbook: docs/runbook.md#conclaveerrors

  - name: one group of two is down
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x10}
      - {series: 'conclave_group_ready{job="bad",model_name="m",group="0"}', values: 1x10}
      - {series: 'conclave_group_ready{job="bad",model_name="m",group="1"}', values: 0x10}
      - {series: 'conclave_serving{job="not-serving"}', values: 0x10}
      - {series: 'conclave_group_ready{job="not-serving",group="0"}', values: 0x10}
    alert_rule_test:
      - {alertname: ConclaveGroupDown, eval_time: 4m, exp_alerts: []}
      - alertname: ConclaveGroupDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m, group: 1}
            exp_annotations:
              summary: Group 1 of m takes no requests.
              runbook: docs/runbook.md#conclavegroupdown

  - name: a rank is lost, and with it the last spare
    interval: 1m
    input_series:
      - {series: 'conclave_group_ready{job="bad",model_name="m",group="0"}', values: 1x20}
      - {series: 'conclave_spare_ranks{job="bad",model_name="m",group="0"}', values: 1 0x20}
      - {series: 'conclave_rank_ready{job="bad",model_name="m",group="0",rank="0"}', values: 1x20}
      - {series: 'conclave_rank_ready{job="bad",model_name="m",group="0",rank="1"}', values: 1 0x20}
      - {series: 'conclave_group_ready{job="two-spares",group="0"}', values: 1x20}
      - {series: 'conclave_spare_ranks{job="two-spares",group="0"}', values: 2 1x10 2x10}
      - {series: 'conclave_rank_ready{job="two-spares",group="0",rank="1"}', values: 1 0x10 1x10}
      - {series: 'conclave_group_ready{job="never-had-one",group="0"}', values: 1x20}
      - {series: 'conclave_spare_ranks{job="never-had-one",group="0"}', values: 0x20}
      - {series: 'conclave_rank_ready{job="never-had-one",group="0",rank="1"}', values: 1x20}
      - {series: 'conclave_group_ready{job="group-down",group="0"}', values: 0x20}
      - {series: 'conclave_spare_ranks{job="group-down",group="0"}', values: 0x20}
      - {series: 'conclave_rank_ready{job="group-down",group="0",rank="1"}', values: 0x20}
    alert_rule_test:
      - {alertname: ConclaveNoSpareRank, eval_time: 5m, exp_alerts: []}
      - alertname: ConclaveNoSpareRank
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m, group: 0}
            exp_annotations:
              summary: One more lost rank will stop group 0 of m.
              runbook: docs/runbook.md#conclavenosparerank
      - {alertname: ConclaveRankLost, eval_time: 11m, exp_alerts: []}
      - alertname: ConclaveRankLost
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m, group: 0, rank: 1}
            exp_annotations:
              summary: Rank 1 of m has not been replaced.
              runbook: docs/runbook.md#conclaveranklost

  - name: repeated recoveries
    interval: 1m
    input_series:
      - series: conclave_recoveries_total{job="bad",model_name="m",group="0"}
        values: 0x4 1x4 2x4 3x40
      - {series: 'conclave_recoveries_total{job="twice",group="0"}', values: 7x4 8x4 9x40}
      - {series: 'conclave_recoveries_total{job="restarted",group="0"}', values: 9x9 0x40}
    alert_rule_test:
      - {alertname: ConclaveRepeatedRecoveries, eval_time: 14m, exp_alerts: []}
      - alertname: ConclaveRepeatedRecoveries
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m, group: 0}
            exp_annotations:
              summary: Group 0 of m keeps having faults.
              runbook: docs/runbook.md#conclaverepeatedrecoveries
      - {alertname: ConclaveRepeatedRecoveries, eval_time: 36m, exp_alerts: []}

  - name: abandoned requests
    interval: 1m
    input_series:
      - series: conclave_abandoned_requests_total{job="bad",model_name="m",reason="suspect"}
        values: 0x4 1x30
      - {series: 'conclave_abandoned_requests_total{job="long-ago",reason="timeout"}', values: 4x30}
    alert_rule_test:
      - alertname: ConclaveRequestsAbandoned
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m, reason: suspect}
            exp_annotations:
              summary: Requests to m were given up (suspect).
              runbook: docs/runbook.md#conclaverequestsabandoned
      - {alertname: ConclaveRequestsAbandoned, eval_time: 21m, exp_alerts: []}

  - name: shedding load
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x20}
      - series: conclave_http_responses_total{job="bad",model_name="m",route="/a",code="200"}
        values: 0+90x20
      - series: conclave_http_responses_total{job="bad",model_name="m",route="/a",code="429"}
        values: 0+6x20
      - series: conclave_http_responses_total{job="bad",model_name="m",route="/b",code="503"}
        values: 0+4x20
      - {series: 'conclave_serving{job="grpc",model_name="m"}', values: 1x20}
      - series: conclave_http_responses_total{job="grpc",model_name="m",code="200"}
        values: 0+25x20
      - series: conclave_grpc_responses_total{job="grpc",model_name="m",code="OK"}
        values: 0+50x20
      - series: conclave_grpc_responses_total{job="grpc",model_name="m",code="RESOURCE_EXHAUSTED"}
        values: 0+25x20
      - {series: 'conclave_serving{job="bad-clients"}', values: 1x20}
      - {series: 'conclave_http_responses_total{job="bad-clients",code="400"}', values: 0+900x20}
      - {series: 'conclave_http_responses_total{job="bad-clients",code="429"}', values: 0+1x20}
      - {series: 'conclave_serving{job="burst"}', values: 1x20}
      - {series: 'conclave_http_responses_total{job="burst",code="200"}', values: 0+100x20}
      - {series: 'conclave_http_responses_total{job="burst",code="429"}', values: 0 500x20}
      - {series: 'conclave_serving{job="not-serving"}', values: 0x20}
      - {series: 'conclave_http_responses_total{job="not-serving",code="503"}', values: 0+9x20}
    alert_rule_test:
      - {alertname: ConclaveSheddingLoad, eval_time: 5m, exp_alerts: []}
      - alertname: ConclaveSheddingLoad
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m}
            exp_annotations:
              summary: m turns 10% of requests away.
              runbook: docs/runbook.md#conclavesheddingload
          - exp_labels: {severity: warning, job: grpc, model_name: m}
            exp_annotations:
              summary: m turns 25% of requests away.
              runbook: docs/runbook.md#conclavesheddingload

  - name: queueing
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x20}
      - {series: 'vllm:num_requests_waiting{job="bad",model_name="m"}', values: 8x20}
      - {series: 'conclave_serving{job="burst"}', values: 1x20}
      - {series: 'vllm:num_requests_waiting{job="burst"}', values: 90 90 4x20}
      - {series: 'conclave_serving{job="not-serving"}', values: 0x20}
      - {series: 'vllm:num_requests_waiting{job="not-serving"}', values: 8x20}
      - {series: 'vllm:num_requests_waiting{job="vllm"}', values: 8x20}
    alert_rule_test:
      - {alertname: ConclaveQueueing, eval_time: 9m, exp_alerts: []}
      - alertname: ConclaveQueueing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m}
            exp_annotations:
              summary: 8 requests are waiting for m.
              runbook: docs/runbook.md#conclavequeueing

  - name: slow first tokens
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x20}
      - series: vllm:time_to_first_token_seconds_bucket{job="bad",model_name="m",le="10"}
        values: 0+94x20
      - series: vllm:time_to_first_token_seconds_bucket{job="bad",model_name="m",le="20"}
        values: 0+100x20
      - series: vllm:time_to_first_token_seconds_bucket{job="bad",model_name="m",le="+Inf"}
        values: 0+100x20
      - {series: 'conclave_serving{job="few"}', values: 1x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="few",le="10"}', values: 0+96x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="few",le="20"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="few",le="+Inf"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="vllm",le="20"}', values: 0+1x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="vllm",le="+Inf"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: ConclaveSlowFirstToken, eval_time: 9m, exp_alerts: []}
      - alertname: ConclaveSlowFirstToken
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m}
            exp_annotations:
              summary: Over 5% of requests to m wait 10 s for their first token.
              runbook: docs/runbook.md#conclaveslowfirsttoken

  - name: slow tokens
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x20}
      - series: vllm:inter_token_latency_seconds_bucket{job="bad",model_name="m",le="0.5"}
        values: 0+94x20
      - series: vllm:inter_token_latency_seconds_bucket{job="bad",model_name="m",le="1"}
        values: 0+100x20
      - series: vllm:inter_token_latency_seconds_bucket{job="bad",model_name="m",le="+Inf"}
        values: 0+100x20
      - {series: 'conclave_serving{job="few"}', values: 1x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="few",le="0.5"}', values: 0+96x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="few",le="1"}', values: 0+100x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="few",le="+Inf"}', values: 0+100x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="vllm",le="1"}', values: 0+1x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="vllm",le="+Inf"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: ConclaveSlowTokens, eval_time: 9m, exp_alerts: []}
      - alertname: ConclaveSlowTokens
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m}
            exp_annotations:
              summary: Over 5% of the gaps between tokens of m exceed 0.5 s.
              runbook: docs/runbook.md#conclaveslowtokens

  - name: cache pressure
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x30}
      - {series: 'vllm:num_preemptions_total{job="bad",model_name="m"}', values: 0+2x30}
      - {series: 'conclave_serving{job="burst"}', values: 1x30}
      - {series: 'vllm:num_preemptions_total{job="burst"}', values: 0+50x8 400x30}
      - {series: 'conclave_serving{job="few"}', values: 1x30}
      - {series: 'vllm:num_preemptions_total{job="few"}', values: 0+0.5x30}
      - {series: 'vllm:num_preemptions_total{job="vllm"}', values: 0+2x30}
    alert_rule_test:
      - {alertname: ConclaveCachePressure, eval_time: 15m, exp_alerts: []}
      - alertname: ConclaveCachePressure
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m}
            exp_annotations:
              summary: Requests to m keep losing their cache to others.
              runbook: docs/runbook.md#conclavecachepressure

  - name: a cache tier fails
    interval: 1m
    input_series:
      - series: conclave_kv_tier_failures_total{job="bad",model_name="m",tier="disk",operation="write"}
        values: 0+2x30
      - series: conclave_kv_tier_failures_total{job="bad",model_name="m",tier="host",operation="read"}
        values: 0x30
      - {series: 'conclave_kv_tier_failures_total{job="burst"}', values: 0+50x8 400x30}
      - {series: 'conclave_kv_tier_failures_total{job="few"}', values: 0+0.5x30}
    alert_rule_test:
      - {alertname: ConclaveCacheTierFailing, eval_time: 15m, exp_alerts: []}
      - alertname: ConclaveCacheTierFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m, tier: disk, operation: write}
            exp_annotations:
              summary: The disk tier of m fails to write pages.
              runbook: docs/runbook.md#conclavecachetierfailing

  - name: imbalance
    interval: 1m
    input_series:
      - series: conclave_rank_ready{job="bad",instance="a",model_name="m",group="0",rank="0"}
        values: 1x30
      - series: conclave_rank_ready{job="bad",instance="a",model_name="m",group="0",rank="1"}
        values: 1x30
      - {series: 'conclave_expert_imbalance_ratio{job="own",instance="a",rank="0"}', values: 1.6x30}
      - {series: 'conclave_expert_imbalance_ratio{job="own",instance="a",rank="1"}', values: 0.4x30}
      - {series: 'conclave_rank_ready{instance="mild",group="0",rank="0"}', values: 1x30}
      - {series: 'conclave_expert_imbalance_ratio{instance="mild",rank="0"}', values: 1.4x30}
      - {series: 'conclave_rank_ready{instance="lost-one",group="0",rank="0"}', values: 1x30}
      - {series: 'conclave_rank_ready{instance="lost-one",group="0",rank="1"}', values: 0x30}
      - {series: 'conclave_expert_imbalance_ratio{instance="lost-one",rank="0"}', values: 2x30}
    alert_rule_test:
      - {alertname: ConclaveExpertImbalance, eval_time: 29m, exp_alerts: []}
      - alertname: ConclaveExpertImbalance
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: info, job: bad, instance: a, model_name: m, group: 0, rank: 0}
            exp_annotations:
              summary: Rank 0 of m has the busiest experts.
              runbook: docs/runbook.md#conclaveexpertimbalance

  - name: a straggler
    interval: 1m
    input_series:
      - {series: 'conclave_rank_ready{job="bad",model_name="m",rank="0"}', values: 1x30}
      - {series: 'conclave_rank_running_requests{job="bad",model_name="m",rank="0"}', values: 4x30}
      - series: conclave_exchange_seconds_total{job="bad",model_name="m",rank="0"}
        values: 0+20x30
      - series: conclave_exchange_seconds_total{job="bad",model_name="m",rank="1"}
        values: 0+2x30
      - series: conclave_exchange_seconds_total{job="bad",model_name="m",rank="2"}
        values: 0+22x30
      - {series: 'conclave_rank_ready{job="slow-network",rank="0"}', values: 1x30}
      - {series: 'conclave_rank_running_requests{job="slow-network",rank="0"}', values: 4x30}
      - {series: 'conclave_exchange_seconds_total{job="slow-network",rank="0"}', values: 0+50x30}
      - {series: 'conclave_exchange_seconds_total{job="slow-network",rank="1"}', values: 0+40x30}
      - {series: 'conclave_rank_ready{job="one-request",rank="0"}', values: 1x30}
      - {series: 'conclave_rank_running_requests{job="one-request",rank="0"}', values: 0x30}
      - {series: 'conclave_rank_running_requests{job="one-request",rank="1"}', values: 1x30}
      - {series: 'conclave_exchange_seconds_total{job="one-request",rank="0"}', values: 0+50x30}
      - {series: 'conclave_exchange_seconds_total{job="one-request",rank="1"}', values: 0+2x30}
      - {series: 'conclave_rank_ready{job="lost-one",rank="1"}', values: 0x30}
      - {series: 'conclave_rank_running_requests{job="lost-one",rank="0"}', values: 4x30}
      - {series: 'conclave_exchange_seconds_total{job="lost-one",rank="0"}', values: 0+50x30}
      - {series: 'conclave_exchange_seconds_total{job="lost-one",rank="1"}', values: 9x30}
    alert_rule_test:
      - {alertname: ConclaveStraggler, eval_time: 15m, exp_alerts: []}
      - alertname: ConclaveStraggler
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m, rank: 1}
            exp_annotations:
              summary: Rank 1 of m holds its group back.
              runbook: docs/runbook.md#conclavestraggler

  - name: low draft acceptance
    interval: 1m
    input_series:
      - {series: 'conclave_serving{job="bad",model_name="m"}', values: 1x40}
      - series: vllm:spec_decode_num_draft_tokens_total{job="bad",model_name="m"}
        values: 0+1000x40
      - series: vllm:spec_decode_num_accepted_tokens_total{job="bad",model_name="m"}
        values: 0+250x40
      - {series: 'conclave_serving{job="fair"}', values: 1x40}
      - {series: 'vllm:spec_decode_num_draft_tokens_total{job="fair"}', values: 0+1000x40}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{job="fair"}', values: 0+350x40}
      - {series: 'conclave_serving{job="rarely-drafts"}', values: 1x40}
      - {series: 'vllm:spec_decode_num_draft_tokens_total{job="rarely-drafts"}', values: 0+9x40}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{job="rarely-drafts"}', values: 0x40}
      - {series: 'vllm:spec_decode_num_draft_tokens_total{job="vllm"}', values: 0+1000x40}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{job="vllm"}', values: 0x40}
    alert_rule_test:
      - {alertname: ConclaveLowDraftAcceptance, eval_time: 29m, exp_alerts: []}
      - alertname: ConclaveLowDraftAcceptance
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, job: bad, model_name: m}
            exp_annotations:
              summary: m accepts 25% of its drafts.
              runbook: docs/runbook.md#conclavelowdraftacceptance
