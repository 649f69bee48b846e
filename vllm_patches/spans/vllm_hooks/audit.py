"""The audit's ties to vLLM: recording chosen requests, and adding its chunks to steps.

The workers are sent a copy of vLLM's step with one more row. The scheduler gets its own step back with the
results, so its queues, statistics and connectors never learn of the row.
"""

import copy
import functools
import itertools
import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans import settings
from vllm_patches.spans.scheduler.audit import BUSY_CHUNK, IDLE_CHUNK, Answer, AuditQueue, Chunk, Drop
from vllm_patches.spans.scheduler.audit_verdict import NUM_TOP_TOKENS, Sampling, Scores
from vllm_patches.spans.vllm_hooks import interfaces
from vllm_patches.spans.vllm_hooks.adapters import PoolAdapter, lora_of
from vllm_patches.spans.vllm_hooks.engine import SpanCache
from vllm_patches.spans.vllm_hooks.outputs import prefill_only
from vllm_patches.spans.vllm_hooks.speculation import drafting_of

Original = Callable[..., Any]

# Sampling parameters that change the model's scores if they are true, whatever their value.
_ADJUSTMENTS = (
    *("presence_penalty", "frequency_penalty", "min_tokens", "logit_bias"),
    *("allowed_token_ids", "bad_words", "trace_decode_token_ids"),
)


@dataclass
class _Recording:
    """Of a chosen request while it runs. `scores` is by the token's place in the answer."""

    lora_version: bytes
    scores: dict[int, Scores] = field(default_factory=dict)


@dataclass(eq=False)
class _Answer(Answer):
    lora_request: Any
    is_lora_unchanged: Callable[[], bool]


def attach(cache: SpanCache, engine: Any) -> None:
    if not (share := settings.AUDIT.read()):
        return
    if problem := _obstacle(cache.scheduler):
        logger.warning("span_cache: %s has no effect, since %s", settings.AUDIT.name, problem)
    else:
        cache.auditor = Auditor(cache, engine, share)


def _obstacle(scheduler: interfaces.Scheduler) -> str:
    config = scheduler.vllm_config
    if scheduler.kv_cache_manager.prefix_cache_stats is None:
        return "statistics are off; leave out --disable-log-stats, or pass disable_log_stats=False to LLM"
    if config.model_config.logprobs_mode != "raw_logprobs":
        return "it needs --logprobs-mode raw_logprobs"
    if hasattr(config.lora_config, "validate_prompt_logprobs"):
        try:
            config.lora_config.validate_prompt_logprobs(_scoring())
        except Exception as error:
            return f"vLLM would not score its prompts: {error}"
    return ""


