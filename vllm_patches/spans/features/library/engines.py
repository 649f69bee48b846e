"""Calling the library in every engine behind an API server."""

import asyncio
from http import HTTPStatus
from typing import Any

from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.features.library.calls import ENGINE_METHOD, Refusal, refusal_for

_SECONDS_BETWEEN_HEALTH_CHECKS = 0.1
# Each round takes some dozens of changes. A replica that loads without end must not hold up a call for ever.
_MOST_ROUNDS = 1000


class Engines:
    """Those that this API server talks to. vLLM's public way to call them all returns only the first's answer
    before release 0.32."""

    def __init__(self, app: Any) -> None:
        self.client: Any = getattr(app.state, "engine_client", None)
        if not hasattr(getattr(self.client, "engine_core", None), "_call_utility_async"):
            raise Refusal(HTTPStatus.NOT_IMPLEMENTED, "This server has no engine that it can call.")

    async def catch_up(self) -> None:
        """With what other replicas on the folder have done."""
        for _ in range(_MOST_ROUNDS):
            if not any((await self.call("catch_up")).values()):
                return

    async def call(self, operation: str, *arguments: object) -> dict[int, Any]:
        """The answers by rank. If any rank refuses, this raises once all have answered."""
        answers = await self.call_without_raising(operation, *arguments)
        for rank, answer in answers.items():
            which = f"Data-parallel rank {rank}: " if len(answers) > 1 else ""
            if isinstance(answer, dict) and "refusal" in answer:
                status, message = answer["refusal"]
                raise Refusal(status, which + message)
            if isinstance(answer, Exception) and f"no attribute '{ENGINE_METHOD}'" in str(answer):
                unpatched = refusal_for(FallbackReason.ENGINE_UNPATCHED)
                raise Refusal(unpatched.status, which + str(unpatched))
            if isinstance(answer, BaseException):
                raise answer
        return answers

    async def call_without_raising(self, operation: str, *arguments: object) -> dict[int, Any]:
        core = self.client.engine_core
        ranks = list(core.engine_ranks_managed)
        calls = [
            asyncio.create_task(core._call_utility_async(ENGINE_METHOD, operation, arguments, engine=engine))
            for engine in core.core_engines
        ]
        try:
            # When an engine dies, vLLM fails its requests, but leaves these calls waiting for ever.
            waiting = set(calls)
            while waiting:
                _, waiting = await asyncio.wait(waiting, timeout=_SECONDS_BETWEEN_HEALTH_CHECKS)
                if self.client.errored:
                    break
            answers = [
                (call.exception() or call.result()) if call.done() else self.client.dead_error
                for call in calls
            ]
        finally:
            for call in calls:
                call.cancel()
        return dict(zip(ranks, answers, strict=False))
