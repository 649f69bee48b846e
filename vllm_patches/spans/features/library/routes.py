"""`/v1/spans`, in each API server. vLLM's `--api-key` guards every path under `/v1`.

The documents are tokenised here. All else happens in the engines, and each data-parallel rank gets each call.
"""

import asyncio
import functools
import json
import uuid
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response

from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.features.library import admin, documents
from vllm_patches.spans.features.library.calls import Refusal
from vllm_patches.spans.features.library.engines import Engines
from vllm_patches.spans.hooks.frontend import rendering

_SALT_HEADER = "X-Cache-Salt"
_UNKNOWN = "The engine knows no span with this id."


def add_to(app: FastAPI) -> None:
    from vllm.entrypoints.serve.utils.api_utils import validate_json_request

    app.post(admin.PATH, dependencies=[Depends(validate_json_request)])(store_spans)
    app.get(admin.PATH)(list_spans)
    app.delete(admin.PATH + "/{span_id}/pin")(unpin_span)
    # As a path, so that an id with a slash is an unknown id, and not an unknown route.
    app.delete(admin.PATH + "/{span_id:path}")(remove_span)


def _with_refusals(handler: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """In the form of vLLM's own errors."""

    @functools.wraps(handler)
    async def answer(raw_request: Request, **kwargs: Any) -> Any:
        try:
            admin.check(raw_request)
            return await handler(raw_request, **kwargs)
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
    engines, call_id = Engines(raw_request.app), uuid.uuid4().hex
    texts = await _tokenize(engines.client, body.documents)
    try:
        await engines.call("begin", call_id, texts, body.cache_salt, body.pin)
        await engines.call("load", call_id)
    except BaseException:
        # Also when the client hangs up.
        await asyncio.shield(engines.call_without_raising("end", call_id, False))
        raise
    by_rank = await asyncio.shield(engines.call("end", call_id, True, body.labels()))
    found = (dict(zip(by_rank, each, strict=True)) for each in zip(*by_rank.values(), strict=True))
    return JSONResponse({"object": "list", "data": [_merge(one) for one in found]})


@_with_refusals
async def list_spans(raw_request: Request, cache_salt: str | None = None) -> Response:
    """List the stored documents of one `cache_salt`, or those without any. No text is returned."""
    engines, after = Engines(raw_request.app), ""
    salt = cache_salt or unquote(raw_request.headers.get(_SALT_HEADER, "")) or None
    encoded: list[str] = []
    await engines.catch_up()
    while True:
        pages = await engines.call("page", salt, after)
        after = min(filter(None, (page["last"] for page in pages.values())), default="")
        found: dict[str, dict[int, dict[str, Any]]] = {}
        for rank, page in pages.items():
            for span in (span for span in page["data"] if not after or span["id"] <= after):
                found.setdefault(span["id"], {})[rank] = span
        # Page by page, since all at once would hold up the event loop.
        encoded += [json.dumps(_merge(found[key])) for key in sorted(found)]
        if not after:
            return Response(
                f'{{"object": "list", "data": [{", ".join(encoded)}]}}', media_type="application/json"
            )


@_with_refusals
async def unpin_span(raw_request: Request, span_id: str) -> JSONResponse:
    """Let a document be evicted again."""
    if not any((await Engines(raw_request.app).call("unpin", span_id)).values()):
        raise Refusal(HTTPStatus.NOT_FOUND, _UNKNOWN)
    return JSONResponse({"id": span_id, "pinned": False})


@_with_refusals
async def remove_span(raw_request: Request, span_id: str, synced_from: str = "") -> JSONResponse:
    """Remove a document, pinned or not, and say which tiers that reached.

    With `synced_from`, one that was also added in another way only loses that label.
    """
    engines = Engines(raw_request.app)
    if synced_from and any((await engines.call("unlabel", span_id, synced_from)).values()):
        return JSONResponse({"id": span_id, "deleted": False, "removed_from": [], "left_in": [], "in_use": 0})
    answers = list(filter(None, (await engines.call("remove", span_id)).values()))
    if not answers:
        raise Refusal(HTTPStatus.NOT_FOUND, _UNKNOWN)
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
        "last_used": max(span["last_used"] for span in spans),
        "ranks": sorted(rank for rank, span in by_rank.items() if span["place"]),
    }


def _union(lists: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(item for one in lists for item in one))
