"""Front end: from text and chat messages to the token indices of spans.

A marked chat part goes through `chat` (which text is marked), `fences` (where the chat template puts it),
`placement` (which tokens those are) and `markers` (the keys that carry the result to the engine).
"""

from vllm_patches.spans.prompt.builder import Prompt, Span, build_prompt

__all__ = ["Prompt", "Span", "build_prompt"]
