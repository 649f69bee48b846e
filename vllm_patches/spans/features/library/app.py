"""The wrapper that adds routes to the API server."""

from collections.abc import Callable
from typing import Any

from vllm_patches.spans.features.library import ADMIN_KEY, PRELOAD, ROUTES


def register_routers(original: Callable[..., Any], app: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(app, *args, **kwargs)
    if ROUTES.read() or PRELOAD.read():
        from vllm_patches.spans.features.library import admin, readiness, routes

        readiness.hold_the_start(app)
        if ROUTES.read():
            routes.add_to(app)
        if ADMIN_KEY.read():
            admin.guard(app)
    return result
