"""In the workers: a span's last block is saved whole, so what an earlier request left in it is erased."""

from collections.abc import Sequence

from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import InputBatch, NewRequestData, SchedulerOutput
from vllm_patches.spans.messages import Step
from vllm_patches.spans.worker.rows import BatchRow


class Leftovers(WorkerListener):
    def start(self) -> None:
        # For each KV cache group.
        self._slots: list[list[int]] = [[] for _ in self.block_sizes.by_group]

    def rows_laid_out(
        self, output: SchedulerOutput, request: NewRequestData, step: Step, rows: Sequence[BatchRow]
    ) -> None:
        for row in (row for row in step.rows if row.block_ids):
            for slots, table, size in zip(
                self._slots, row.block_ids or (), self.block_sizes.by_group, strict=True
            ):
                index, offset = divmod(row.end, size)
                if offset and (block := table[index]):
                    slots += range(block * size + offset, (block + 1) * size)

    def batch_prepared(self, batch: InputBatch) -> None:
        """Earlier saves of these blocks have ended by now, and the forward pass comes next."""
        import torch

        for group, slots in enumerate(self._slots):
            layers = [layer for layer in vars(self.runner)["span_worker"].layers if layer.group == group]
            if slots and layers:
                on_device = torch.tensor(slots).to(layers[0].cache.device, non_blocking=True)
                for layer in layers:
                    layer.erase(on_device)
            slots.clear()
