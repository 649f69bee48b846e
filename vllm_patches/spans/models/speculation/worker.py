"""Keeps a drafter that has KV of its own from writing past the end of the span cache's rows.

After the forward pass, a drafter fills in its KV for each row's tokens, and then goes on for a few positions
to propose more. An ordinary request has lookahead slots there. Behind one of our rows lies something else:

    a run             [ row ][ spliced KV, which would be overwritten
    a source, a job   [ row ] the end of its block table, and then what an earlier request left in that table

So the drafter gets no slots past the end of our rows. Their tables are also padded with the null block, since
it still reads there.
"""

from collections.abc import Container
from typing import Any, cast

import torch

from vllm_patches.spans.hooks import compat
from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import (
    InputBatch,
    NewRequestData,
    Original,
    SchedulerOutput,
    require_attributes,
)
from vllm_patches.spans.kv.moves import upload
from vllm_patches.spans.models.speculation.interfaces import DraftingRunner, Speculator
from vllm_patches.spans.worker.rows import RowTokens

# As a slot, and as a row's request, vLLM takes this to mean "write nothing".
_NOWHERE = -1


class Drafter(WorkerListener):
    """It does nothing for a drafter that has no KV."""

    _model: Any = None

    def start(self) -> None:
        runner, block_sizes, drafting = self.runner, self.block_sizes, cast(DraftingRunner, self.runner)
        require_attributes((DraftingRunner, runner))
        self._model, speculator = drafting.get_draft_model(), drafting.speculator
        if self._model is None:
            return
        require_attributes((Speculator, speculator))
        self._speculator: Speculator = speculator
        self._device = runner.device
        self._num_padding_blocks = -(-speculator.num_speculative_steps // block_sizes.smallest)
        self._max_model_len = runner.max_model_len
        self._adds_a_token = speculator.speculative_config.max_num_new_slots_for_drafting > 0
        self._row_ids: set[str] = set()
        # The places of our rows in the batch, while the drafter is working on it.
        self._rows: torch.Tensor | None = None
        self.wrap(speculator, "propose", self._propose)
        if self._adds_a_token:
            self.wrap(speculator.block_tables, "compute_slot_mappings", self._without_last_slots)
        if compat.announces_later_drafts(speculator) or not self._adds_a_token:
            self.wrap(speculator, "on_multi_step_decode_begin", self._begin_later_drafts)

    def other_models(self) -> list[Any]:
        return [] if self._model is None else [self._model]

    def unscored_layers(self) -> Container[str]:
        return () if self._model is None else self._speculator.draft_attn_layer_names

    def step_expanded(self, output: SchedulerOutput) -> None:
        if self._model is None:
            return
        self._row_ids.clear()
        for row in filter(is_our_row, output.scheduled_new_reqs):
            self._row_ids.add(row.req_id)
            padding = [0] * self._num_padding_blocks
            padded = tuple(table + padding for table in row.block_ids)
            row.block_ids = self.block_sizes.up_to(padded, self._max_model_len)

    def _propose(self, original: Original, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Any:
        if not self._row_ids:
            return original(input_batch, *args, **kwargs)
        places = [place for place, row_id in enumerate(input_batch.req_ids) if row_id in self._row_ids]
        self._rows = upload(torch.tensor(places, dtype=torch.int64), self._device)
        try:
            return original(input_batch, *args, **kwargs)
        finally:
            self._rows = None

    def _begin_later_drafts(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """The passes that follow may be one CUDA graph, which finds its slots from this tensor."""
        if self._rows is not None:
            self._speculator.idx_mapping.index_fill_(0, self._rows, _NOWHERE)
        return original(*args, **kwargs)

    def _without_last_slots(
        self,
        original: Original,
        idx_mapping: torch.Tensor,
        query_start_loc: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """A draft model's first pass has the row's tokens, which need their slots, and then one more."""
        slots = original(idx_mapping, query_start_loc, *args, **kwargs)
        if (rows := self._rows) is None:
            return slots
        return slots.index_fill_(1, query_start_loc[rows + 1].long() - 1, _NOWHERE)


def is_our_row(request: NewRequestData) -> bool:
    """A virtual request, or a background job's. vLLM has allocated no slots past their ends."""
    return isinstance(request.prefill_token_ids, RowTokens) or request.req_id.startswith("\0span-")
