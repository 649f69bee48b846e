"""`span_cache` in a response's usage: what happened to its request.

Each HTTP request has one `Outcome` in its context, which the tasks that serve it inherit.
"""

import functools
import json
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import asdict
from typing import Any

from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.messages import Outcome

KEY = "span_cache"
_LAST_EVENT_WITH_USAGE = "event: message_delta\ndata: "
_outcome: ContextVar[Outcome | None] = ContextVar("span_outcome", default=None)


def register_routers(original: Original, app: Any, *args: Any, **kwargs: Any) -> Any:
    app.add_middleware(_WithOutcome)
    return original(app, *args, **kwargs)


class _WithOutcome:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        token = _outcome.set(Outcome() if scope["type"] == "http" else None)
        try:
            await self._app(scope, receive, send)
        finally:
            _outcome.reset(token)


def add_request(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """The engine's outputs are read in another task, which finds the outcome on the request's state."""
    result = original(self, request, *args, **kwargs)
    if outcome := _outcome.get():
        self.request_states[request.request_id].span_outcome = outcome
    return result


def record(output_processor: Any, request_id: str, outcome: Outcome) -> None:
    if total := getattr(output_processor.request_states.get(request_id), "span_outcome", None):
        total.add(outcome)


def record_here(outcome: Outcome) -> None:
    if total := _outcome.get():
        total.add(outcome)


def init_details(original: Original, self: Any, /, **fields: Any) -> None:
    outcome = _outcome.get()
    original(self, **{KEY: asdict(outcome)} | fields if outcome else fields)


async def create_messages(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Anthropic's usage takes no other keys, so this adds it to the finished response."""
    response, outcome = await original(self, *args, **kwargs), _outcome.get()
    if outcome and isinstance(response, AsyncIterator):
        return _events_with(outcome, response)
    if outcome and (usage := getattr(response, "usage", None)):
        fields = usage.model_dump(exclude_none=True) | {KEY: asdict(outcome)}
        return _with_any_usage(response.__class__).model_construct(**dict(response) | {"usage": fields})
    return response


async def _events_with(outcome: Outcome, events: AsyncIterator[str]) -> AsyncIterator[str]:
    async for event in events:
        if event.startswith(_LAST_EVENT_WITH_USAGE):
            data = json.loads(event.removeprefix(_LAST_EVENT_WITH_USAGE))
            data["usage"] = (data.get("usage") or {}) | {KEY: asdict(outcome)}
            yield f"{_LAST_EVENT_WITH_USAGE}{json.dumps(data)}\n\n"
        else:
            yield event


@functools.cache
def _with_any_usage(response_class: Any) -> Any:
    from pydantic import create_model

    return create_model(response_class.__name__, __base__=response_class, usage=(dict, ...))
