"""The span cache's counters, in `/metrics` and in the periodic log line."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans import settings
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.scheduler.audit import Drop
from vllm_patches.spans.scheduler.audit_verdict import Decoding
from vllm_patches.spans.store.tiers import Tier
from vllm_patches.spans.vllm_hooks import headers

Original = Callable[..., Any]

COUNTERS = {
    "hits": "Spans spliced from a source that was already stored.",
    "misses": "Spans whose source the request had to compute.",
    "reused_tokens": "Span tokens spliced from what was already stored.",
    "recomputed_tokens": "Tokens recomputed in place: gaps, and holes in what a KV connector loaded.",
    "stored_tokens": "Tokens computed for sources.",
    "probed_tokens": "Tokens outside spans that were computed twice: by a probe, and again with the repair.",
    "failed_probes": "Probes without scores, after which the request was computed exactly.",
    "evictions": "Stored spans that lost a block of the KV cache to other work.",
}
# The engine sends their values, where it sends the increases of counters.
GAUGES = {
    "stored_spans": "Spans that are whole in the KV cache.",
    "stored_blocks": "Blocks of the KV cache that those spans take.",
    "pinned_spans": "Spans that are pinned.",
    "pinned_blocks": "Blocks that count against the cap on pins.",
}
COUNTERS_BY_REASON = {
    "fallbacks": "Requests with spans that were computed exactly.",
    "ignored_markers": "Markers that had no effect.",
}
# Each with its label and that label's values.
AUDIT_COUNTERS: dict[str, tuple[str, str, type[Decoding | Drop]]] = {
    "audit_requests": ("Spliced requests that were checked against exact computation.", "decoding", Decoding),
    "audit_same": ("Audited answers that exact computation would have given too.", "decoding", Decoding),
    "audit_tokens": ("Tokens in audited answers.", "decoding", Decoding),
    "audit_divergence": ("KL divergence in nats, summed over audited tokens.", "decoding", Decoding),
    "audit_dropped": ("Requests that were chosen for an audit and not checked.", "reason", Drop),
}

# Counts by "<name>" or "<name>:<reason>". They wait here until vLLM records its own statistics, which it does
# after each batch of outputs, and which tells us the engine that they came from.
unreported: Counter[str] = Counter()


def count_fallback(reason: FallbackReason) -> None:
    unreported[f"fallbacks:{reason.label}"] += 1


class Metrics:
    _latest: "Metrics | None" = None

    def __init__(self, model_name: str, engines: Collection[int]) -> None:
        from prometheus_client import REGISTRY, Gauge
        from prometheus_client import Counter as PrometheusCounter

        # vLLM's own logger unregisters an earlier engine's metrics, but a custom logger need not.
        latest = Metrics._latest
        for old in (*latest._counters.values(), *latest._gauges.values()) if latest else ():
            with contextlib.suppress(KeyError):
                REGISTRY.unregister(old)
        Metrics._latest = self
        labels = ["model_name", "engine"]
        self._model_name = model_name
        self._counters: dict[str, PrometheusCounter] = {
            name: PrometheusCounter(f"vllm:span_cache_{name}", text, labels)
            for name, text in COUNTERS.items()
        }
        # Each value reaches only one of several API servers.
        self._gauges: dict[str, Gauge] = {
            name: Gauge(f"vllm:span_cache_{name}", text, labels, multiprocess_mode="mostrecent")
            for name, text in GAUGES.items()
        }
        for engine in engines:
            for metric in (*self._counters.values(), *self._gauges.values()):
                metric.labels(model_name, engine)
        for name, text in COUNTERS_BY_REASON.items():
            self._counters[name] = PrometheusCounter(f"vllm:span_cache_{name}", text, [*labels, "reason"])
        for name, (text, label, values) in AUDIT_COUNTERS.items():
            self._counters[name] = PrometheusCounter(f"vllm:span_cache_{name}", text, [*labels, label])
            # Prometheus would miss a series' first increase if it had not seen it at 0.
            for engine, value in itertools.product(engines, values) if settings.AUDIT.read() else ():
                self._counters[name].labels(model_name, engine, value.value)
        self._counters["tier_hits"] = PrometheusCounter(
            "vllm:span_cache_tier_hits", "Hits, by where the span was found.", [*labels, "tier"]
        )
        for engine, tier in itertools.product(engines, Tier):
            self._counters["tier_hits"].labels(model_name, engine, tier.value)
        self._since_logged: Counter[str] = Counter()

    def add(self, counts: Mapping[str, int], engine: int) -> None:
        self._since_logged.update({key: count for key, count in counts.items() if key not in GAUGES})
        for key, count in counts.items():
            name, *reason = key.split(":")
            # An engine may run a later release of this package, with more counters.
            if name in self._counters:
                self._counters[name].labels(self._model_name, engine, *reason).inc(count)
            elif name in self._gauges:
                self._gauges[name].labels(self._model_name, engine).set(count)

    def log(self) -> None:
        if counts := sorted((+self._since_logged).items()):
            logger.info("span_cache: %s", ", ".join(f"{key} {round(count, 3)}" for key, count in counts))
        self._since_logged.clear()


def create(original: Original, self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    # vLLM's own logger first: it unregisters the "vllm:" metrics of earlier engines.
    original(self, vllm_config, *args, **kwargs)
    self.span_metrics = Metrics(vllm_config.model_config.served_model_name, self.engine_indexes)
    unreported.clear()


def record(
    original: Original,
    self: Any,
    scheduler_stats: object,
    iteration_stats: object,
    mm_cache_stats: object = None,
    engine_idx: int | None = None,
    **kwargs: Any,
) -> Any:
    if unreported.pop(headers.NO_REQUEST_OUTPUTS, 0):
        # vLLM would count a step of no tokens.
        iteration_stats = None
    if unreported and hasattr(self, "span_metrics"):
        # One at a time, since a renderer's thread may be adding to them.
        self.span_metrics.add({key: unreported.pop(key) for key in list(unreported)}, engine_idx or 0)
    return original(self, scheduler_stats, iteration_stats, mm_cache_stats, engine_idx, **kwargs)


def log(original: Original, self: Any) -> Any:
    if hasattr(self, "span_metrics"):
        self.span_metrics.log()
    return original(self)
