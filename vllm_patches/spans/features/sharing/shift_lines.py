"""Keeps the attention backend's shift tables in step with the requests that share blocks."""

from collections.abc import Sequence

import torch

from vllm_patches.spans.features.sharing import shifts
from vllm_patches.spans.features.sharing.shifts import ShiftTable
from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import InputBatch, ModelRunner, NewRequestData, SchedulerOutput
from vllm_patches.spans.kv.rope import Rope
from vllm_patches.spans.messages import Step
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.worker.rows import BatchRow


class ShiftLines(WorkerListener):
    """A request has a line in every table from its first step with shared blocks until it leaves."""

    def __init__(
        self, tables: Sequence[ShiftTable], num_lines: int, runner: ModelRunner, block_sizes: BlockSizes
    ) -> None:
        super().__init__("sharing", runner, block_sizes)
        self._tables = tables
        self._unused = list(range(num_lines - 1, 0, -1))
        self._by_request: dict[str, int] = {}
        # For the rows of this step's plans. A request's own id may stand for a source's row.
        self._by_row: dict[str, int] = {}

    def request_left(self, request_id: str) -> None:
        if line := self._by_request.pop(request_id, 0):
            self._unused.append(line)

    def rows_laid_out(
        self, output: SchedulerOutput, request: NewRequestData, step: Step, rows: Sequence[BatchRow]
    ) -> None:
        request_id = request.req_id
        if step.shared and request_id not in self._by_request:
            self._by_request[request_id] = self._unused.pop()
        if line := self._by_request.get(request_id, 0):
            for table in self._tables:
                table.write(line, tuple(step.shared))
            self._by_row.update((row.request_id, 0 if row.is_source else line) for row in rows)

    def batch_prepared(self, batch: InputBatch) -> None:
        by_row, self._by_row = self._by_row, {}
        lines = [by_row.get(row_id, self._by_request.get(row_id, 0)) for row_id in batch.req_ids]
        for table in self._tables:
            table.set_batch(lines)

    def key_angles(self, step: Step, rope: Rope, num_blocks: int) -> Sequence[torch.Tensor]:
        if not step.shared:
            return ()
        return shifts.angles_by_slot(
            rope, step.shared, num_blocks, self.block_sizes.smallest, self.runner.device
        )
