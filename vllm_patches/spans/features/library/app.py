"""The wrapper that adds routes to the API server."""

from collections.abc import Callable
from typing import Any

from vllm_patches.spans.features.library import ROUTES


def register_routers(original: Callable[..., Any], app: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(app, *args, **kwargs)
    if ROUTES.read():
        from vllm_patches.spans.features.library import routes

        routes.add_to(app)
    return result
