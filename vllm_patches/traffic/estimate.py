"""The tokens that a log's requests would compute: on stock vLLM, with markers and with discovery."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from vllm_patches.spans import settings
from vllm_patches.spans.prompt import markers
from vllm_patches.traffic import log, weightless
from vllm_patches.traffic.log import Line, Skipped, Unusable
from vllm_patches.traffic.near_copies import NearCopies
from vllm_patches.traffic.rendering import Renderer
from vllm_patches.traffic.simulation import MODES, STOCK, Sent
from vllm_patches.traffic.simulators import Result, Simulators

# For a log that marks nothing.
AUTO_MIN_TOKENS = 128
# Other sizes of cache are tried on the log's first tokens alone, so that they cost a long log nothing more.
CURVE_TOKENS, _CURVE_SHARES = 2_000_000, (1 / 16, 1 / 4, 1, 4)
# A request is dearer by more than this share of stock's tokens, and this many tokens.
_DEARER = 1.1, 32
_BATCH, _MOST_NAMED, _LINES_SEARCHED_FOR_MARKERS = 32, 5, 200

Batch = list[tuple[int, Sent]]


@dataclass
class Dearer:
    """`worst` has the extra tokens and the line."""

    requests: int = 0
    extra_tokens: int = 0
    worst: list[tuple[int, int]] = field(default_factory=list)

    def see(self, line: int, tokens: int, on_stock: int) -> None:
        if tokens > max(_DEARER[0] * on_stock, on_stock + _DEARER[1]):
            self.requests, self.extra_tokens = self.requests + 1, self.extra_tokens + tokens - on_stock
            self.worst = sorted([*self.worst, (tokens - on_stock, line)], reverse=True)[:_MOST_NAMED]


@dataclass
class Estimate:
    """`curve` has the tokens that the first `curve_requests` compute, by the cache's size and by mode."""

    pool_tokens: int
    is_marked: bool
    near_copies: NearCopies
    skipped: Skipped
    requests: int = 0
    prompt_tokens: int = 0
    computed_tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(MODES, 0))
    dearer: dict[str, Dearer] = field(default_factory=lambda: {mode: Dearer() for mode in MODES[1:]})
    reasons: dict[str, dict[str, int]] = field(default_factory=dict)
    curve: dict[int, dict[str, int]] = field(default_factory=dict)
    curve_requests: int = 0
    first_computed: dict[str, list[int]] = field(default_factory=lambda: {mode: [] for mode in MODES})

    def add(self, batch: Batch, results: dict[str, Result]) -> None:
        for mode, (computed, reasons) in results.items():
            self.computed_tokens[mode] += sum(computed)
            if len(self.first_computed[mode]) < self.curve_requests:
                self.first_computed[mode] += computed
            if mode != STOCK:
                self.reasons[mode] = dict(reasons.most_common())
                for (line, _), tokens, on_stock in zip(batch, computed, results[STOCK][0], strict=True):
                    self.dearer[mode].see(line, tokens, on_stock)


def estimate(lines: Iterator[Line], skipped: Skipped, config: Any, pool_tokens: int) -> Estimate:
    first = list(itertools.islice(lines, _LINES_SEARCHED_FOR_MARKERS))
    is_marked = any(log.has_markers(line.body) for line in first)
    os.environ[settings.AUTO_MIN_TOKENS.name] = "0" if is_marked else str(AUTO_MIN_TOKENS)
    with Simulators(config) as simulators:
        renderer, sample = Renderer(config), list[Sent]()
        found = Estimate(pool_tokens, is_marked, NearCopies(renderer.tokenizer.decode), skipped)
        progress = tqdm(itertools.chain(first, lines), "reading", unit=" requests", leave=False, disable=None)
        rendered, in_flight = _rendered(progress, renderer, found, sample), Batch()
        simulators.send([], pool_tokens)
        while batch := list(itertools.islice(rendered, _BATCH)):
            found.add(in_flight, simulators.receive())
            simulators.send([sent for _, sent in batch])
            in_flight = batch
        found.add(in_flight, simulators.receive())
        _draw_curve(found, sample, simulators)
    return found


def _rendered(
    lines: Iterable[Line], renderer: Renderer, found: Estimate, sample: list[Sent]
) -> Iterator[tuple[int, Sent]]:
    for line in lines:
        try:
            prompts = renderer.render(line)
            if not all(_fits(one, found.pool_tokens) for one in prompts):
                raise Unusable("is longer than the KV cache, which --pool-tokens sets")
        except Unusable as cause:
            found.skipped.add(line.number, str(cause))
            continue
        for sent in prompts:
            if found.prompt_tokens < CURVE_TOKENS:
                sample.append(sent)
                found.curve_requests += 1
            found.requests, found.prompt_tokens = (
                found.requests + 1,
                found.prompt_tokens + len(sent.token_ids),
            )
            for span in markers.read(sent.extra_args or {}, len(sent.token_ids)).spans:
                found.near_copies.see(
                    line.number, [*span.head, *sent.token_ids[span.start : span.end], *span.tail]
                )
            yield line.number, sent


def _draw_curve(found: Estimate, sample: Sequence[Sent], simulators: Simulators) -> None:
    sizes = [round(share * found.pool_tokens) for share in _CURVE_SHARES]
    for size in tqdm(sizes, "other sizes of cache", leave=False, disable=None):
        if size == found.pool_tokens:
            found.curve[size] = {mode: sum(found.first_computed[mode][: len(sample)]) for mode in MODES}
        elif sample and all(_fits(one, size) for one in sample):
            simulators.send(sample, size)
            found.curve[size] = {mode: sum(computed) for mode, (computed, _) in simulators.receive().items()}


def _fits(sent: Sent, pool_tokens: int) -> bool:
    return len(sent.token_ids) + 2 * weightless.BLOCK_SIZE <= pool_tokens
