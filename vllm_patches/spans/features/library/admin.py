"""VLLM_V1_SPANS_ADMIN_KEY: the one key that `/v1/spans` takes, and that no other route does."""

import secrets
from collections.abc import Sequence
from http import HTTPStatus

from fastapi import FastAPI, Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_patches.spans.features.library import ADMIN_KEY
from vllm_patches.spans.features.library.calls import Refusal

PATH = "/v1/spans"
# In a request's scope, which no client can write to.
IS_ADMIN = "vllm_patches.is_admin"


def check(request: Request) -> None:
    if ADMIN_KEY.read() and not request.scope.get(IS_ADMIN):
        raise Refusal(HTTPStatus.FORBIDDEN, f"{PATH} takes only the key in {ADMIN_KEY.name}.")


def guard(app: FastAPI) -> None:
    """vLLM adds its own check of keys later, and outside all that is there. This must come before it."""
    from vllm import envs

    build = app.build_middleware_stack
    keys = [key for key in getattr(app.state.args, "api_key", None) or [envs.VLLM_API_KEY] if key]
    if ADMIN_KEY.read() in keys:
        raise ValueError(f"{ADMIN_KEY.name} is also an inference key; give it another")
    vars(app)["build_middleware_stack"] = lambda: _Gate(build(), app.root_path, keys)


class _Gate:
    """It lets the admin's calls through vLLM's check, under an inference key."""

    def __init__(self, app: ASGIApp, root_path: str, inference_keys: Sequence[str]) -> None:
        self._app, self._inference_keys = app, inference_keys
        self._key, self._paths = ADMIN_KEY.read().encode(), (f"{PATH}/", f"{root_path}{PATH}/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and f"{scope['path']}/".startswith(self._paths):
            headers = Headers(scope=scope)
            scheme, _, token = headers.get("Authorization", "").partition(" ")
            key = token if scheme.lower() == "bearer" else headers.get("x-api-key", "")
            if secrets.compare_digest(key.encode("latin-1"), self._key):
                scope = {**scope, IS_ADMIN: True}
                for inference_key in self._inference_keys[:1]:
                    MutableHeaders(scope=scope)["Authorization"] = f"Bearer {inference_key}"
        await self._app(scope, receive, send)
