"""The span cache's own environment variables. Each feature declares its own."""

from vllm_patches.core.settings import Setting, boolean, integer

GAP_POLICY_ENABLE = Setting("VLLM_V1_SPANS_GAP_POLICY_ENABLE", boolean, True)
GAP_LENGTH = Setting("VLLM_V1_SPANS_GAP_LENGTH", integer(0), 32)
BLOCK_SIZE = Setting("VLLM_V1_SPANS_BLOCK_SIZE", integer(0), 0)
PAD_TOKEN = Setting("VLLM_V1_SPANS_PAD_TOKEN", integer(-1), -1)
AUTO_MIN_TOKENS = Setting("VLLM_V1_SPANS_AUTO_MIN_TOKENS", integer(0), 0)
DEBUG = Setting("VLLM_V1_SPANS_DEBUG", boolean, False)

# Nothing under a `cache_salt` that begins like this leaves the KV cache. It is for `doctor` and `replay`.
TRANSIENT_SALT = "vllm-patches-doctor-"

ALL = (GAP_POLICY_ENABLE, GAP_LENGTH, BLOCK_SIZE, PAD_TOKEN, AUTO_MIN_TOKENS, DEBUG)
