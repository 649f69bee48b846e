"""Which of the spans that were found to use, under a gap policy that probes.

Such a policy computes the ordinary text after the first span twice. Where a prompt mixes new documents with
known ones, it can therefore pay to leave the first few spans out.
"""

from collections.abc import Sequence

from vllm_patches.spans.planning import costs, repair
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.policies import GapPolicy
from vllm_patches.spans.prompt.markers import Marked


def worth_using(
    earlier: Sequence[Marked],
    new: Sequence[Marked],
    num_prompt_tokens: int,
    num_continued: int,
    policy: GapPolicy,
) -> list[Marked]:
    """`earlier` are the spans of an earlier prompt, of `num_continued` tokens, that this one continues."""
    if earlier and not policy.plan_probe(_intervals(earlier), repair.Asked(earlier[-1].end)):
        # It needed no probe, so with its span alone this prompt gets a prefix hit on the earlier one.
        together = _saving(_intervals([*earlier, *new]), num_prompt_tokens, policy)
        return [*earlier, *new] if together > num_continued - earlier[0].start else list(earlier)
    if earlier:
        # If these do not pay, the prompt runs exactly, and the conversation's later turns are prefix hits.
        return [*earlier, *new]
    if len(new) < 2:
        return list(new)
    spans, longest = _intervals(new), max(new, key=lambda span: span.end - span.start)
    # What a probe from each span on would save, but for its repair.
    savings, in_spans = [0] * len(spans), 0
    for index, (start, end) in reversed(list(enumerate(spans))):
        in_spans += end - start
        savings[index] = 2 * in_spans - (num_prompt_tokens - start)
    best = max(range(len(spans) - 1), key=savings.__getitem__)
    # A span that is left out is not stored either, so all are used unless that would cost the saving.
    alone = max(_saving(_intervals([longest]), num_prompt_tokens, policy), 0)
    for first in (0, best):
        if _saving(spans[first:], num_prompt_tokens, policy) > alone:
            return list(new[first:])
    return [longest] if alone else list(new[-1:])


def _saving(spans: Sequence[Interval], num_prompt_tokens: int, policy: GapPolicy) -> int:
    probe = policy.plan_probe(spans, repair.Asked(spans[-1][1]))
    spliced = spans if probe else [(start + repair.HEAD, end) for start, end in spans]
    return costs.tokens_saved(spliced, probe, num_prompt_tokens)


def _intervals(spans: Sequence[Marked]) -> list[Interval]:
    return [(span.start, span.end) for span in spans]
