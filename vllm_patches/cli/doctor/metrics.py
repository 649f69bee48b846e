"""What `/metrics` says about one request: the counters before it, taken from the counters after it."""

import re
import time
from collections import Counter
from dataclasses import dataclass

from vllm_patches.cli.doctor.connection import Connection
from vllm_patches.cli.doctor.report import Problem

_GENERATED = "generation_tokens"
_REUSED = "span_cache_reused_tokens"
_FALLBACKS = "span_cache_fallbacks"
_SAMPLE = re.compile(rf"^vllm:({_GENERATED}|{_REUSED}|{_FALLBACKS})_total{{(.*)}} (\d[\d.e+]*)", re.MULTILINE)
_REASON = re.compile(r'\breason="(\w+)"')
_CACHE_DTYPE = re.compile(r'^vllm:cache_config_info{.*\bcache_dtype="(\w+)"', re.MULTILINE)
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
        found = _CACHE_DTYPE.search(self._page())
        self.kv_cache_dtype = found[1] if found else None

    def read(self) -> Counter[str] | None:
        """Counters summed over ranks. A fallback's key is "span_cache_fallbacks:<reason>"."""
        counters: Counter[str] = Counter()
        for name, labels, value in _SAMPLE.findall(self._page()):
            reason = _REASON.search(labels) if name == _FALLBACKS else None
            counters[f"{name}:{reason[1]}" if reason else name] += round(float(value))
        self._usable = _GENERATED in counters and _REUSED in counters
        return counters if self._usable else None

    def since(self, before: Counter[str] | None) -> Change | None:
        """To be called after a request that generated one token."""
        deadline = time.monotonic() + _LAG_SECONDS
        while before is not None and (after := self.read()) is not None:
            risen = after - before
            if risen[_GENERATED]:
                reasons = frozenset(key.partition(":")[2] for key in risen if ":" in key)
                return Change(risen[_REUSED], reasons, quiet=risen[_GENERATED] == 1)
            self._usable = time.monotonic() < deadline
            time.sleep(0.1)
        return None

    def _page(self) -> str:
        try:
            return self._connection.get("/metrics") if self._usable else ""
        except Problem:
            self._usable = False
            return ""
