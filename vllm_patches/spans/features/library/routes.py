"""`/v1/spans`, in each API server. vLLM's `--api-key` guards every path under `/v1`.

The documents are tokenised here. All else happens in the engines, and each data-parallel rank gets each call.
"""

import asyncio
import functools
import uuid
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse

from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.features.library import documents
from vllm_patches.spans.features.library.calls import ENGINE_METHOD, Refusal, refusal_for
from vllm_patches.spans.hooks.frontend import rendering

_PATH = "/v1/spans"
_SALT_HEADER = "X-Cache-Salt"
_SECONDS_BETWEEN_HEALTH_CHECKS = 0.1


def add_to(app: FastAPI) -> None:
    from vllm.entrypoints.serve.utils.api_utils import validate_json_request

    app.post(_PATH, dependencies=[Depends(validate_json_request)])(store_spans)
    app.get(_PATH)(list_spans)
    # As a path, so that an id with a slash is an unknown id, and not an unknown route.
    app.delete(_PATH + "/{span_id:path}")(remove_span)


def _with_refusals(handler: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """In the form of vLLM's own errors."""

    @functools.wraps(handler)
    async def answer(*args: Any, **kwargs: Any) -> Any:
        try:
            return await handler(*args, **kwargs)
        except Refusal as refusal:
            kind = HTTPStatus(refusal.status).phrase
            error = {"message": str(refusal), "type": kind, "param": None, "code": refusal.status}
            return JSONResponse({"error": error}, refusal.status)

    return answer


@_with_refusals
async def store_spans(raw_request: Request) -> Any:
    """Store documents: `{"documents": [text, ...], "pin": false, "cache_salt": null}`."""
    from vllm.entrypoints.generate.base.protocol import validate_cache_salt
    from vllm.entrypoints.serve.utils.api_utils import with_cancellation

    try:
        body = documents.read_body(await _receive(raw_request))
    except ValueError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, str(error)) from None
    validate_cache_salt(body.cache_salt)
    _check_model(body.model, raw_request)
    return await with_cancellation(_store)(body, raw_request)


async def _receive(raw_request: Request) -> bytes:
    limit = documents.MAX_BODY_BYTES
    too_large = Refusal(413, f"The body is over {limit >> 20} MiB. Send these documents in several calls.")
    if int(raw_request.headers.get("Content-Length", 0)) > limit:
        raise too_large
    # A chunked body states no length.
    received = bytearray()
    async for chunk in raw_request.stream():
        received += chunk
        if len(received) > limit:
            raise too_large
    return bytes(received)


def _check_model(name: str | None, raw_request: Request) -> None:
    """Proxies choose a server by `model`, or add it to every body."""
    from vllm import envs

    if not name or envs.VLLM_SKIP_MODEL_NAME_VALIDATION:
        return
    models = raw_request.app.state.openai_serving_models
    if not models.is_base_model(name):
        message = f"Documents are stored for the model {models.model_name()!a}, not for {name[:200]!a}."
        raise Refusal(HTTPStatus.NOT_FOUND, message)


async def _store(body: documents.Body, raw_request: Request) -> JSONResponse:
    engines, call_id = _Engines(raw_request), uuid.uuid4().hex
    texts = await _tokenize(engines.client, body.documents)
    try:
        await engines.call("begin", call_id, texts, body.cache_salt, body.pin)
        await engines.call("load", call_id)
    except BaseException:
        # Also when the client hangs up.
        await asyncio.shield(engines.call_without_raising("end", call_id, False))
        raise
    by_rank = await asyncio.shield(engines.call("end", call_id, True))
    found = (dict(zip(by_rank, each, strict=True)) for each in zip(*by_rank.values(), strict=True))
    return JSONResponse({"object": "list", "data": [_merge(one) for one in found]})


@_with_refusals
async def list_spans(raw_request: Request, cache_salt: str | None = None) -> JSONResponse:
    """List the stored documents of one `cache_salt`, or those without any. No text is returned."""
    engines, after = _Engines(raw_request), ""
    salt = cache_salt or unquote(raw_request.headers.get(_SALT_HEADER, "")) or None
    found: dict[str, dict[int, dict[str, Any]]] = {}
    while True:
        pages = await engines.call("page", salt, after)
        for rank, page in pages.items():
            for span in page["data"]:
                found.setdefault(span["id"], {})[rank] = span
        if not (after := min(filter(None, (page["last"] for page in pages.values())), default="")):
            return JSONResponse({"object": "list", "data": [_merge(found[key]) for key in sorted(found)]})


@_with_refusals
async def remove_span(raw_request: Request, span_id: str) -> JSONResponse:
    """Remove a document, pinned or not, and say which tiers that reached."""
    answers = list(filter(None, (await _Engines(raw_request).call("remove", span_id)).values()))
    if not answers:
        raise Refusal(HTTPStatus.NOT_FOUND, "The engine knows no span with this id.")
    tiers = {key: _union([answer[key] for answer in answers]) for key in ("removed_from", "left_in")}
    in_use = sum(answer["in_use"] for answer in answers)
    return JSONResponse({"id": span_id, "deleted": True, **tiers, "in_use": in_use})


async def _tokenize(client: Any, texts: Sequence[str]) -> list[list[int]]:
    renderer, limit = client.renderer, client.model_config.max_model_len
    if renderer.tokenizer is None:
        raise Refusal(HTTPStatus.NOT_IMPLEMENTED, "The server has no tokenizer (--skip-tokenizer-init).")
    found: list[list[int]] = []
    num_tokens = 0
    # One at a time, so that live requests are tokenised in between.
    for index, text in enumerate(texts):
        tokens = await rendering.in_thread(renderer, documents.tokenize, renderer.tokenizer, text, limit)
        if not tokens:
            too_long = f"has {limit} tokens or more. {FallbackReason.SPAN_TOO_LONG.description}"
            problem = too_long if tokens is None else "has no tokens."
            raise Refusal(HTTPStatus.BAD_REQUEST, f"documents[{index}] {problem}")
        found.append(tokens)
        num_tokens += len(tokens)
        if index and num_tokens > documents.MAX_TOKENS:
            message = f"A call may have {documents.MAX_TOKENS} tokens. Send these documents in several."
            raise Refusal(HTTPStatus.BAD_REQUEST, message)
    return found


def _merge(by_rank: dict[int, dict[str, Any]]) -> dict[str, Any]:
    spans = list(by_rank.values())
    return {
        **spans[0],
        "place": _union([span["place"] for span in spans]),
        "pinned": any(span["pinned"] for span in spans),
        "hits": sum(span["hits"] for span in spans),
        "ranks": sorted(rank for rank, span in by_rank.items() if span["place"]),
    }


def _union(lists: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(item for one in lists for item in one))


class _Engines:
    """Those that this API server talks to. vLLM's public way to call them all returns only the first's answer
    before release 0.32."""

    def __init__(self, raw_request: Request) -> None:
        self.client: Any = getattr(raw_request.app.state, "engine_client", None)
        if not hasattr(getattr(self.client, "engine_core", None), "_call_utility_async"):
            raise Refusal(HTTPStatus.NOT_IMPLEMENTED, "This server has no engine that it can call.")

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
