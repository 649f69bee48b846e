"""The front end's state: whether its wrappers are in place, and what it has to report."""

from typing import Any

from vllm_patches.core.log import logger


def check_wrappers(input_processor: Any) -> None:
    """Called before each request is processed."""


def track(input_processor: Any, request: Any) -> None:
    """Called for each request with spans, once its markers are in its `extra_args`."""


def count_ignored_marker(kind: str, detail: str) -> None:
    logger.warning("span_cache: %s", detail)
