"""Compute a document once, and reuse it anywhere in any prompt."""

from vllm_patches.core.patch import Patch
from vllm_patches.spans import settings
from vllm_patches.spans.vllm_hooks import targets

PATCH = Patch(
    name="span_cache",
    purpose="Compute a marked document once, and reuse it anywhere in any prompt.",
    upstream="https://github.com/omerpaz95/vllm/pull/6",
    remove_when="vLLM can reuse cached KV at another position",
    versions=">=0.30",
    tested="0.36.0",
    default=False,
    aliases=["VLLM_V1_SPANS_ENABLED"],
    settings=settings.ALL,
    implied_by=[settings.DISCOVER],
    arguments=["gap_policy_name", "gap_policy_config"],
    targets=(*targets.ALL, targets.ROUTES),
)
