"""An API server answers nothing, `/health` included, until the pins are back and the preload is stored."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from vllm_patches.core.log import logger
from vllm_patches.corpus import files, sync
from vllm_patches.corpus.client import Client
from vllm_patches.problem import Problem
from vllm_patches.records import Unreadable, escaped
from vllm_patches.spans.features.library import PRELOAD, PRELOAD_PIN, admin, routes
from vllm_patches.spans.features.library.calls import Refusal
from vllm_patches.spans.features.library.engines import Engines


def hold_the_start(app: FastAPI) -> None:
    """Files are checked at once. A bad one stops the start."""
    lifespan, paths = (
        app.router.lifespan_context,
        [Path(one) for one in PRELOAD.read().split(os.pathsep) if one],
    )
    try:
        corpus = files.read(paths, _say) if paths else None
    except Unreadable as error:
        raise ValueError(f"{PRELOAD.name}: {escaped(str(error))}") from None

    @contextlib.asynccontextmanager
    async def after_loading(started: FastAPI) -> AsyncIterator[Any]:
        async with lifespan(started) as state:
            # An engine that stores nothing has said why, and serves as stock vLLM does.
            with contextlib.suppress(Refusal):
                await Engines(app).call("settled")
            if corpus:
                with corpus:
                    await _preload(app, corpus)
            yield state

    app.router.lifespan_context = after_loading


async def _preload(app: FastAPI, corpus: files.Corpus) -> None:
    """As `spans sync` does, through routes that only this process can reach."""
    private, loop = FastAPI(), asyncio.get_running_loop()
    private.state = app.state
    routes.add_to(private)

    async def as_admin(scope: Scope, receive: Receive, send: Send) -> None:
        await private({**scope, admin.IS_ADMIN: True}, receive, send)

    def call(
        method: str,
        path: str,
        body: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        answer = asyncio.run_coroutine_threadsafe(
            http.request(method, path, json=body, headers=headers), loop
        ).result()
        if not answer.is_success:
            raise Problem(answer.json()["error"]["message"], "", answer.status_code)
        return answer.json()

    transport = httpx.ASGITransport(as_admin)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        try:
            await asyncio.to_thread(sync.sync, Client(call, None, _say), corpus, PRELOAD_PIN.read())
        except Problem as problem:
            # Requests compute what is missing, so a server without it is of more use than none.
            is_aside = problem.status == HTTPStatus.NOT_IMPLEMENTED
            logger.warning(
                "span_cache: %s %s: %s", PRELOAD.name, "has no effect" if is_aside else "stopped", problem
            )


def _say(text: str) -> None:
    logger.info("span_cache: %s: %s", PRELOAD.name, escaped(text))
