"""The span cache's counters, in `/metrics` and in the periodic log line."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans import messages
from vllm_patches.spans.engine.source import Tier
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.feature import Metric
from vllm_patches.spans.feature_list import FEATURES
from vllm_patches.spans.interfaces import Original

ALL = (
    Metric("active", "1 if the engine splices, and 0 if it has stepped aside.", "gauge"),
    Metric("settings", "1 for each setting that the engine was given.", "gauge", "setting"),
    Metric("hits", "Spans spliced from a source that was already stored."),
    Metric(
        "tier_hits",
        "Hits, by where the span was found.",
        label="tier",
        values=lambda: [tier.value for tier in Tier],
    ),
    Metric("misses", "Spans whose source the request had to compute."),
    Metric("reused_tokens", "Span tokens spliced from what was already stored."),
    Metric("recomputed_tokens", "Tokens recomputed in place: gaps, and holes in what a KV connector loaded."),
    Metric("stored_tokens", "Tokens computed for sources."),
    Metric(
        "probed_tokens",
        "Tokens that were computed twice: by a probe, and again with the repair.",
    ),
    Metric("failed_probes", "Probes without scores, after which the request was computed exactly."),
    Metric("fallbacks", "Requests with spans that were computed exactly.", label="reason"),
    Metric("ignored_markers", "Markers that had no effect.", label="reason"),
    *(metric for feature in FEATURES for metric in feature.metrics),
)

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
        self._model_name = model_name
        self._counters: dict[str, PrometheusCounter] = {}
        self._gauges: dict[str, Gauge] = {}
        for name, description, kind, label, values in ALL:
            declared = (
                f"vllm:span_cache_{name}",
                description,
                ["model_name", "engine", *filter(None, [label])],
            )
            if kind == "gauge":
                # Each value reaches only one of several API servers.
                metric: Any = self._gauges.setdefault(name, Gauge(*declared, multiprocess_mode="mostrecent"))
            else:
                metric = self._counters.setdefault(name, PrometheusCounter(*declared))
            for series in itertools.product(engines, *([values()] if label else [])):
                metric.labels(model_name, *series)
        self._since_logged: Counter[str] = Counter()

    def add(self, counts: Mapping[str, int], engine: int) -> None:
        self._since_logged.update(
            {key: count for key, count in counts.items() if key.partition(":")[0] not in self._gauges}
        )
        for key, count in counts.items():
            name, *reason = key.split(":", 1)
            # An engine may run a later release of this package, with more counters.
            if name in self._counters:
                self._counters[name].labels(self._model_name, engine, *reason).inc(count)
            elif name in self._gauges:
                self._gauges[name].labels(self._model_name, engine, *reason).set(count)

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
    if unreported.pop(messages.NO_REQUEST_OUTPUTS, 0):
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
