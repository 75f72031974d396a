# Prometheus alerts for Conclave. docs/runbook.md has a section for each.
#
# The rules aggregate with `without`, so that a target's own labels survive and servers stay apart.
# Those on vLLM's names end in `and conclave_serving`, which leaves out servers that are vLLM.
groups:
  - name: conclave-availability
    rules:
      # No job name is assumed, so a server is whatever has exported conclave_serving. The first half
      # finds a target that stopped answering. The second finds a job whose target left service
      # discovery, or was replaced by one that never answered.
      - alert: ConclaveTargetGone
        expr: |
          (
            group by (namespace, job, instance) (up == 0)
            and on (namespace, job, instance) last_over_time(conclave_serving[1d])
            unless on (namespace, job, instance) conclave_serving
          )
          or on (namespace, job)
          (
            group by (namespace, job) (last_over_time(conclave_serving[6h]))
            unless on (namespace, job) conclave_serving
          )
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Prometheus gets no metrics from a coordinator of {{ $labels.job }}.
          runbook: docs/runbook.md#conclavetargetgone

      - alert: ConclaveNotServing
        expr: conclave_serving == 0 and max_over_time(conclave_serving[1d]) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No group of {{ $labels.model_name }} can take requests.
          runbook: docs/runbook.md#conclavenotserving

      # A large model takes many minutes to download and load.
      - alert: ConclaveNotStarting
        expr: conclave_serving == 0 and max_over_time(conclave_serving[1d]) == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: The coordinator of {{ $labels.model_name }} is still waiting for its ranks.
          runbook: docs/runbook.md#conclavenotstarting

      # Steps, and not tokens, because a long prefill sends none.
      - alert: ConclaveStalled
        expr: |
          min_over_time(vllm:num_requests_running[5m]) > 0
          and sum without (rank, group) (rate(conclave_step_seconds_count[5m])) == 0
          and conclave_serving == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The ranks of {{ $labels.model_name }} hold requests and make no steps.
          runbook: docs/runbook.md#conclavestalled

      - alert: ConclaveErrors
        expr: |
          sum without (finished_reason) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum without (finished_reason) (rate(vllm:request_success_total[5m])) > 0.05
          and conclave_serving
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ $labels.model_name }} fail.'
          runbook: docs/runbook.md#conclaveerrors

      # The first sum is HTTP's and gRPC's refusals for load, and the second all of their responses.
      # While the server is not serving, other alerts say why.
      - alert: ConclaveSheddingLoad
        expr: |
          sum without (route, code) (
            rate(conclave_http_responses_total{code=~"429|503"}[5m])
            or rate(conclave_grpc_responses_total{code=~"RESOURCE_EXHAUSTED|UNAVAILABLE"}[5m])
          )
          / sum without (route, code) (
            rate(conclave_http_responses_total[5m]) or rate(conclave_grpc_responses_total[5m])
          ) > 0.01
          and conclave_serving == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.model_name }} turns {{ $value | humanizePercentage }} of requests away.'
          runbook: docs/runbook.md#conclavesheddingload

  - name: conclave-faults
    rules:
      - alert: ConclaveGroupDown
        expr: conclave_group_ready == 0 and ignoring (group) conclave_serving == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} of {{ $labels.model_name }} takes no requests.
          runbook: docs/runbook.md#conclavegroupdown

      # A replacement gets the time to load its weights.
      - alert: ConclaveRankLost
        expr: conclave_rank_ready == 0 and ignoring (rank) conclave_group_ready == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.model_name }} has not been replaced.
          runbook: docs/runbook.md#conclaveranklost

      # A whole group with no spare is how it was laid out, and no news.
      - alert: ConclaveNoSpareRank
        expr: |
          conclave_spare_ranks == 0
          and conclave_group_ready == 1
          and min without (rank) (conclave_rank_ready) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: One more lost rank will stop group {{ $labels.group }} of {{ $labels.model_name }}.
          runbook: docs/runbook.md#conclavenosparerank

      # Three or more: increase() extrapolates, and makes a little over 2 of two.
      - alert: ConclaveRepeatedRecoveries
        expr: increase(conclave_recoveries_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} of {{ $labels.model_name }} keeps having faults.
          runbook: docs/runbook.md#conclaverepeatedrecoveries

      - alert: ConclaveRequestsAbandoned
        expr: increase(conclave_abandoned_requests_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.model_name }} were given up ({{ $labels.reason }}).
          runbook: docs/runbook.md#conclaverequestsabandoned

  - name: conclave-performance
    rules:
      - alert: ConclaveQueueing
        expr: avg_over_time(vllm:num_requests_waiting[5m]) > 5 and conclave_serving == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.0f" }} requests are waiting for {{ $labels.model_name }}.'
          runbook: docs/runbook.md#conclavequeueing

      # The latency thresholds are bucket bounds, where a quantile is exact.
      - alert: ConclaveSlowFirstToken
        expr: |
          histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 10
          and conclave_serving
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests to {{ $labels.model_name }} wait 10 s for their first token.
          runbook: docs/runbook.md#conclaveslowfirsttoken

      - alert: ConclaveSlowTokens
        expr: |
          histogram_quantile(0.95, rate(vllm:inter_token_latency_seconds_bucket[5m])) > 0.5
          and conclave_serving
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the gaps between tokens of {{ $labels.model_name }} exceed 0.5 s.
          runbook: docs/runbook.md#conclaveslowtokens

      # A full cache does no harm until requests are recomputed for it.
      - alert: ConclaveCachePressure
        expr: 60 * rate(vllm:num_preemptions_total[5m]) > 1 and conclave_serving
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.model_name }} keep losing their cache to others.
          runbook: docs/runbook.md#conclavecachepressure

      # A few reads fail after a crash, or when a page is overwritten as it is read.
      - alert: ConclaveCacheTierFailing
        expr: 60 * rate(conclave_kv_tier_failures_total[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.tier }} tier of {{ $labels.model_name }} fails to {{ $labels.operation }} pages.
          runbook: docs/runbook.md#conclavecachetierfailing

      # The survivors of a loss are expected to be uneven. With an API key, the ratio comes from
      # /metrics/experts, which may have another job.
      - alert: ConclaveExpertImbalance
        expr: |
          conclave_rank_ready
          and ignoring (rank) min without (rank) (conclave_rank_ready) == 1
          and on (namespace, instance, rank)
            avg_over_time(conclave_expert_imbalance_ratio[10m]) > 1.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.model_name }} has the busiest experts.
          runbook: docs/runbook.md#conclaveexpertimbalance

      # A group's steps all take as long, so the slow rank is the one that does not wait. Every rank
      # must have requests, since those with none wait for the others in any case.
      - alert: ConclaveStraggler
        expr: |
          quantile without (rank) (0.5, rate(conclave_exchange_seconds_total[10m]))
          - ignoring (rank) group_right () rate(conclave_exchange_seconds_total[10m]) > 0.2
          and ignoring (rank)
            min without (rank) (avg_over_time(conclave_rank_running_requests[10m])) >= 1
          and ignoring (rank) min without (rank) (conclave_rank_ready) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.model_name }} holds its group back.
          runbook: docs/runbook.md#conclavestraggler

      - alert: ConclaveLowDraftAcceptance
        expr: |
          rate(vllm:spec_decode_num_accepted_tokens_total[15m])
          / rate(vllm:spec_decode_num_draft_tokens_total[15m]) < 0.3
          and rate(vllm:spec_decode_num_draft_tokens_total[15m]) > 1
          and conclave_serving
        for: 30m
        labels: {severity: info}
        annotations:
          summary: '{{ $labels.model_name }} accepts {{ $value | humanizePercentage }} of its drafts.'
          runbook: docs/runbook.md#conclavelowdraftacceptance
