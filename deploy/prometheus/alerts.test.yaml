# promtool test rules alerts.test.yaml
# Each alert fires for the model "sick", and not for "well".
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'vllm:request_queue_time_seconds_bucket{model_name="sick", le="0.1"}'
        values: 0+90x40
      - series: 'vllm:request_queue_time_seconds_bucket{model_name="well", le="0.1"}'
        values: 0+99x40
      - series: 'vllm:request_queue_time_seconds_bucket{model_name="sick", le="1.0"}'
        values: 0+100x40
      - series: 'vllm:request_queue_time_seconds_bucket{model_name="well", le="1.0"}'
        values: 0+100x40
      - series: 'vllm:request_queue_time_seconds_bucket{model_name="sick", le="+Inf"}'
        values: 0+100x40
      - series: 'vllm:request_queue_time_seconds_bucket{model_name="well", le="+Inf"}'
        values: 0+100x40
    alert_rule_test:
      - eval_time: 30m
        alertname: SpecserveQueueTimeHigh
        exp_alerts:
          - exp_labels: {model_name: sick, severity: warning}
            exp_annotations:
              summary: "One in twenty requests for sick waits over 100 ms. Add a replica."
  - interval: 1m
    input_series:
      - series: 'http_requests_total{model_name="sick", status="5xx"}'
        values: 0+20x40
      - series: 'http_requests_total{model_name="well", status="5xx"}'
        values: 0+5x40
      - series: 'http_requests_total{model_name="sick", status="2xx"}'
        values: 0+1000x40
      - series: 'http_requests_total{model_name="well", status="2xx"}'
        values: 0+1000x40
    alert_rule_test:
      - eval_time: 30m
        alertname: SpecserveErrorRateHigh
        exp_alerts:
          - exp_labels: {model_name: sick, severity: critical}
            exp_annotations:
              summary: "Over 1% of the requests for sick fail. See specserve:errors_total for why."
  - interval: 1m
    input_series:
      - series: 'specserve:errors_total{model_name="sick", code="queue_full"}'
        values: 0+5x40
      - series: 'specserve:errors_total{model_name="well", code="queue_full"}'
        values: 7+0x40
    alert_rule_test:
      - eval_time: 30m
        alertname: SpecserveRefusingRequests
        exp_alerts:
          - exp_labels: {model_name: sick, severity: warning}
            exp_annotations:
              summary: "sick has been shedding load for ten minutes."
  - interval: 1m
    input_series:
      - series: 'vllm:kv_cache_usage_perc{model_name="sick"}'
        values: 0.95+0x40
      - series: 'vllm:kv_cache_usage_perc{model_name="well"}'
        values: 0.85+0x40
    alert_rule_test:
      - eval_time: 30m
        alertname: SpecserveKvCacheNearlyFull
        exp_alerts:
          - exp_labels: {model_name: sick, severity: warning}
            exp_annotations:
              summary: "The KV cache of sick is over 90% full, so requests wait or are preempted."
  - interval: 1m
    input_series:
      - series: 'vllm:spec_decode_num_accepted_tokens_total{model_name="sick"}'
        values: 0+5x40
      - series: 'vllm:spec_decode_num_accepted_tokens_total{model_name="well"}'
        values: 0+50x40
      - series: 'vllm:spec_decode_num_draft_tokens_total{model_name="sick"}'
        values: 0+100x40
      - series: 'vllm:spec_decode_num_draft_tokens_total{model_name="well"}'
        values: 0+100x40
    alert_rule_test:
      - eval_time: 30m
        alertname: SpecserveAcceptanceCollapsed
        exp_alerts:
          - exp_labels: {model_name: sick, severity: warning}
            exp_annotations:
              summary: "Under a tenth of the drafted tokens of sick are accepted. Replies are unchanged, but slower."
  - interval: 1m
    input_series:
      - series: 'specserve:engine_restarts_total{model_name="sick"}'
        values: 0+0x24 1+0x15
      - series: 'specserve:engine_restarts_total{model_name="well"}'
        values: 1+0x40
    alert_rule_test:
      - eval_time: 30m
        alertname: SpecserveEngineRestarted
        exp_alerts:
          - exp_labels: {model_name: sick, severity: warning}
            exp_annotations:
              summary: "An engine of sick died or stalled, and was replaced."