class Auditor:
    def __init__(self, cache: SpanCache, engine: Any, share: float) -> None:
        self._cache, self._scheduler, self._share = cache, cache.scheduler, share
        self._engine, self._executor = weakref.proxy(engine), engine.model_executor
        self._config = cache.scheduler.vllm_config
        self._drafting = drafting_of(self._config)
        self._random, self._row_numbers = random.Random(), itertools.count()
        self.queue = AuditQueue(PoolAdapter(cache.scheduler), cache.stats.counts, self._wait_for_writes)
        self._recordings: dict[str, _Recording] = {}
        # By the identity of a step that the workers were sent: that step, vLLM's own, and our row in it.
        self._steps: dict[int, tuple[object, interfaces.SchedulerOutput, str, Chunk | None]] = {}
        self._row_in_workers = ""
        self._loaded_loras: set[int] | None = None
        self._has_pinned_lora = self._has_skipped_media = False
        # On the objects, so that an engine without an audit pays nothing.
        _wrap(self._scheduler, "has_requests", self._has_requests)
        _wrap(self._scheduler, "reset_prefix_cache", self._drop_all_before)
        _wrap(self._scheduler, "set_pause_state", self._drop_all_before)
        _wrap(self._scheduler.kv_cache_manager.block_pool, "get_usage", self._get_usage)
        _wrap(self._executor, "add_lora", self._change_loras)
        _wrap(self._executor, "remove_lora", self._change_loras)
        _wrap(self._executor, "pin_lora", self._pin_lora)

    def choose(self, request: interfaces.Request) -> None:
        """Called for each request that is going to be spliced."""
        if self._random.random() >= self._share:
            return
        if request.mm_features:
            if not self._has_skipped_media:
                logger.info("span_cache: requests with images or videos are spliced, but not audited")
            self._has_skipped_media = True
            self.queue.count_drop(Drop.MULTIMODAL)
        elif request.sampling_params and request.sampling_params.logprob_token_ids:
            # vLLM then reports those tokens in place of the likeliest.
            self.queue.count_drop(Drop.NO_LOGPROBS)
        else:
            version = self._cache.admission.lora_versions.version(lora_of(request))
            self._recordings[request.request_id] = _Recording(version)

    def finished(self, request: interfaces.Request) -> None:
        """An aborted request counts too, since that is how a stop string ends one."""
        recording = self._recordings.pop(request.request_id, None)
        answer = request.all_token_ids[request.num_prompt_tokens :] if recording else ()
        if not recording or not answer or request.status.name == "FINISHED_ERROR":
            return
        # The workers sample a token after the audit's last, and need a place for it.
        tokens = request.all_token_ids[: self._scheduler.max_model_len - 1]
        answer = tokens[request.num_prompt_tokens :]
        scores = [recording.scores[place] for place in range(len(answer)) if place in recording.scores]
        if not answer:
            self.queue.count_drop(Drop.TOO_LONG)
        elif [one.tokens[0] for one in scores] != answer:
            self.queue.count_drop(Drop.NO_LOGPROBS)
        else:
            lora_request, lora = copy.copy(request.lora_request), lora_of(request)
            if lora_request:
                lora_request.load_inplace = False
            versions, version = self._cache.admission.lora_versions, recording.lora_version
            sampling = self._sampling(request.sampling_params)
            self.queue.add(
                _Answer(
                    list(tokens), scores, sampling, lora_request, lambda: versions.version(lora) == version
                )
            )

    def schedule(self, original: Callable[[], interfaces.SchedulerOutput]) -> interfaces.SchedulerOutput:
        if self._cache.obstacle:
            self._drop_all()
        # Blocks are taken first, since vLLM has the workers zero new ones as part of its step.
        self.queue.begin_step(may_start=not self._scheduler.get_request_counts()[1])
        output = original()
        for new in output.scheduled_new_reqs:
            if new.req_id in self._recordings:
                new.sampling_params = _with_logprobs(new.sampling_params)
            if new.lora_request and new.lora_request.lora_int_id not in (self._loaded_loras or ()):
                self._loaded_loras = None
        chunk = self.queue.next_chunk(self._num_spare_tokens(output)) if self.queue.attempt else None
        if not chunk and not self._row_in_workers:
            return output
        sent = copy.copy(output)
        if self._row_in_workers:
            # Not as finished, which a worker would tell its KV connector.
            sent.preempted_req_ids = {*(output.preempted_req_ids or ()), self._row_in_workers}
        row_id = self._row_in_workers = f"\0span-audit-{next(self._row_numbers)}" if chunk else ""
        if chunk:
            sent.scheduled_new_reqs = [*output.scheduled_new_reqs, _as_request(row_id, chunk)]
            sent.num_scheduled_tokens = {**output.num_scheduled_tokens, row_id: chunk.end - chunk.start}
            sent.total_num_scheduled_tokens += chunk.end - chunk.start
        self._steps[id(sent)] = (sent, output, row_id, chunk)
        return sent

    def read_results(
        self, sent: interfaces.SchedulerOutput, results: interfaces.ModelRunnerOutput
    ) -> interfaces.SchedulerOutput:
        """Returns the step as vLLM scheduled it."""
        for index, request_id in enumerate(results.req_ids) if self._recordings else ():
            if request_id in self._recordings and results.logprobs and results.sampled_token_ids[index]:
                request = self._scheduler.requests[request_id]
                # With speculative decoding a step can give several tokens.
                scores = _scores(results.logprobs.slice_request(index, len(results.sampled_token_ids[index])))
                # If vLLM discards them, as it may after a preemption, the next take their places.
                first = request.num_tokens - request.num_prompt_tokens
                self._recordings[request_id].scores.update(enumerate(scores, first))
        _, output, row_id, chunk = self._steps.pop(id(sent), (None, sent, "", None))
        if chunk and chunk.is_scored:
            found = results.prompt_logprobs_dict.get(row_id)
            self.queue.scored(chunk, [] if found is None else _scores(found))
        return output

    def allocate_or_make_room(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        blocks = original(*args, **kwargs)
        if blocks is None and self.queue.attempt:
            self.queue.give_up_blocks()
            return original(*args, **kwargs)
        return blocks

    def _num_spare_tokens(self, output: interfaces.SchedulerOutput) -> int:
        scheduler, attempt, num_live = self._scheduler, self.queue.attempt, output.total_num_scheduled_tokens
        num_seated = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
        num_seats = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        # A step that splices has extra rows of its own.
        if not attempt or num_seated >= num_seats or getattr(output, "span_steps", None):
            return 0
        # To score one row, vLLM computes the logits of every token in the step.
        num_rows = len(output.num_scheduled_tokens)
        num_drafts = sum(map(len, output.scheduled_spec_decode_tokens.values()))
        if attempt.is_scoring and num_live > max(num_rows + num_drafts, IDLE_CHUNK):
            return 0
        if not (num_live or self._may_step_alone()) or not self._lora_fits(attempt.answer):
            return 0
        budget = min(scheduler.max_num_scheduled_tokens, scheduler.scheduler_config.max_num_batched_tokens)
        budget -= (num_rows + 1) * self._drafting.num_tokens_per_row
        return min(max(budget - num_live, 0), BUSY_CHUNK if scheduler.requests else IDLE_CHUNK)

    def _lora_fits(self, answer: Any) -> bool:
        """An audit never loads an adapter: that would stall the workers, and its files may be gone."""
        if answer.lora_request is None:
            return True
        if self._loaded_loras is None:
            self._loaded_loras = set(self._executor.list_loras())
        own = answer.lora_request.lora_int_id
        if own not in self._loaded_loras or not answer.is_lora_unchanged():
            self.queue.drop_first(Drop.ADAPTER)
            return False
        in_use = {one.lora_request.lora_int_id for one in self._scheduler.running if one.lora_request}
        if not in_use <= self._loaded_loras:
            # This step loads one, which may push out any other.
            self._loaded_loras = None
            return False
        num_slots = 1 if self._has_pinned_lora else self._config.lora_config.max_loras
        return own in in_use or len(in_use) < num_slots

    def _may_step_alone(self) -> bool:
        """Not while shutting down, nor if every data-parallel rank has to take each step together."""
        is_running = getattr(self._engine, "is_running", lambda: True)
        return self._config.parallel_config.data_parallel_size == 1 and is_running()

    def _sampling(self, params: Any) -> Sampling:
        is_adjusted = (
            any(getattr(params, name, None) for name in _ADJUSTMENTS)
            or params.repetition_penalty != 1
            or getattr(params, "thinking_token_budget", None) is not None
            or bool(self._config.model_config.logits_processors)
            or bool(params.temperature and getattr(self._config, "watermark_config", None))
        )
        is_structured = params.structured_outputs is not None
        return Sampling(
            params.temperature, params.top_k, params.top_p, params.min_p, is_adjusted, is_structured
        )

    def _wait_for_writes(self) -> None:
        """Steps run in order, but some KV connectors load into a block while an earlier step writes to it."""
        is_writing = any(chunk and chunk.attempt is self.queue.attempt for *_, chunk in self._steps.values())
        connector = self._scheduler.connector
        if is_writing and connector is not None and getattr(connector, "has_unordered_loads", True):
            self._executor.collective_rpc("synchronize_device")

    def _drop_all(self) -> None:
        while self.queue.answers:
            self.queue.drop_first(Drop.RESET)
        while self._recordings:
            self._recordings.popitem()
            self.queue.count_drop(Drop.RESET)

    def _drop_all_before(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A pause, or a reset of the prefix cache, is when weights are replaced."""
        self._drop_all()
        return original(*args, **kwargs)

    def _has_requests(self, original: Original) -> bool:
        is_paused = self._scheduler.pause_state.name != "UNPAUSED"
        return original() or (self.queue.needs_a_step and not is_paused and self._may_step_alone())

    def _get_usage(self, original: Original) -> float:
        share = self.queue.num_held_blocks / (self._scheduler.kv_cache_config.num_blocks - 1)
        return max(round(original() - share, 12), 0.0) if share else original()

    def _change_loras(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._loaded_loras = None
        return original(*args, **kwargs)

    def _pin_lora(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Pinned adapters hold slots without being in use."""
        self._has_pinned_lora = True
        return original(*args, **kwargs)


def _wrap(owner: object, name: str, wrapper: Original) -> None:
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def _with_logprobs(params: Any) -> Any:
    """For the workers only. The scheduler goes by the request's own parameters, and so does the client."""
    if params.logprobs == -1 or (params.logprobs or 0) >= NUM_TOP_TOKENS:
        return params
    params = copy.copy(params)
    params.logprobs = NUM_TOP_TOKENS
    return params


@functools.cache
def _scoring() -> interfaces.SamplingParams:
    params = copy.copy(prefill_only())
    params.prompt_logprobs = NUM_TOP_TOKENS
    return params


def _scores(found: Any) -> list[Scores]:
    """From vLLM's `LogprobsLists` or `LogprobsTensors`."""
    columns = (table[:, : 1 + NUM_TOP_TOKENS].tolist() for table in (found.logprob_token_ids, found.logprobs))
    return [Scores(tokens, logprobs) for tokens, logprobs in zip(*columns, strict=True)]


def _as_request(row_id: str, chunk: Chunk) -> interfaces.NewRequestData:
    from vllm.v1.core.sched.output import NewRequestData

    answer: Any = chunk.attempt.answer
    # vLLM returns scores where a prompt ends. Other chunks are left unfinished, so that they yield no token.
    tokens = answer.tokens[: chunk.end if chunk.is_scored else chunk.end + 1]
    return NewRequestData(
        req_id=row_id,
        prompt_token_ids=tokens,
        prefill_token_ids=tokens,
        mm_features=[],
        sampling_params=_scoring() if chunk.is_scored else prefill_only(),
        pooling_params=None,
        block_ids=chunk.block_ids,
        num_computed_tokens=chunk.start,
        lora_request=answer.lora_request,
    )
