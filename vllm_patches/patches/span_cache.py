"""Compute a document once, and reuse it anywhere in any prompt."""

from vllm_patches.core.patch import Patch
from vllm_patches.spans import settings
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.feature_list import FEATURES
from vllm_patches.spans.hooks import targets

PATCH = Patch(
    name=PATCH_NAME,
    purpose="Compute a marked document once, and reuse it anywhere in any prompt.",
    upstream="https://github.com/omerpaz95/vllm/pull/6",
    remove_when="vLLM can reuse cached KV at another position",
    versions=">=0.30",
    tested="0.36.0",
    default=False,
    aliases=["VLLM_V1_SPANS_ENABLED"],
    settings=(
        *settings.ALL,
        *(one for feature in FEATURES for one in (feature.switch, *feature.settings) if one),
    ),
    implied_by=[feature.switch for feature in FEATURES if feature.switch and feature.implies_patch],
    arguments=["gap_policy_name", "gap_policy_config"],
    targets=targets.ALL,
)
