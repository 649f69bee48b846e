"""Takes the API key from `x-api-key`, where clients of Anthropic's API send it."""

from collections.abc import Callable
from typing import Any

from vllm_patches.core import front_end
from vllm_patches.core.patch import Patch, Target


def verify_token(original: Callable[..., bool], self: Any, headers: Any) -> bool:
    if original(self, headers):
        return True
    key = headers.get("x-api-key")
    return bool(key) and original(self, type(headers)({"Authorization": f"Bearer {key}"}))


PATCH = Patch(
    name="api_key_header",
    purpose="Accept the API key in the x-api-key header.",
    upstream="https://github.com/vllm-project/vllm/issues/51572",
    remove_when="vLLM reads x-api-key",
    versions=">=0.30",
    tested="0.36.0",
    check=front_end.must_be_python,
    optional=True,
    targets=[
        Target(
            "vllm.entrypoints.serve.middleware.authenticate",
            "AuthenticationMiddleware.verify_token",
            wrap=verify_token,
            params=["headers"],
        )
    ],
)
