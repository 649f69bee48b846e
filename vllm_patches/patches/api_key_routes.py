"""Makes every route ask for the API key, but for a short list."""

import re
from collections.abc import Callable
from typing import Any

from vllm_patches.core import front_end, settings
from vllm_patches.core.patch import Patch, Status, Target
from vllm_patches.core.registry import registry


def _paths(text: str) -> tuple[str, ...]:
    paths = () if text == "none" else tuple(filter(None, re.split(r"[\s,]+", text)))
    if not all(path.startswith("/") for path in paths):
        raise ValueError("paths with commas between, such as /health,/metrics, or none")
    return tuple(path.rstrip("/") for path in paths)


OPEN_ROUTES = settings.Setting[tuple[str, ...]](
    "VLLM_PATCHES_OPEN_ROUTES", _paths, ("/health", "/ping", "/ready", "/readyz", "/metrics")
)


def guard(original: Callable[..., Any], self: Any, scope: Any, receive: Any, send: Any) -> Any:
    from starlette._utils import get_route_path
    from starlette.datastructures import Headers
    from starlette.responses import JSONResponse

    is_request = scope["type"] in ("http", "websocket") and scope.get("method") != "OPTIONS"
    is_guarded = is_request and get_route_path(scope).rstrip("/") not in OPEN_ROUTES.read()
    if is_guarded and not self.verify_token(Headers(scope=scope)):
        return JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
    return original(self, scope, receive, send)


def check_for_a_key(original: Callable[..., Any], app: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm import envs

    if not any(getattr(app.state.args, "api_key", None) or [envs.VLLM_API_KEY]):
        problem = "the server has no API key; pass --api-key, or set VLLM_API_KEY"
        registry.set_without_effect(PATCH.name, Status(PATCH.name, "unsupported", problem))
        registry.warn_once(PATCH.name, problem, "Every route is open.")
        if settings.STRICT.read():
            raise RuntimeError(f"{settings.STRICT.name} is on, and {PATCH.name} has no effect: {problem}")
    return original(app, *args, **kwargs)


PATCH = Patch(
    name="api_key_routes",
    purpose="Ask for the API key on every route but those for health and metrics.",
    upstream="https://github.com/vllm-project/vllm/issues/58144",
    remove_when="vLLM guards all its routes",
    versions=">=0.30",
    tested="0.36.0",
    check=front_end.must_be_python,
    default=False,
    settings=[OPEN_ROUTES],
    targets=[
        Target(
            "vllm.entrypoints.serve.middleware.authenticate",
            "AuthenticationMiddleware.__call__",
            wrap=guard,
            params=["scope", "receive", "send"],
        ),
        Target(
            "vllm.entrypoints.serve", "register_vllm_serve_api_routers", wrap=check_for_a_key, params=["app"]
        ),
    ],
)
