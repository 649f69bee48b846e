"""The wrapper of vLLM's balancer, in each API server."""

import contextlib
from array import array
from collections.abc import Callable
from typing import Any

from vllm_patches.patches.rank_affinity.choice import Prompt, Ranks, describe
from vllm_patches.spans.planning import question
from vllm_patches.spans.prompt import markers

# Without a chat template's tokens, this many of the first stand for the conversation.
_OPENING = 256


def choose_engine(original: Callable[..., Any], self: Any, request: Any) -> Any:
    has_a_rank = request.data_parallel_rank is not None or request.request_id in self.reqs_in_flight
    if has_a_rank or request.sampling_params is None or request.prompt_token_ids is None:
        return original(self, request)
    engines, counts = self.core_engines, self.lb_engines
    if (ranks := getattr(self, "affinity_ranks", None)) is None or ranks.count != len(engines):
        ranks, self.affinity_turns = Ranks(len(engines)), _turns(self.vllm_config.model_config)
        self.affinity_ranks = ranks
    # The coordinator's counts lag, so vLLM's own balancer takes its client's as a floor too.
    own = getattr(self, "engine_inflight", {})
    loads = [
        max(sum(count[:2]), self.client_count * own.get(one, 0))
        for one, count in zip(engines, counts, strict=False)
    ]
    prompt = _prompt(request, self.affinity_turns)
    rank = request.data_parallel_rank = ranks.choose(prompt, loads) if len(loads) == len(engines) else None
    try:
        engine = original(self, request)
    finally:
        request.data_parallel_rank = None
    # vLLM counts only the requests that it has placed itself as waiting. They stay in that count until the
    # coordinator's next, so a lone API server goes by what it has in flight, which is exact.
    if rank is not None and not (self.client_count == 1 and own):
        counts[rank][0] += self.client_count
    ranks.sent(prompt, engines.index(engine))
    return engine


def _prompt(request: Any, turns: question.Turns) -> Prompt:
    tokens, spans = request.prompt_token_ids, []
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    with contextlib.suppress(TypeError, ValueError):
        spans = [
            (one.start, one.end)
            for one in markers.read(request.sampling_params.extra_args or {}, len(tokens)).spans
        ]
    if session := getattr(request, "session_id", None):
        key = ascii(session).encode()
    elif spans:
        key = array("i", tokens[slice(*spans[0])]).tobytes()
    else:
        start, end = question.user_turns(tokens, turns)[0]
        key = array("i", tokens[: end if start else _OPENING]).tobytes()
    tenant = ascii((request.cache_salt, request.lora_request and request.lora_request.lora_name))
    return describe(tenant.encode(), tokens, spans, key)


def _turns(model_config: Any) -> question.Turns:
    from vllm.tokenizers import cached_tokenizer_from_config

    return question.turns_of(cached_tokenizer_from_config(model_config))
