"""Carrying the engine's counts to the front end, for `/metrics` and the periodic log line."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from vllm_patches.core.log import logger

Original = Callable[..., Any]

# SchedulerStats has no room for new fields. The counts ride in a free-form one, and are taken out again.
_KEY = "vllm_patches.span_cache"
_COUNTERS = {
    "hits": "Spans spliced from a source that was already stored.",
    "misses": "Spans whose source the request had to compute.",
    "reused_tokens": "Span tokens spliced from what was already stored.",
    "recomputed_tokens": "Tokens recomputed in place: gaps, and holes in what a KV connector loaded.",
    "stored_tokens": "Tokens computed for sources.",
}


def send(counts: Counter[str], engine_outputs: Iterable[Any]) -> None:
    for outputs in engine_outputs:
        # Some releases drop the statistics of a step without output.
        if (stats := outputs.scheduler_stats) is not None and outputs.outputs:
            stats.kv_connector_stats = {**(stats.kv_connector_stats or {}), _KEY: dict(counts)}
            counts.clear()


class Metrics:
    _latest: "Metrics | None" = None

    def __init__(self, model_name: str, engines: Iterable[int]) -> None:
        from prometheus_client import REGISTRY
        from prometheus_client import Counter as PrometheusCounter

        # vLLM's own logger clears an earlier engine's metrics away, but one that replaces it need not.
        for old in Metrics._latest._counters.values() if Metrics._latest else ():
            with contextlib.suppress(KeyError):
                REGISTRY.unregister(old)
        Metrics._latest = self
        labels = ["model_name", "engine"]
        self._model_name = model_name
        self._counters: dict[str, Any] = {
            name: PrometheusCounter(f"vllm:span_cache_{name}", text, labels)
            for name, text in _COUNTERS.items()
        }
        for engine in engines:
            for counter in self._counters.values():
                counter.labels(model_name, engine)
        self._counters["fallbacks"] = PrometheusCounter(
            "vllm:span_cache_fallbacks",
            "Requests with spans that were computed exactly.",
            [*labels, "reason"],
        )
        self._since_logged: Counter[str] = Counter()

    def add(self, counts: dict[str, int], engine: int) -> None:
        self._since_logged.update(counts)
        for key, count in counts.items():
            name, *reason = key.split(":")
            self._counters[name].labels(self._model_name, engine, *reason).inc(count)

    def log(self) -> None:
        if counts := sorted((+self._since_logged).items()):
            logger.info("span_cache: %s", ", ".join(f"{key} {count}" for key, count in counts))
        self._since_logged.clear()


def create(original: Original, self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    # vLLM's own logger first: it unregisters the "vllm:" metrics of earlier engines.
    original(self, vllm_config, *args, **kwargs)
    self.span_metrics = Metrics(vllm_config.model_config.served_model_name, self.engine_indexes)


def record(
    original: Original,
    self: Any,
    scheduler_stats: Any,
    iteration_stats: Any,
    mm_cache_stats: Any = None,
    engine_idx: int | None = None,
    **kwargs: Any,
) -> Any:
    if scheduler_stats is not None and _KEY in (scheduler_stats.kv_connector_stats or ()):
        counts = scheduler_stats.kv_connector_stats.pop(_KEY)
        scheduler_stats.kv_connector_stats = scheduler_stats.kv_connector_stats or None
        if hasattr(self, "span_metrics"):
            self.span_metrics.add(counts, engine_idx or 0)
    return original(self, scheduler_stats, iteration_stats, mm_cache_stats, engine_idx, **kwargs)


def log(original: Original, self: Any) -> Any:
    if hasattr(self, "span_metrics"):
        self.span_metrics.log()
    return original(self)
