"""Checks finished answers against one exact prefill of their prompt and answer.

An audit is not a request. Once vLLM has settled a step, a chunk of the audit may join it as one more row. Its
blocks have no hashes, so it neither reads the prefix cache nor adds to it.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_patches.core.log import logger
from vllm_patches.spans.engine.pool import BlockTables, Pool
from vllm_patches.spans.features.audit.labels import Drop, Shape
from vllm_patches.spans.features.audit.verdict import Sampling, Scores, Verdict
from vllm_patches.spans.messages import Blocks

MAX_QUEUED = 32
# The most tokens that an audit adds to a step while the engine has requests, and while it has none.
BUSY_CHUNK, IDLE_CHUNK = 64, 256
# An audit starts only if this share of the pool stays free.
_FREE_SHARE = 0.1
# An audit that gets no further for this many steps makes way for the next.
MAX_STALLED_STEPS = 2000


@dataclass(eq=False)
class Answer:
    """`tokens` are the prompt's and the answer's. `spliced` has an entry for each of the answer's."""

    tokens: list[int]
    spliced: Sequence[Scores]
    sampling: Sampling
    shape: Shape
    request_id: str

    @property
    def first_scored(self) -> int:
        """The position that predicts the answer's first token."""
        return len(self.tokens) - len(self.spliced) - 1


@dataclass(eq=False)
class Attempt:
    """An answer's prefill. `position` is where its next chunk starts."""

    answer: Answer
    tables: BlockTables
    verdict: Verdict
    position: int = 0

    @property
    def has_chunks_left(self) -> bool:
        return self.position < len(self.answer.tokens) - 1

    @property
    def is_scoring(self) -> bool:
        return self.position >= self.answer.first_scored


class Chunk(NamedTuple):
    """The positions [start, end). If `is_scored`, it yields scores for its tokens, but for the first."""

    attempt: Attempt
    start: int
    end: int
    is_scored: bool
    block_ids: Blocks


class AuditQueue:
    """Audits one answer at a time, the oldest first. `counts` is for the metrics.

    `before_freeing` is called before blocks are given up that a step under way may still write to.
    """

    def __init__(self, pool: Pool, counts: Counter[str], before_freeing: Callable[[], None]) -> None:
        self._pool, self._counts, self._before_freeing = pool, counts, before_freeing
        self.answers: deque[Answer] = deque()
        self.attempt: Attempt | None = None
        self._num_stalled_steps = self._furthest = 0

    @property
    def num_held_blocks(self) -> int:
        return sum(map(len, self.attempt.tables)) if self.attempt else 0

    @property
    def needs_a_step(self) -> bool:
        return self.attempt.has_chunks_left if self.attempt else bool(self.answers)

    def add(self, answer: Answer) -> None:
        if self._num_blocks_to_start(answer) > self._pool.num_usable_blocks:
            self.count_drop(Drop.TOO_LONG)
        elif len(self.answers) >= MAX_QUEUED:
            self.count_drop(Drop.QUEUE_FULL)
        else:
            self.answers.append(answer)

    def begin_step(self, may_start: bool) -> None:
        if not self.needs_a_step:
            return
        self._num_stalled_steps += 1
        answer, pool = self.answers[0], self._pool
        if self._num_stalled_steps > MAX_STALLED_STEPS:
            self.drop_first(Drop.BUSY)
        elif may_start and not self.attempt and self._num_blocks_to_start(answer) <= pool.num_free_blocks:
            tables: BlockTables = [[] for _ in range(pool.num_groups)]
            pool.extend(tables, -(-len(answer.tokens) // pool.block_size))
            self.attempt = Attempt(answer, tables, Verdict(answer.sampling))

    def next_chunk(self, max_tokens: int) -> Chunk | None:
        attempt = self.attempt
        if not attempt or not attempt.has_chunks_left or max_tokens < 1 + attempt.is_scoring:
            return None
        answer, start, is_scored = attempt.answer, attempt.position, attempt.is_scoring
        end = min(start + max_tokens, len(answer.tokens) if is_scored else answer.first_scored)
        # vLLM scores nothing from a prompt's last position, so the next chunk computes that one again.
        attempt.position = end - 1 if is_scored else end
        if end > self._furthest:
            self._furthest, self._num_stalled_steps = end, 0
        num_blocks, sizes = -(-end // self._pool.block_size), self._pool.block_sizes
        block_ids = tuple([block.block_id for block in table[:num_blocks]] for table in attempt.tables)
        return Chunk(attempt, start, end, is_scored, sizes.up_to(sizes.join(block_ids), end))

    def scored(self, chunk: Chunk, exact: Sequence[Scores]) -> None:
        if chunk.attempt is not self.attempt:
            return
        answer, verdict = chunk.attempt.answer, chunk.attempt.verdict
        if [one.tokens[0] for one in exact] != answer.tokens[chunk.start + 1 : chunk.end]:
            return self.drop_first(Drop.NO_LOGPROBS)
        for offset, one in enumerate(exact, chunk.start - answer.first_scored):
            if any(map(math.isnan, (*one.logprobs, *answer.spliced[offset].logprobs))):
                return self.drop_first(Drop.NO_LOGPROBS)
            verdict.add(answer.spliced[offset], one)
        if chunk.end == len(answer.tokens):
            totals = {"requests": 1, "same": verdict.same, "tokens": verdict.num_tokens}
            totals["divergence"] = verdict.divergence
            decoding = answer.sampling.decoding.value
            self._counts.update({f"audit_{name}:{decoding}": total for name, total in totals.items()})
            # For a sampled answer, that is only a chance.
            if not verdict.same:
                logger.info("span_cache: the audit found another answer for request %s", answer.request_id)
            shape = answer.shape.value
            self._counts.update(
                {f"audit_shape_{name}:{shape}": totals[name] for name in ("requests", "same")}
            )
            self._remove_first()

    def give_up_blocks(self) -> None:
        """The answer stays first in the queue, and its prefill starts again later."""
        if self.attempt:
            self._before_freeing()
            self._pool.free(self.attempt.tables)
            self.attempt = None

    def drop_first(self, reason: Drop) -> None:
        self.count_drop(reason)
        self._remove_first()

    def count_drop(self, reason: Drop) -> None:
        self._counts[f"audit_dropped:{reason.value}"] += 1

    def _remove_first(self) -> None:
        self.give_up_blocks()
        self.answers.popleft()
        self._num_stalled_steps = self._furthest = 0

    def _num_blocks_to_start(self, answer: Answer) -> int:
        pool = self._pool
        own = pool.num_groups * -(-len(answer.tokens) // pool.block_size)
        return own + math.ceil(_FREE_SHARE * pool.num_usable_blocks)
