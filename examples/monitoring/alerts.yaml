# Prometheus rules. The second group needs VLLM_V1_SPANS_AUDIT. docs/monitoring.md explains the metrics.
# The thresholds are starting points: set them from what your own traffic shows while its answers are good.
groups:
  - name: vllm-span-cache
    rules:
      - alert: SpanCacheSteppedAside
        expr: |
          min by (model_name) (vllm:span_cache_active) == 0
          and sum by (model_name) (increase(vllm:request_success_total[10m])) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "An engine of {{ $labels.model_name }} answers requests, and splices none."
          description: Its log says why, after `span_cache:`.
      - alert: SpanCacheCostsMoreThanItSaves
        expr: |
          sum by (model_name) (increase(vllm:span_cache_side_computed_tokens_total{side="spliced"}[1h]))
            > sum by (model_name) (increase(vllm:span_cache_side_stock_tokens_total{side="spliced"}[1h]))
          and sum by (model_name) (increase(vllm:span_cache_side_requests_total{side="spliced"}[1h])) >= 100
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} computes more prompt tokens with spans than stock vLLM would."
          description: Run `vllm-patches estimate` on a log to see why, or set VLLM_V1_SPANS_ROLLOUT=0.
  - name: vllm-span-cache-audit
    rules:
      - alert: SpanCacheChangesAnswers
        expr: |
          sum by (model_name) (increase(vllm:span_cache_audit_same_total{decoding="greedy"}[1h]))
            / sum by (model_name) (increase(vllm:span_cache_audit_requests_total{decoding="greedy"}[1h])) < 0.8
          and sum by (model_name) (increase(vllm:span_cache_audit_requests_total{decoding="greedy"}[1h])) >= 30
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of {{ $labels.model_name }}'s audited greedy answers match exact computation."
          description: Recompute more of each span, or stop marking the documents whose answers suffer.
      - alert: SpanCacheDiverges
        expr: |
          sum by (model_name) (increase(vllm:span_cache_audit_divergence_total[1h]))
            / sum by (model_name) (increase(vllm:span_cache_audit_tokens_total[1h])) > 0.1
          and sum by (model_name) (increase(vllm:span_cache_audit_requests_total[1h])) >= 30
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }}'s spliced answers are {{ $value | humanize }} nats a token from exact computation."
          description: Recompute more of each span, or stop marking the documents whose answers suffer.
      - alert: SpanCacheAuditsDropped
        expr: |
          sum by (model_name) (increase(vllm:span_cache_audit_dropped_total[1h]))
            > sum by (model_name) (increase(vllm:span_cache_audit_requests_total[1h])) + 10
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "Most of {{ $labels.model_name }}'s audits are dropped, so the rest may not stand for its traffic."
          description: See the reason label of the dropped audits. For queue_full, lower VLLM_V1_SPANS_AUDIT.
