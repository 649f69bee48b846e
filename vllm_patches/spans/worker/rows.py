"""The rows of a step, as requests that live in the model runner for one forward pass.

vLLM gives each request one row, of consecutive tokens. A step of ours has a row for each run and each
source. So all of them but the request's very last become virtual requests, which share its blocks.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_patches.spans.messages import Blocks, Step
from vllm_patches.spans.planning.block_sizes import BlockSizes


class BatchRow(NamedTuple):
    """`tokens` are those at positions [start, end). They are None if the row is the real request.

    `next_token` is the one at `end`, which a drafter may read. A source's row has neither the request's
    images nor its positions.
    """

    request_id: str
    start: int
    end: int
    tokens: Sequence[int] | None
    block_ids: Blocks
    next_token: int = 0
    is_source: bool = False


class VirtualRequests:
    def __init__(self, block_sizes: BlockSizes) -> None:
        self._block_sizes = block_sizes
        self._ids: list[str] = []

    def rows_of(self, request_id: str, token_ids: Sequence[int], step: Step) -> Iterator[BatchRow]:
        """The last row always takes the request's id, since vLLM expects a result under that id."""
        *others, last = step.rows
        ids = [f"\0span-row-{len(self._ids) + index}" for index in range(len(others))]
        self._ids += ids
        for row_id, row in zip([*ids, request_id], step.rows, strict=True):
            if step.is_last and row is last:
                yield BatchRow(row_id, row.start, row.end, None, step.block_ids)
                continue
            tokens = token_ids[row.start : row.end] if row.tokens is None else row.tokens
            if step.question and step.question.echo and row is last:
                first, echo = step.question.start - row.start, step.question.echo
                tokens = [*tokens[:first], *echo, *tokens[first + len(echo) :]]
            tables = self._block_sizes.up_to(row.block_ids or step.block_ids, row.end)
            has_next = row.tokens is None and row.end < len(token_ids)
            next_token = token_ids[row.end] if has_next else row.next_token
            yield BatchRow(row_id, row.start, row.end, tokens, tables, next_token, row.tokens is not None)

    def take_ids(self) -> list[str]:
        """Those of the last step, which the model runner must now forget."""
        ids, self._ids = self._ids, []
        return ids


class RowTokens(list[int]):
    """To vLLM, an empty prompt. Our wrapper of its `add_request` then writes just the tokens that the row
    computes."""

    # Under M-RoPE, the row's positions in each dimension.
    positions: Sequence[list[int]] | None = None

    def __init__(self, start: int, tokens: Sequence[int], next_token: int) -> None:
        self.start, self.tokens, self.next_token, self.is_written = start, tokens, next_token, False
