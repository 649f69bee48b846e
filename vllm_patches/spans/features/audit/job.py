"""The audit as a background job. The next chunk of an answer's exact prefill joins a step as one more row."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_patches.spans import interfaces
from vllm_patches.spans.features.audit.labels import Drop
from vllm_patches.spans.features.audit.queue import BUSY_CHUNK, IDLE_CHUNK, Answer, AuditQueue, Chunk
from vllm_patches.spans.features.audit.verdict import NUM_TOP_TOKENS, Scores
from vllm_patches.spans.hooks import compat
from vllm_patches.spans.hooks.engine.background import Job, Slack, Work
from vllm_patches.spans.hooks.engine.cache import SpanCache
from vllm_patches.spans.hooks.outputs import new_request, prefill_only


@dataclass(eq=False)
class AnswerWithAdapter(Answer):
    lora_request: Any
    is_lora_unchanged: Callable[[], bool]


class Auditing(Job):
    def __init__(self, cache: SpanCache) -> None:
        self._scheduler, self._executor = cache.scheduler, cache.engine.model_executor
        self._config, self._pool = cache.scheduler.vllm_config, cache.admission.pool
        self.queue = AuditQueue(self._pool, cache.stats.counts, self._wait_for_writes)
        # Those whose steps are under way, by the id of their row.
        self._chunks: dict[str, Chunk] = {}
        # The adapters in the workers, or None if that has to be asked again.
        self.loaded_loras: set[int] | None = None
        self.has_pinned_lora = False

    @property
    def needs_a_step(self) -> bool:
        """Not if every data-parallel rank has to take each step together."""
        return self.queue.needs_a_step and self._config.parallel_config.data_parallel_size == 1

    def take_blocks(self, num_running: int, num_waiting: int) -> None:
        self.queue.begin_step(may_start=not num_waiting)

    def work(self, row_id: str, slack: Slack) -> Work | None:
        if (chunk := self.queue.next_chunk(self._num_spare_tokens(slack))) is None:
            return None
        self._chunks[row_id] = chunk
        answer: Any = chunk.attempt.answer
        # vLLM returns scores where a prompt ends. Other chunks are left unfinished, so that they yield no
        # token.
        request = new_request(
            row_id,
            answer.tokens[: chunk.end if chunk.is_scored else chunk.end + 1],
            chunk.block_ids,
            sampling_params=scoring() if chunk.is_scored else prefill_only(),
            num_computed_tokens=chunk.start,
            lora_request=answer.lora_request,
        )
        return Work(request, chunk.end - chunk.start)

    def make_room(self, request: interfaces.Request) -> bool:
        has_blocks = self.queue.attempt is not None
        self.queue.give_up_blocks()
        return has_blocks

    def read_results(self, output: interfaces.SchedulerOutput, results: interfaces.ModelRunnerOutput) -> None:
        for row_id in self._chunks.keys() & output.num_scheduled_tokens.keys():
            if (chunk := self._chunks.pop(row_id)).is_scored:
                found = results.prompt_logprobs_dict.get(row_id)
                self.queue.scored(chunk, [] if found is None else scores_in(found))

    def _num_spare_tokens(self, slack: Slack) -> int:
        scheduler, attempt, output = self._scheduler, self.queue.attempt, slack.output
        num_seated = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
        # A step that splices has extra rows of its own.
        if (
            not attempt
            or num_seated >= compat.max_active_requests(scheduler)
            or getattr(output, "span_steps", None)
        ):
            return 0
        # To score one row, vLLM computes the logits of every token in the step.
        num_live, num_rows = output.total_num_scheduled_tokens, len(output.num_scheduled_tokens)
        num_drafts = sum(map(len, output.scheduled_spec_decode_tokens.values()))
        if attempt.is_scoring and num_live > max(num_rows + num_drafts, IDLE_CHUNK):
            return 0
        if not (num_live or self.needs_a_step) or not self._lora_fits(attempt.answer):
            return 0
        num_tokens = max(slack.num_tokens - self._pool.drafting.num_tokens_per_row, 0)
        return min(num_tokens, BUSY_CHUNK if scheduler.requests else IDLE_CHUNK)

    def _lora_fits(self, answer: Any) -> bool:
        """An audit never loads an adapter: that would stall the workers, and its files may be gone."""
        if answer.lora_request is None:
            return True
        if self.loaded_loras is None:
            self.loaded_loras = set(self._executor.list_loras())
        own = answer.lora_request.lora_int_id
        if own not in self.loaded_loras or not answer.is_lora_unchanged():
            self.queue.drop_first(Drop.ADAPTER)
            return False
        in_use = {one.lora_request.lora_int_id for one in self._scheduler.running if one.lora_request}
        if not in_use <= self.loaded_loras:
            # This step loads one, which may push out any other.
            self.loaded_loras = None
            return False
        num_slots = 1 if self.has_pinned_lora else self._config.lora_config.max_loras
        return own in in_use or len(in_use) < num_slots

    def _wait_for_writes(self) -> None:
        """Steps run in order, but some KV connectors load into a block while an earlier step writes to it."""
        is_writing = any(chunk.attempt is self.queue.attempt for chunk in self._chunks.values())
        connector = self._scheduler.connector
        if is_writing and connector is not None and compat.has_unordered_loads(connector):
            self._executor.collective_rpc("synchronize_device")


@functools.cache
def scoring() -> interfaces.SamplingParams:
    params = copy.copy(prefill_only())
    params.prompt_logprobs = NUM_TOP_TOKENS
    return params


def scores_in(found: Any) -> list[Scores]:
    """From vLLM's `LogprobsLists` or `LogprobsTensors`."""
    columns = (table[:, : 1 + NUM_TOP_TOKENS].tolist() for table in (found.logprob_token_ids, found.logprobs))
    return [Scores(tokens, logprobs) for tokens, logprobs in zip(*columns, strict=True)]
