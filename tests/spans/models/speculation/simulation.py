"""The simulation with a drafter that has KV of its own, and that writes as far as vLLM's drafters do."""

import copy
import dataclasses
import random

from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.outputs import DraftTokenIds

from tests.spans.simulation import BLOCK, Simulation, _slot
from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.models.speculation.worker import is_our_row


class DraftingSimulation(Simulation):
    """Past a row's end the drafter spoils the slots themselves, so any later read of them fails.

    `next_tokens` has, by slot, the token that EAGLE's KV there was computed from.
    """

    def __init__(self, scheduler):
        super().__init__(scheduler)
        self.next_tokens, self._span_ends, self._has_drafts = {}, {}, {}
        self._random, self._our_rows = random.Random(0), set()
        drafter = WorkerListener("speculation", self.runner, None)
        drafter.step_expanded = lambda output: self._confine(filter(is_our_row, output.scheduled_new_reqs))
        self.runner.span_worker.listeners.append(drafter)
        self._lookahead = scheduler.num_hash_lookahead_tokens
        self._tokens_per_row = scheduler.vllm_config.speculative_config.max_num_new_slots_for_drafting

    def adopt(self, request):
        """Gives the request the block hashes that this engine's front end would."""
        request.block_hashes.clear()
        request._block_hasher = get_request_block_hasher(BLOCK, sha256, self._lookahead)
        request.update_block_hashes()
        return request

    def expect(self, request, spans, gap):
        super().expect(request, spans, gap)
        self._span_ends[request.request_id] = {end for _, end in spans}

    def deliver(self):
        output, result = self.in_flight[0]
        super().deliver()
        if not self.scheduler.scheduler_config.async_scheduling:
            drafts = [-1] * (0 if output.skip_drafts else self.scheduler.num_spec_tokens)
            self.scheduler.update_draft_token_ids(
                DraftTokenIds(result.req_ids, [drafts] * len(result.req_ids))
            )

    def _confine(self, rows):
        self._our_rows = {row.req_id for row in rows}

    def _execute(self, output):
        # Under asynchronous scheduling vLLM counts drafts that have since been rejected. The runner does not.
        output, cached = copy.copy(output), output.scheduled_cached_reqs
        counts = [
            self.rows[name]["at"] if self._is_decoding(name) else count
            for name, count in zip(cached.req_ids, cached.num_computed_tokens, strict=True)
        ]
        output.scheduled_cached_reqs = dataclasses.replace(cached, num_computed_tokens=counts)
        self._output, self._num_input_tokens = output, 0
        result = super()._execute(output)
        assert self._num_input_tokens <= self.scheduler.scheduler_config.max_num_batched_tokens
        return result

    def _is_decoding(self, name):
        return "has_sampled" in self.rows[name]

    def _splice(self, steps):
        super()._splice(steps)
        for batch in moves(steps, BLOCK):
            for source, target in zip(batch.sources(0).tolist(), batch.targets(0).tolist(), strict=True):
                self.next_tokens[target] = self.next_tokens.get(source)

    def _forward(self, name, count, invalid):
        row, num_drafts = self.rows[name], len(self._output.scheduled_spec_decode_tokens.get(name, ()))
        self.counts["drafts"] += num_drafts
        self._num_input_tokens += count + self._tokens_per_row
        if self._is_decoding(name):
            assert row["has_sampled"] == "and drafted" or name not in self.scheduler.requests, "no drafts"
        start, end = row["at"], row["at"] + count
        sampled = self._verified(name, count - num_drafts, invalid)
        for _ in range(self._random.randint(0, num_drafts)):
            sampled += self._verified(name, 1, invalid)
        for position, token in enumerate(row["tokens"][start + 1 : row["at"] + 1], start):
            self.next_tokens[_slot(row["tables"][0], position)] = token
        if name in self._our_rows:
            assert not (sampled or num_drafts)
            return sampled
        # The rejected drafts' slots, and then the drafter's own.
        for position in range(row["at"], max(end, row["at"] + self.scheduler.num_lookahead_tokens)):
            for group, table in enumerate(row["tables"]):
                self.slots[_slot(table, position)] = (group, position, "draft")
        if sampled:
            if self._lookahead and not self._is_decoding(name) and not self.scheduler.connector:
                self._check_next_tokens(name, row)
            row["has_sampled"] = "only" if self._output.skip_drafts else "and drafted"
        return sampled

    def _verified(self, name, count, invalid):
        row = self.rows[name]
        if name in self._our_rows or row["at"] + count <= len(self.expected[name]):
            return super()._forward(name, count, invalid)
        # Past `max_tokens`, where vLLM discards what is sampled.
        row["at"] += count
        row["tokens"].append(0)
        return [0]

    def _check_next_tokens(self, name, row):
        for position in range(1, row["at"]):
            found = self.next_tokens[_slot(row["tables"][0], position - 1)]
            assert found == row["tokens"][position] or (found == 0 and position in self._span_ends[name])
