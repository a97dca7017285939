# For `promtool test rules`. Each instance is named after its trouble, and raises only that alert.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="onward", instance="idle"}', values: 1x20 }
      - { series: 'onward:steps_total{instance="idle"}', values: 7x20 }
      - { series: 'vllm:num_requests_running{instance="idle"}', values: 0x20 }
      - { series: 'vllm:num_requests_waiting{instance="idle"}', values: 0x20 }
      - { series: 'onward:http_responses_total{instance="idle", status="200"}', values: 7x20 }
      - { series: 'onward:steps_total{instance="busy"}', values: 0+9x20 }
      - { series: 'vllm:num_requests_running{instance="busy"}', values: 9x20 }
      - { series: 'vllm:num_requests_waiting{instance="busy"}', values: 9x20 }
      - { series: 'onward:replica_restarts_total{instance="busy"}', values: 0x10 1x10 }
      - { series: 'up{job="onward", instance="down"}', values: 0x20 }
      - { series: 'onward:steps_total{instance="stalled"}', values: 7x20 }
      - { series: 'vllm:num_requests_running{instance="stalled"}', values: 0x20 }
      - { series: 'vllm:num_requests_waiting{instance="stalled"}', values: 3x20 }
      - { series: 'onward:http_responses_total{instance="failing", status="200"}', values: 0+90x20 }
      - { series: 'onward:http_responses_total{instance="failing", status="500"}', values: 0+9x20 }
      - { series: 'onward:http_responses_total{instance="full", status="200"}', values: 0+90x20 }
      - { series: 'onward:http_responses_total{instance="full", status="429"}', values: 0+9x20 }
      - { series: 'onward:replica_restarts_total{instance="crashing"}', values: 0+1x20 }
      - { series: 'vllm:num_preemptions_total{instance="cramped"}', values: 0+60x20 }
      - { series: 'vllm:request_queue_time_seconds_bucket{instance="slow", le="30"}', values: 0+9x20 }
      - { series: 'vllm:request_queue_time_seconds_bucket{instance="slow", le="+Inf"}', values: 0+9x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{instance="slow", le="30"}', values: 0+9x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{instance="slow", le="+Inf"}', values: 0+9x20 }
      - { series: 'vllm:inter_token_latency_seconds_bucket{instance="slow", le="1"}', values: 0+9x20 }
      - { series: 'vllm:inter_token_latency_seconds_bucket{instance="slow", le="+Inf"}', values: 0+9x20 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="OnwardDown", instance="down"}', value: 1 }
          - { labels: '{alertname="OnwardStalled", instance="stalled"}', value: 1 }
          - { labels: '{alertname="OnwardServerErrors", instance="failing"}', value: 1 }
          - { labels: '{alertname="OnwardRefusingRequests", instance="full"}', value: 1 }
          - { labels: '{alertname="OnwardReplicaRestarting", instance="crashing"}', value: 1 }
          - { labels: '{alertname="OnwardCacheTooSmall", instance="cramped"}', value: 1 }
          - { labels: '{alertname="OnwardLongQueue", instance="slow"}', value: 1 }
          - { labels: '{alertname="OnwardSlowFirstToken", instance="slow"}', value: 1 }
          - { labels: '{alertname="OnwardSlowTokens", instance="slow"}', value: 1 }

  - name: No server is discovered at all
    alert_rule_test:
      - alertname: OnwardDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: onward, severity: critical }
            exp_annotations: { summary: No metrics come from any server. }
