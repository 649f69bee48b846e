"""The audit's ties to vLLM: recording the chosen requests, and handing their answers to the queue."""

import copy
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.core.patch import Unsupported
from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.events import Change
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.features.audit import AUDIT
from vllm_patches.spans.features.audit.job import AnswerWithAdapter, Auditing, scores_in, scoring
from vllm_patches.spans.features.audit.labels import Drop, Shape
from vllm_patches.spans.features.audit.verdict import NUM_TOP_TOKENS, Sampling, Scores
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of, lora_of
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.messages import Step
from vllm_patches.spans.planning import question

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


def _obstacle(scheduler: interfaces.Scheduler) -> str:
    config = scheduler.vllm_config
    if block_sizes_of(scheduler).recurrent:
        return "the model has recurrent layers"
    if scheduler.kv_cache_manager.prefix_cache_stats is None:
        return "statistics are off; leave out --disable-log-stats, or pass disable_log_stats=False to LLM"
    if config.model_config.logprobs_mode != "raw_logprobs":
        return "it needs --logprobs-mode raw_logprobs"
    if hasattr(config.lora_config, "validate_prompt_logprobs"):
        try:
            config.lora_config.validate_prompt_logprobs(scoring())
        except Exception as error:
            return f"vLLM would not score its prompts: {error}"
    return ""


class Auditor(Listener):
    def start(self) -> None:
        if problem := _obstacle(self.scheduler):
            raise Unsupported(problem)
        self._share, self._random, self._config = AUDIT.read(), random.Random(), self.scheduler.vllm_config
        self._recordings: dict[str, _Recording] = {}
        self._has_skipped_media = False
        self._job = Auditing(self.cache)
        self.queue = self._job.queue
        self.wrap(self.scheduler, "set_pause_state", self._set_pause_state)
        self.wrap(self.scheduler.kv_cache_manager.block_pool, "get_usage", self._get_usage)
        self.wrap(self.cache.engine.model_executor, "pin_lora", self._pin_lora)
        self.cache.background.add(self._job)

    def admitted(self, state: RequestState) -> None:
        request = state.request.original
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
            version = self.cache.admission.lora_versions.version(lora_of(request))
            self._recordings[request.request_id] = _Recording(version)

    def finished(self, state: RequestState) -> None:
        """An aborted request counts too, since that is how a stop string ends one."""
        request = state.request.original
        recording = self._recordings.pop(request.request_id, None)
        answer = request.all_token_ids[request.num_prompt_tokens :] if recording else ()
        if not recording or not answer or request.status.name == "FINISHED_ERROR":
            return
        if not state.plan.spliced:
            # Its probe ended in exact computation, which would only flatter the counts.
            return
        # The workers sample a token after the audit's last, and need a place for it.
        tokens = request.all_token_ids[: self.scheduler.max_model_len - 1]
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
            versions, version = self.cache.admission.lora_versions, recording.lora_version
            sampling = self._sampling(request.sampling_params)
            self.queue.add(
                AnswerWithAdapter(
                    list(tokens),
                    scores,
                    sampling,
                    self._shape(state),
                    request.request_id,
                    lora_request,
                    lambda: versions.version(lora) == version,
                )
            )

    def step_built(self, output: interfaces.SchedulerOutput, steps: Mapping[str, Step]) -> None:
        for new in output.scheduled_new_reqs:
            if new.req_id in self._recordings:
                new.sampling_params = _with_logprobs(new.sampling_params)
            if new.lora_request and new.lora_request.lora_int_id not in (self._job.loaded_loras or ()):
                self._job.loaded_loras = None

    def step_ran(self, output: interfaces.SchedulerOutput, results: interfaces.ModelRunnerOutput) -> None:
        for index, request_id in enumerate(results.req_ids) if self._recordings else ():
            if request_id in self._recordings and results.logprobs and results.sampled_token_ids[index]:
                request = self.scheduler.requests[request_id]
                # With speculative decoding a step can give several tokens.
                scores = scores_in(
                    results.logprobs.slice_request(index, len(results.sampled_token_ids[index]))
                )
                # If vLLM discards them, as it may after a preemption, the next take their places.
                first = request.num_tokens - request.num_prompt_tokens
                self._recordings[request_id].scores.update(enumerate(scores, first))
        self._job.read_results(output, results)

    def invalidating(self, change: Change) -> None:
        if change is Change.ADAPTER:
            self._job.loaded_loras = None
        else:
            self._drop_all()

    def stepped_aside(self, reason: FallbackReason) -> None:
        self._drop_all()

    def _set_pause_state(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A pause is when weights are replaced."""
        self._drop_all()
        return original(*args, **kwargs)

    def _get_usage(self, original: Original) -> float:
        share = self.queue.num_held_blocks / (self.scheduler.kv_cache_config.num_blocks - 1)
        return max(round(original() - share, 12), 0.0) if share else original()

    def _pin_lora(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Pinned adapters hold slots without being in use."""
        self._job.has_pinned_lora = True
        return original(*args, **kwargs)

    def _shape(self, state: RequestState) -> Shape:
        spans = state.plan.spans
        if len(spans) == 1:
            return Shape.ONE_SPAN
        asked = question.find(state.request.prompt_token_ids, spans, [], self.cache.admission.stager.turns)
        return Shape.QUESTION_LAST if asked.ends_in_question else Shape.QUESTION_FIRST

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

    def _drop_all(self) -> None:
        while self.queue.answers:
            self.queue.drop_first(Drop.RESET)
        while self._recordings:
            self._recordings.popitem()
            self.queue.count_drop(Drop.RESET)


def _with_logprobs(params: Any) -> Any:
    """For the workers only. The scheduler goes by the request's own parameters, and so does the client."""
    if params.logprobs == -1 or (params.logprobs or 0) >= NUM_TOP_TOKENS:
        return params
    params = copy.copy(params)
    params.logprobs = NUM_TOP_TOKENS
    return params
