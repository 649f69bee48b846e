"""Which of the spans that were found to use, under a gap policy that probes."""

from collections.abc import Sequence

from vllm_patches.spans.planning.policies import GapPolicy
from vllm_patches.spans.prompt.markers import Marked


def worth_using(
    earlier: Sequence[Marked], new: Sequence[Marked], num_prompt_tokens: int, policy: GapPolicy
) -> list[Marked]:
    """`earlier` are the spans of an earlier prompt that this one continues."""
    return [*earlier, *new]
