"""The simulation, with requests that share blocks. It reads shifts from the table that the kernel reads."""

import torch

from tests.spans.runner import Runner
from tests.spans.simulation import BLOCK, Simulation, _slot
from vllm_patches.spans.features.sharing.listener import SharingListener
from vllm_patches.spans.features.sharing.placement import Sharing
from vllm_patches.spans.features.sharing.shift_lines import ShiftLines
from vllm_patches.spans.features.sharing.shifts import ShiftTable
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of

EVENTS = ("shared", "two readers", "shared after a probe", "outgrew the pool")


def share(scheduler):
    """Without the checks in the workers."""
    cache = scheduler.span_cache
    listener = cache.features["sharing"] = SharingListener("sharing", cache)
    listener.placement = cache.planner.placement = Sharing(cache)


class GuardedSlots(dict):
    read_only = frozenset()

    def __setitem__(self, slot, value):
        assert slot // BLOCK not in self.read_only, "a source's block is written"
        super().__setitem__(slot, value)


class BatchingRunner(Runner):
    def prepare_inputs(self, output):
        # As in vLLM, a batch has an order of its own.
        self.row_ids = output.req_ids = sorted(output.num_scheduled_tokens, reverse=True)
        return output


class SharingSimulation(Simulation):
    def __init__(self, scheduler):
        super().__init__(scheduler)
        share(scheduler)
        self.slots, self.runner = GuardedSlots(), BatchingRunner(block_sizes_of(scheduler), self._splice)
        self.rows, num_rows = self.runner.rows, scheduler.scheduler_config.max_num_seqs
        self.shifts = ShiftTable(num_rows, scheduler.max_model_len // BLOCK, torch.device("cpu"))
        self.runner.span_worker.listeners.append(
            ShiftLines([self.shifts], num_rows + 1, self.runner, block_sizes_of(scheduler))
        )
        self._read_by, self._stored = {}, []

    def schedule(self):
        cache = self.scheduler.span_cache
        self._stored = [source for source in cache.planner.sources.leased.values() if source.ready]
        sharing = [state for state in cache.states.values() if state.plan.is_shared]
        super().schedule()
        self.counts["outgrew the pool"] += sum(not state.plan.is_shared for state in sharing)

    def _execute(self, output):
        """Nothing may write to a stored source that is leased, nor to a block that the workers share."""
        for name in (*output.finished_req_ids, *output.preempted_req_ids):
            self._read_by.pop(name, None)
        for name, step in getattr(output, "span_steps", {}).items():
            self._read_by[name] = {step.block_ids[0][index] for one in step.shared for index in one.indices}
            plan = self.scheduler.span_cache.states[name].plan
            self.counts["shared"] += len(step.shared)
            self.counts["shared after a probe"] += bool(step.shared and plan.repairs and not plan.probe)
        shared = set().union(*self._read_by.values())
        self.counts["two readers"] += len(shared) < sum(map(len, self._read_by.values()))
        blocks = self.scheduler.kv_cache_manager.block_pool.blocks
        assert all(block_id and blocks[block_id].ref_cnt for block_id in shared), "a shared block is not held"
        stored = {block.block_id for source in self._stored if source.leases for block in source.tables[0]}
        self.slots.read_only = shared | stored
        return super()._execute(output)

    def _keys(self, name):
        """For each slot before the row's position: the position that attention takes it for, and its KV."""
        row, line = self.rows[name], self.shifts.line_of_row[self.runner.row_ids.index(name)]
        shifts = self.shifts.lines[line, :, 0].tolist()
        for slot in range(row["at"]):
            _, position, signature = self.slots[_slot(row["tables"][0], slot)]
            yield position + shifts[slot // BLOCK], signature

    def _earlier(self, name, group, window):
        keys = sorted(self._keys(name))
        assert [position for position, _ in keys] == list(range(len(keys)))
        return [signature for _, signature in keys]

    def _by_slot(self, name, scores):
        return scores[[position for position, _ in self._keys(name)]]
