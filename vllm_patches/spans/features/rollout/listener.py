"""Chooses each request's side, and counts what it has cost by its first token."""

import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, cast

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.events import Change
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.fallbacks import Fallback, FallbackReason
from vllm_patches.spans.features.rollout import HELD_BACK, ROLLOUT, SPLICED
from vllm_patches.spans.features.rollout.shadow import Documents, Prefixes
from vllm_patches.spans.hooks.engine.adapters import RequestAdapter
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.messages import Step
from vllm_patches.spans.planning import costs, question
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.settings import TRANSIENT_SALT


@dataclass
class _Prefill:
    """`held_back` is the plan that a request was not given."""

    request: Any
    prefix_hit: int = 0
    held_back: Plan | None = None
    num_computed: int = 0


class Rollout(Listener):
    def start(self) -> None:
        self._share, self._prefills = ROLLOUT.read(), dict[str, _Prefill]()
        self.cache.stats.logged_reasons.add(FallbackReason.ROLLOUT)
        self.invalidated(Change.RESET)

    def announcement(self) -> str:
        return f"{100 * self._share:g}% of conversations are spliced" if self._share < 1 else ""

    def invalidated(self, change: Change) -> None:
        if change is not Change.ADAPTER:
            pool = self.cache.admission.pool
            num_blocks = pool.num_usable_blocks // pool.num_groups
            self._prefixes = Prefixes(num_blocks, pool.block_size)
            self._documents = Documents(max(num_blocks * pool.block_size, self.scheduler.max_model_len))

    def planned(self, plan: Plan, request: Request) -> Plan:
        # A plan that is about to be refused belongs to neither side.
        if (
            self._share < 1
            and not _is_a_check(request)
            and self._lot(plan, request) >= self._share
            and costs.is_affordable(plan)
        ):
            self._prefills[request.request_id] = _Prefill(cast(RequestAdapter, request).original, 0, plan)
            raise Fallback(FallbackReason.ROLLOUT)
        return plan

    def admitted(self, state: RequestState) -> None:
        if not _is_a_check(request := cast(RequestAdapter, state.request)):
            prefix_hit = self._prefixes.use(state.plan.tenant, request.prompt_token_ids)
            self._prefills[request.request_id] = _Prefill(request.original, prefix_hit)

    def finished(self, state: RequestState) -> None:
        """Stock vLLM would keep the answer too, for the next turn."""
        request = cast(RequestAdapter, state.request).original
        if request.num_tokens > request.num_prompt_tokens + 1 and not _is_a_check(state.request):
            self._prefixes.use(state.plan.tenant, request.all_token_ids[:])

    def step_built(self, output: interfaces.SchedulerOutput, steps: Mapping[str, Step]) -> None:
        for request_id in self._prefills.keys() & output.num_scheduled_tokens.keys():
            prefill = self._prefills[request_id]
            request = prefill.request
            if not prefill.num_computed:
                # What this engine finds of a prefix, stock vLLM would find too.
                prefill.prefix_hit = max(prefill.prefix_hit, request.num_computed_tokens)
            # With asynchronous scheduling, the step after its last is built before its first token is out.
            if request_id in steps or request.num_computed_tokens < request.num_prompt_tokens:
                prefill.num_computed += output.num_scheduled_tokens[request_id]

    def step_ended(self) -> None:
        for request_id, prefill in list(self._prefills.items()):
            if prefill.request.num_output_tokens:
                self._count(self._prefills.pop(request_id))
            elif request_id not in self.scheduler.requests:
                del self._prefills[request_id]

    def _count(self, prefill: _Prefill) -> None:
        request, plan = prefill.request, prefill.held_back
        on_stock = prefill.num_computed if plan else request.num_prompt_tokens - prefill.prefix_hit
        totals = {"requests": 1, "prompt_tokens": request.num_prompt_tokens, "stock_tokens": on_stock}
        totals["computed_tokens"] = prefill.num_computed
        totals["first_token_seconds"] = max(time.time() - request.arrival_time, 0)
        for name, total in totals.items():
            self.count(f"side_{name}:{HELD_BACK if plan else SPLICED}", total)
        if plan:
            self.count(
                "forecast_tokens", max(on_stock + self._documents.added_tokens(plan, prefill.prefix_hit), 1)
            )

    def _lot(self, plan: Plan, request: Request) -> float:
        """From 0 up to 1, and the same for every turn of a conversation, in every engine."""
        if session := getattr(cast(RequestAdapter, request).original, "session_id", None):
            opening = session.encode(errors="replace")
        else:
            tokens, turns = request.prompt_token_ids, self.cache.admission.stager.turns
            start, end = question.user_turns(tokens, turns)[0]
            # Without a template's tokens, all that is known to stay as the prompt grows is its beginning.
            is_whole_prompt = (start, end) == (0, len(tokens))
            opening = array("i", tokens[start : plan.spans[0][1] if is_whole_prompt else end]).tobytes()
        salt = (request.cache_salt or "").encode(errors="replace")
        return int.from_bytes(sha256(salt + b"\0" + opening).digest()[:6], "big") / 2**48


def _is_a_check(request: Request) -> bool:
    """`doctor` and `replay` must see what splicing does, whatever the share."""
    return (request.cache_salt or "").startswith(TRANSIENT_SALT)
