groups:
  - name: specserve
    rules:
      - alert: SpecserveQueueTimeHigh
        expr: >-
          histogram_quantile(0.95,
          sum by (model_name, le) (rate(vllm:request_queue_time_seconds_bucket[5m]))) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty requests for {{ $labels.model_name }} waits over 100 ms. Add a replica."
      - alert: SpecserveErrorRateHigh
        expr: >-
          sum by (model_name) (rate(http_requests_total{model_name!="", status="5xx"}[5m]))
          / sum by (model_name) (rate(http_requests_total{model_name!=""}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model_name }} fail. See specserve:errors_total for why."
      - alert: SpecserveRefusingRequests
        expr: >-
          sum by (model_name) (rate(specserve:errors_total{code="queue_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} has been shedding load for ten minutes."
      - alert: SpecserveKvCacheNearlyFull
        expr: >-
          max by (model_name) (avg_over_time(vllm:kv_cache_usage_perc[5m])) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.model_name }} is over 90% full, so requests wait or are preempted."
      - alert: SpecserveAcceptanceCollapsed
        expr: >-
          sum by (model_name) (rate(vllm:spec_decode_num_accepted_tokens_total[10m]))
          / sum by (model_name) (rate(vllm:spec_decode_num_draft_tokens_total[10m])) < 0.1
          and sum by (model_name) (rate(vllm:spec_decode_num_draft_tokens_total[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Under a tenth of the drafted tokens of {{ $labels.model_name }} are accepted. Replies are unchanged, but slower."
      - alert: SpecserveEngineRestarted
        expr: >-
          sum by (model_name) (increase(specserve:engine_restarts_total[15m])) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "An engine of {{ $labels.model_name }} died or stalled, and was replaced."
