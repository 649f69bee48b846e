"""The span cache: compute a document once, and reuse it anywhere in any prompt."""

from vllm_patches.spans.planning.policies import GapPolicy, register_gap_policy
from vllm_patches.spans.prompt.builder import Span, build_prompt

__all__ = ["GapPolicy", "Span", "build_prompt", "register_gap_policy"]
