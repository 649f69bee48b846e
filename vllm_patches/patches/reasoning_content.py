"""Sends a chat's reasoning under its old name too.

Pydantic has captured the models' serialisers by the time that they can be wrapped. So the old name is kept as
an extra field, in step with the new one.
"""

from collections.abc import Callable
from typing import Any

from vllm_patches.core import front_end
from vllm_patches.core.patch import Patch, Target

_NEW, _OLD = "reasoning", "reasoning_content"


def init(original: Callable[..., None], self: Any, /, **fields: Any) -> None:
    original(self, **fields if fields.get(_NEW) is None else fields | {_OLD: fields[_NEW]})


def set_attribute(original: Callable[..., None], self: Any, name: str, value: Any) -> None:
    original(self, name, value)
    if name == _NEW and value is None:
        self.model_extra.pop(_OLD, None)
    elif name == _NEW:
        original(self, _OLD, value)


PATCH = Patch(
    name="reasoning_content",
    purpose="Send reasoning as reasoning_content too, for older clients.",
    upstream="https://github.com/vllm-project/vllm/issues/50624",
    remove_when="your clients read reasoning",
    versions=">=0.30",
    tested="0.36.0",
    check=front_end.must_be_python,
    default=False,
    targets=[
        Target(f"vllm.entrypoints.{module}.protocol", f"{model}.{method}", wrap=wrapper)
        for module, model in (("openai.chat_completion", "ChatMessage"), ("generate.base", "DeltaMessage"))
        for method, wrapper in (("__init__", init), ("__setattr__", set_attribute))
    ],
)
