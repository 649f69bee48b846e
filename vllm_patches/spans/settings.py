"""The span cache's environment variables."""

import contextlib

from vllm_patches.core.settings import Setting, boolean, integer


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError("a share from 0 to 1, such as 0.01")


GAP_POLICY_ENABLE = Setting("VLLM_V1_SPANS_GAP_POLICY_ENABLE", boolean, True)
GAP_LENGTH = Setting("VLLM_V1_SPANS_GAP_LENGTH", integer(0), 32)
BLOCK_SIZE = Setting("VLLM_V1_SPANS_BLOCK_SIZE", integer(0), 0)
PAD_TOKEN = Setting("VLLM_V1_SPANS_PAD_TOKEN", integer(-1), -1)
AUTO_MIN_TOKENS = Setting("VLLM_V1_SPANS_AUTO_MIN_TOKENS", integer(0), 0)
AUDIT = Setting("VLLM_V1_SPANS_AUDIT", _share, 0.0)
ROUTES = Setting("VLLM_V1_SPANS_ROUTES", boolean, False)
DISCOVER = Setting("VLLM_V1_SPANS_DISCOVER", boolean, False)
SHARE = Setting("VLLM_V1_SPANS_SHARE", boolean, False)
DEBUG = Setting("VLLM_V1_SPANS_DEBUG", boolean, False)

ALL = (
    GAP_POLICY_ENABLE,
    GAP_LENGTH,
    BLOCK_SIZE,
    PAD_TOKEN,
    AUTO_MIN_TOKENS,
    AUDIT,
    ROUTES,
    DISCOVER,
    SHARE,
    DEBUG,
)
