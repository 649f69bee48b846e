"""How many of the prompts' tokens an engine in this process computes, once their documents are stored."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.planning.intervals import count_tokens
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.prompt.builder import Prompt


@dataclass
class Recomputation:
    prompt_tokens: int
    document_tokens: int
    recomputed_tokens: int = 0
    probed_tokens: int = 0

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.document_tokens + self.recomputed_tokens + self.probed_tokens


class _KeptCounts(Counter[str]):
    """The engine clears its counts whenever it has sent them to the front end. These remember the total."""

    def __init__(self) -> None:
        super().__init__()
        self.sent: Counter[str] = Counter()

    def clear(self) -> None:
        self.sent.update(self)
        super().clear()


@contextlib.contextmanager
def counting(stats: Any, prompts: Sequence[Prompt]) -> Iterator[Recomputation]:
    """Run `prompts` inside this. `stats` is the engine's `SpanCacheStats`.

    Tokens count even where a prefix hit spared them, so that the result describes the policy and not the
    order of the questions. A prompt with nothing spliced into it counts in full.
    """
    result = Recomputation(sum(len(one.token_ids) for one in prompts), sum(map(_document_tokens, prompts)))
    counts, record_start, unsent = _KeptCounts(), stats.record_start, stats.counts
    started: set[RequestState] = set()

    def keep_state(state: RequestState, prefix_hit: int) -> None:
        started.add(state)
        record_start(state, prefix_hit)

    stats.counts, stats.record_start = counts, keep_state
    try:
        yield result
    finally:
        del stats.record_start
        unsent.update(counts)
        stats.counts = unsent
    num_spliced = sum(count_tokens(state.plan.spliced_after(0)) for state in started)
    result.recomputed_tokens = result.document_tokens - num_spliced
    result.probed_tokens = (counts.sent + counts)["probed_tokens"]


def _document_tokens(prompt: Prompt) -> int:
    return sum(span.end - span.start for span in markers.read(prompt.extra_args, len(prompt.token_ids)).spans)
