"""Keeps a drafter that has KV of its own from writing past the end of the span cache's rows.

After the forward pass, a drafter fills in its KV for each row's tokens, and then goes on for a few positions
to propose more. An ordinary request has lookahead slots there. Behind one of our rows lies something else:

    a run             [ row ][ spliced KV, which would be overwritten
    a source, an audit[ row ] the end of its block table, and then what an earlier request left in that table

So the drafter gets no slots past the end of our rows. Their tables are also padded with the null block, since
it still reads there.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from vllm_patches.spans.kv.moves import upload
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.vllm_hooks.interfaces import InputBatch, ModelRunner, NewRequestData, Speculator
from vllm_patches.spans.vllm_hooks.layers import require_attributes

Original = Callable[..., Any]

# As a slot, and as a row's request, vLLM takes this to mean "write nothing".
_NOWHERE = -1


class Drafter:
    """Its wrappers are on the objects, because every speculative method has a class of its own."""

    def __init__(self, runner: ModelRunner, block_sizes: BlockSizes) -> None:
        speculator = runner.speculator
        require_attributes((Speculator, speculator))
        self._speculator: Speculator = speculator
        self.layer_names = frozenset(speculator.draft_attn_layer_names)
        self._device = runner.device
        self._num_padding_blocks = -(-speculator.num_speculative_steps // block_sizes.smallest)
        self._block_sizes, self._max_model_len = block_sizes, runner.max_model_len
        self._adds_a_token = speculator.speculative_config.max_num_new_slots_for_drafting > 0
        self._row_ids: set[str] = set()
        # The places of our rows in the batch, while the drafter is working on it.
        self._rows: torch.Tensor | None = None
        speculator.propose = functools.partial(self._propose, speculator.propose)
        # In vLLM 0.33 a draft model lacks this method, and finds all its slots in Python.
        if hasattr(speculator, "on_multi_step_decode_begin") or not self._adds_a_token:
            begin = speculator.on_multi_step_decode_begin
            speculator.on_multi_step_decode_begin = functools.partial(self._begin_later_drafts, begin)

    def confine(self, rows: Iterable[NewRequestData]) -> None:
        """These are our rows in the coming step."""
        self._row_ids.clear()
        for row in rows:
            self._row_ids.add(row.req_id)
            padding = [0] * self._num_padding_blocks
            padded = tuple(table + padding for table in row.block_ids)
            row.block_ids = self._block_sizes.up_to(padded, self._max_model_len)

    def _propose(self, original: Original, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Any:
        if not self._row_ids:
            return original(input_batch, *args, **kwargs)
        places = [place for place, row_id in enumerate(input_batch.req_ids) if row_id in self._row_ids]
        self._rows = upload(torch.tensor(places, dtype=torch.int64), self._device)
        tables = self._speculator.block_tables
        compute_slot_mappings = tables.compute_slot_mappings
        if self._adds_a_token:
            tables.compute_slot_mappings = functools.partial(
                _without_last_slots, compute_slot_mappings, self._rows
            )
        try:
            return original(input_batch, *args, **kwargs)
        finally:
            self._rows, tables.compute_slot_mappings = None, compute_slot_mappings

    def _begin_later_drafts(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """The passes that follow may be one CUDA graph, which finds its slots from this tensor."""
        if self._rows is not None:
            self._speculator.idx_mapping.index_fill_(0, self._rows, _NOWHERE)
        return original(*args, **kwargs)


def _without_last_slots(
    original: Original,
    rows: torch.Tensor,
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """A draft model's first pass has the row's tokens, which need their slots, and then one more."""
    slots = original(idx_mapping, query_start_loc, *args, **kwargs)
    return slots.index_fill_(1, query_start_loc[rows + 1].long() - 1, _NOWHERE)
