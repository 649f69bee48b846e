"""What `/metrics` says about one request: the counters before it, taken from the counters after it."""

import math
import time
from collections import Counter
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vllm_patches.cli.connection import Connection
from vllm_patches.problem import Problem

_GENERATED = "vllm:generation_tokens_total"
_REUSED = "vllm:span_cache_reused_tokens_total"
_FALLBACKS = "vllm:span_cache_fallbacks_total"
_SETTINGS = "vllm:span_cache_settings"
_CACHE_CONFIG = "vllm:cache_config_info"
# vLLM updates its counters just after it answers.
_LAG_SECONDS = 2.0


@dataclass(frozen=True)
class Change:
    """How the counters moved. Unless `quiet`, other clients' requests moved them too."""

    reused_tokens: int
    fallback_reasons: frozenset[str]
    quiet: bool


class Metrics:
    """Gives None for everything once `/metrics` has proved to be off, out of reach or another server's."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._usable = True
        configs = [sample.labels for sample in self._samples(_CACHE_CONFIG)]
        self.has_recurrent_layers = any(one.get("mamba_block_size", "").isdigit() for one in configs)
        dtypes = (one.get("cache_dtype") for one in configs)
        self.kv_cache_dtype = next(map(connection.quote, filter(None, dtypes)), None)

    def settings(self) -> list[str]:
        """An engine names them with its first answer."""
        given = (sample.labels.get("setting", "") for sample in self._samples(_SETTINGS))
        return sorted(set(map(self._connection.quote, given)))

    def read(self) -> Counter[str] | None:
        """Counters summed over ranks. A fallback's key is its reason."""
        counters: Counter[str] = Counter()
        for sample in self._samples(_GENERATED, _REUSED, _FALLBACKS):
            key = sample.labels.get("reason", "") if sample.name == _FALLBACKS else sample.name
            counters[key] += round(sample.value)
        self._usable = _GENERATED in counters and _REUSED in counters
        return counters if self._usable else None

    def since(self, before: Counter[str] | None) -> Change | None:
        """To be called after a request that generated one token."""
        deadline = time.monotonic() + _LAG_SECONDS
        while before is not None and (after := self.read()) is not None:
            risen = after - before
            if risen[_GENERATED]:
                reasons = frozenset(map(self._connection.quote, risen.keys() - {_GENERATED, _REUSED, ""}))
                return Change(risen[_REUSED], reasons, quiet=risen[_GENERATED] == 1)
            self._usable = time.monotonic() < deadline
            time.sleep(0.1)
        return None

    def _samples(self, *names: str) -> list[Sample]:
        try:
            page = self._connection.get("/metrics") if self._usable else ""
            # The parser is slow on a page full of histograms, and gives up at anyone's malformed line.
            ours = "\n".join(line for line in page.split("\n") if line.partition("{")[0] in names)
            samples = [sample for family in text_string_to_metric_families(ours) for sample in family.samples]
            return [sample for sample in samples if math.isfinite(sample.value)]
        except (Problem, ValueError, IndexError, OverflowError):
            self._usable = False
            return []
