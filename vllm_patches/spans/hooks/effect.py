"""Saying that the span cache has no effect: in the log, in the status, and by stopping in strict mode."""

from vllm_patches.core import settings
from vllm_patches.core.patch import State, Status
from vllm_patches.core.registry import registry
from vllm_patches.spans.feature import PATCH_NAME


def report_none(problem: str, state: State = "failed") -> None:
    registry.set_without_effect(PATCH_NAME, Status(PATCH_NAME, state, problem))
    registry.warn_once(PATCH_NAME, problem, "Requests with spans get exact output.")


def stop_if_strict(problem: str) -> None:
    if settings.STRICT.read():
        raise RuntimeError(f"{settings.STRICT.name} is on, and {PATCH_NAME} has no effect: {problem}")
