"""A patch in a package of its own: the engine logs each prompt that is longer than a limit."""

import logging
from collections.abc import Callable
from typing import Any

from vllm_patches import Patch, Setting, Target


def token_count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("a number of tokens")
    return int(text)


LIMIT = Setting("VLLM_PATCHES_LONG_PROMPTS_LIMIT", token_count, 4096)


def log_if_long(original: Callable[..., None], scheduler: Any, request: Any) -> None:
    if request.num_prompt_tokens > LIMIT.read():
        logging.getLogger(__name__).warning("a prompt of %d tokens has arrived", request.num_prompt_tokens)
    original(scheduler, request)


PATCH = Patch(
    name="long_prompts",
    purpose="Log the prompts that are longer than a limit.",
    versions=">=0.10",
    settings=[LIMIT],
    targets=[
        Target("vllm.v1.core.sched.scheduler", "Scheduler.add_request", wrap=log_if_long, params=["request"])
    ],
)
