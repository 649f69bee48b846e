"""The chain in the workers: attention sees a request's runs as rows, and the recurrent layers as one row."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import NewRequestData, Original, SchedulerOutput
from vllm_patches.spans.kv.moves import upload
from vllm_patches.spans.messages import Row, Step
from vllm_patches.spans.models.recurrent.order import WithChains
from vllm_patches.spans.worker.rows import BatchRow
from vllm_patches.spans.worker.self_check import Failed

# Others may keep more than their blocks hold, or depend on positions.
_BACKENDS = {"MAMBA2_ATTN", "GDN_ATTN", "SHORT_CONV_ATTN"}


class Chains(WorkerListener):
    def start(self) -> None:
        groups = (one for group in self.block_sizes.recurrent for one in self.runner.attn_groups[group])
        if unknown := {one.backend.get_name() for one in groups} - _BACKENDS:
            raise Failed(f"its recurrent layers ({unknown.pop()}) are of a kind that is not chained")
        self._laid_out: list[list[str]] = []
        self._chains: list[list[str]] = []
        self._forgets = False
        self.wrap(self.runner.model_state, "prepare_attn", self._prepare_attn)

    def steps_of_the_repeated_prompt(self, steps: Iterable[Step]) -> Iterator[Step]:
        """With a state, each position would differ from the last. So each token starts without one."""
        self._forgets, size = True, self.runner.max_num_reqs
        try:
            for step in steps:
                ((start, end, tokens, *_),) = step.rows
                rows = [Row(position, position + 1, tokens and tokens[:1]) for position in range(start, end)]
                yield from (step._replace(rows=rows[n : n + size]) for n in range(0, len(rows), size))
        finally:
            self._forgets = False

    def rows_laid_out(
        self, output: SchedulerOutput, request: NewRequestData, step: Step, rows: Sequence[BatchRow]
    ) -> None:
        own = [row.request_id for row, planned in zip(rows, step.rows, strict=True) if not planned.block_ids]
        if len(own) > 1 and not self._forgets:
            self._laid_out.append(own)

    def step_expanded(self, output: SchedulerOutput) -> None:
        self._chains, self._laid_out = self._laid_out, []
        if self._chains:
            output.num_scheduled_tokens = WithChains(output.num_scheduled_tokens, self._chains)
        if graphs := self.runner.cudagraph_manager:
            # A full CUDA graph would take rows of one token for as many decodes.
            scorer = vars(self.runner)["span_worker"].scorer
            graphs.span_step_needs_python = self._chains or self._forgets or (scorer and scorer.is_probing)

    def _prepare_attn(
        self,
        original: Original,
        input_batch: Any,
        cudagraph_mode: object,
        block_tables: Sequence[torch.Tensor],
        slot_mappings: object,
        attn_groups: Sequence[Sequence[object]],
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, object]:
        def prepare(batch: Any, groups: Sequence[Sequence[object]]) -> dict[str, object]:
            tables = tuple(table[: batch.num_reqs_after_padding] for table in block_tables)
            return original(batch, cudagraph_mode, tables, slot_mappings, groups, *args, **kwargs)

        if not (self._chains or self._forgets):
            return original(
                input_batch, cudagraph_mode, block_tables, slot_mappings, attn_groups, *args, **kwargs
            )
        recurrent = self.block_sizes.recurrent
        found = prepare(input_batch, [[] if n in recurrent else one for n, one in enumerate(attn_groups)])
        batch = self._merged(input_batch, [block_tables[group] for group in recurrent])
        return found | prepare(batch, [one if n in recurrent else [] for n, one in enumerate(attn_groups)])

    def _merged(self, batch: Any, tables: Sequence[torch.Tensor]) -> Any:
        """Also moves the tables' rows, in place, since a GPU's kernel holds their addresses."""
        chained = [row for chain in self._chains for row in chain]
        num_others = batch.num_reqs - len(chained)
        if batch.req_ids[num_others:] != chained:
            raise RuntimeError("span_cache: the model runner did not call the patched sort_batch_req_ids")
        edges = np.cumsum([0, *[1] * num_others, *map(len, self._chains)])
        firsts, lasts, starts = edges[:-1], edges[1:] - 1, batch.query_start_loc_np[edges]
        # A merged row begins where its first run does, and so has a state unless that is the prompt's start.
        added = np.diff(starts) - batch.num_scheduled_tokens[firsts]
        if self._forgets:
            added -= batch.num_computed_tokens_np
        rows = upload(torch.from_numpy(np.stack([firsts, lasts, added])), self.runner.device)
        for table in tables:
            table[: len(lasts)] = table[rows[1]]
        return dataclasses.replace(
            batch,
            num_reqs=len(firsts),
            num_reqs_after_padding=len(firsts),
            num_scheduled_tokens=np.diff(starts),
            query_start_loc_np=starts,
            query_start_loc=upload(torch.from_numpy(starts), self.runner.device),
            seq_lens=batch.seq_lens[rows[0]] + rows[2].int(),
            seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound[firsts] + torch.from_numpy(added).int(),
            is_prefilling_np=batch.is_prefilling_np[firsts],
            prefill_runs_as_decode_np=None,
            max_query_len=None,
        )
