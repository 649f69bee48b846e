"""A model runner with no model, under the span cache's real wrappers."""

import functools
from types import SimpleNamespace

from vllm_patches.spans.hooks.worker import runner as worker


class Runner:
    """It keeps what vLLM's runner keeps for each row: tokens, block tables and the next position."""

    kv_connector = None

    def __init__(self, block_sizes, splice):
        self.rows, self._lengths = {}, {}
        self.req_states = SimpleNamespace(
            req_id_to_index={},
            all_token_ids=SimpleNamespace(stage_write=self._write_tokens),
            prefill_len=SimpleNamespace(np=self._lengths),
        )
        worker.attach(self, block_sizes).splice = splice
        self.execute = functools.partial(worker.execute_model, Runner._execute, self)

    def _execute(self, output):
        for name in (*output.finished_req_ids, *output.preempted_req_ids):
            self._remove_request(name)
        owner = None
        for new in reversed(output.scheduled_new_reqs):
            # Virtual rows come just before the request that they work for.
            owner = owner if new.req_id.startswith("\0") else new.req_id
            worker.add_request(self._add, self.req_states, new.req_id, 0, new.prefill_token_ids)
            row = self.rows[new.req_id]
            row["tokens"] += [None] * (self._lengths[new.req_id] - len(row["tokens"]))
            row.update(
                tables=[list(table) for table in new.block_ids], at=new.num_computed_tokens, owner=owner
            )
        worker.update_requests(Runner._update, self, output)
        return self.prepare_inputs(output)

    def _add(self, req_states, name, prompt_len, tokens):
        req_states.req_id_to_index[name] = name
        self.rows[name], self._lengths[name] = {"tokens": list(tokens)}, len(tokens)

    def _write_tokens(self, name, start, tokens):
        self.rows[name]["tokens"] = [None] * start + list(tokens)

    def _update(self, output):
        cached = output.scheduled_cached_reqs
        for name, at, blocks in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            assert self.rows[name]["at"] == at
            for table, new_blocks in zip(self.rows[name]["tables"], blocks or (), strict=False):
                table += new_blocks

    def _remove_request(self, name):
        self.rows.pop(name, None)

    def prepare_inputs(self, output):
        return output
