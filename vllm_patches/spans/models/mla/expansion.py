"""Limits on runs, where attention expands a row's whole context before it reads it.

Most of vLLM's backends for multi-head latent attention do so for every row of more than one token. A run then
costs in proportion to its position, however short it is, and enough runs cost more than the whole prompt.
The ratios here count the multiplications in DeepSeek V3. They are not timings.
"""

from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.intervals import count_tokens, subtract
from vllm_patches.spans.planning.plan import Plan

# One token's way through a layer's weights costs about as much as expanding this many tokens,
EXPANDED_PER_TOKEN = 32
# or as attending to this many.
ATTENDED_PER_TOKEN = 16384
# The most runs that a probe chooses. Spread evenly, they cost up to a quarter of computing the prompt.
MAX_PROBED_RUNS = 16


def max_context_tokens(max_num_batched_tokens: int) -> int:
    """So that a step's extra rows hold up other requests about as long as a full step of tokens does."""
    return EXPANDED_PER_TOKEN * max_num_batched_tokens


def pays(plan: Plan) -> bool:
    """Whether the runs' expansions cost less than computing the spliced tokens would."""
    spliced = plan.spliced_after(0)
    expanded = sum(start for start, end in subtract(0, plan.num_prompt_tokens, spliced) if end - start > 1)
    if probe := plan.probe:
        middle = (probe.candidates[0][0] + probe.candidates[-1][1]) // 2
        expanded = 2 * expanded + min(probe.max_runs, probe.usual_tokens // repair.HEAD) * middle
    attended = sum((end - start) * (start + end) // 2 for start, end in spliced)
    return expanded / EXPANDED_PER_TOKEN < count_tokens(spliced) + attended / ATTENDED_PER_TOKEN
