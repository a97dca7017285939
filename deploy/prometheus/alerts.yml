# Each rule is one measured expression, compared with a threshold. Set the latency thresholds to
# what your users were promised.
groups:
  - name: onward
    rules:
      - alert: OnwardDown
        expr: (up{job="onward"} or absent(up{job="onward"}) - 1) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No metrics come from {{ or $labels.instance \"any server\" }}."

      - alert: OnwardStalled
        expr: >-
          rate(onward:steps_total[2m])
          + (vllm:num_requests_running + vllm:num_requests_waiting == bool 0)
          == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has open requests and computes nothing."

      - alert: OnwardServerErrors
        expr: >-
          sum without (status) (rate(onward:http_responses_total{status=~"5.."}[5m]))
          / sum without (status) (rate(onward:http_responses_total[5m]))
          > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of requests."

      - alert: OnwardRefusingRequests
        expr: >-
          sum without (status) (rate(onward:http_responses_total{status="429"}[5m]))
          / sum without (status) (rate(onward:http_responses_total[5m]))
          > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a full queue. Add servers, or find who floods it."

      - alert: OnwardReplicaRestarting
        expr: increase(onward:replica_restarts_total[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "The worker or scheduler of {{ $labels.instance }} keeps dying. Its log says why."

      - alert: OnwardLongQueue
        expr: histogram_quantile(0.9, rate(vllm:request_queue_time_seconds_bucket[5m])) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A tenth of requests queue for {{ $value | humanizeDuration }} on {{ $labels.instance }}."

      - alert: OnwardSlowFirstToken
        expr: histogram_quantile(0.9, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A tenth of first tokens take {{ $value | humanizeDuration }} on {{ $labels.instance }}."

      - alert: OnwardSlowTokens
        expr: histogram_quantile(0.9, rate(vllm:inter_token_latency_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A tenth of tokens take {{ $value | humanizeDuration }} on {{ $labels.instance }}."

      - alert: OnwardCacheTooSmall
        expr: rate(vllm:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps preempting. Raise --kv-cache-memory-bytes, or lower --max-num-seqs."
