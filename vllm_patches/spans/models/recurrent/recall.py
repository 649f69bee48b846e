"""The recall check: do these weights still find a fact among look-alike documents when those are spliced?

It runs before any request, on a scheduler of its own. So the engine's statistics, prefix cache and connector
never hear of it.
"""

import copy
from typing import Any, NamedTuple

from vllm_patches.bench import prompts, sets
from vllm_patches.bench.data import BenchError, Example
from vllm_patches.core.patch import Unsupported
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.hooks.engine import start
from vllm_patches.spans.hooks.engine.cache import SpanCache
from vllm_patches.spans.models.recurrent import FEATURE, FORCED, RECURRENT
from vllm_patches.spans.planning.policies import GapPolicy

_QUESTIONS, _PER_DRAW, _DOCUMENTS, _LENGTH, _SEED = 12, 4, 6, 350, 300
# So many must be right when computed exactly, and so many of those must really be spliced.
_LEAST_RIGHT, _LEAST_SPLICED = 9, 6
# A model may put a word or a mark before the fact.
_SPARE_TOKENS = 2


class Result(NamedTuple):
    """The last two count only questions that are right when computed exactly."""

    num_right: int
    num_spliced: int
    num_lost: int

    @property
    def has_passed(self) -> bool:
        return self.num_right >= _LEAST_RIGHT and self.num_spliced >= _LEAST_SPLICED and not self.num_lost

    def __str__(self) -> str:
        exact = f"{self.num_right} of {_QUESTIONS} answers were right when computed exactly"
        if self.num_right < _LEAST_RIGHT:
            return f"the recall check failed: {exact}, and it needs {_LEAST_RIGHT}"
        spliced = f"{exact}; {self.num_spliced} of those were spliced, and {self.num_lost} lost"
        if self.has_passed:
            return f"the recall check passed: {spliced}"
        return f"the recall check failed: {spliced}; it needs {_LEAST_SPLICED} spliced and none lost"


def check(cache: SpanCache, policy: GapPolicy) -> Result:
    """Raises `Unsupported` if the questions cannot be asked."""
    examples = sets.generate("look-alike", _QUESTIONS, _SEED, _DOCUMENTS, _LENGTH, _PER_DRAW)
    try:
        asker = _Asker(cache, policy)
        right = [one for one in examples if asker.ask(one, with_spans=False).is_right]
        answers = [asker.ask(one, with_spans=True) for one in right if len(right) >= _LEAST_RIGHT]
    except BenchError as error:
        skip = f"{RECURRENT.name}={FORCED} skips it"
        raise Unsupported(f"the recall check cannot run, because {error}; {skip}") from None
    return Result(
        len(right), sum(one.is_spliced for one in answers), sum(not one.is_right for one in answers)
    )


class _Answer(NamedTuple):
    is_right: bool
    is_spliced: bool


class _Asker:
    def __init__(self, cache: SpanCache, policy: GapPolicy) -> None:
        from vllm.tokenizers import cached_tokenizer_from_config
        from vllm.v1.core.sched.scheduler import Scheduler

        theirs: Any = cache.scheduler
        self._executor = cache.engine.model_executor
        self._tokenizer = cached_tokenizer_from_config(theirs.vllm_config.model_config)
        if self._tokenizer is None:
            raise BenchError("the engine has no tokenizer")
        config = copy.copy(theirs.vllm_config)
        config.kv_transfer_config = config.kv_events_config = config.ec_transfer_config = None
        self._scheduler = Scheduler(
            config, theirs.kv_cache_config, theirs.structured_output_manager, theirs.block_size
        )
        self._cache = start.attach(
            self._scheduler, policy, cache.admission.anchor, [FEATURE], cache.planner.max_context_tokens
        )
        start.teach_template(self._cache)
        self._cache.stats.logged_reasons.update(FallbackReason)

    def ask(self, example: Example, with_spans: bool) -> _Answer:
        """The answer's wording is given, as if the model had written it. Only the fact is left to it."""
        prompt, (fact,) = prompts.build(self._tokenizer, example), example.answers
        wording = example.grammar.partition("(")[0]
        before, whole = (
            self._tokenizer.encode(text, add_special_tokens=False) for text in (wording, wording + fact)
        )
        given = before if whole[: len(before)] == before else before[:-1]
        request = self._request(
            prompt.token_ids, len(whole) + _SPARE_TOKENS, prompt.extra_args if with_spans else {}
        )
        request.append_output_token_ids(given)
        self._scheduler.add_request(request)
        state = self._cache.states.get(request.request_id)
        self._run()
        is_right = fact in self._tokenizer.decode(request.output_token_ids[len(given) :])
        return _Answer(is_right, bool(state and state.plan.spliced))

    def _request(self, tokens: list[int], max_tokens: int, markers: dict[str, object]) -> Any:
        from vllm.sampling_params import SamplingParams
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
        from vllm.v1.request import Request

        if (length := len(tokens) + max_tokens) > self._scheduler.max_model_len:
            raise BenchError(f"its prompts take {length} tokens, which is more than --max-model-len")
        # The engine does this again, for its own kind of hash.
        init_none_hash(sha256)
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, extra_args=markers)
        hasher = get_request_block_hasher(self._scheduler.block_size, sha256)
        return Request("span-recall-check", tokens, params, None, block_hasher=hasher)

    def _run(self) -> None:
        from vllm_patches.spans.hooks.worker.self_check_pass import run_step

        while self._scheduler.has_requests():
            output = self._scheduler.schedule()
            result = self._executor.collective_rpc(run_step, args=(output,))[0]
            self._scheduler.update_from_output(output, result)
