"""What splicing costs, for marked and discovered spans alike. These rules never look at the cache, so a
request gets the same result whatever came before it."""

from collections import Counter
from collections.abc import Sequence

from vllm_patches.spans.planning.intervals import count_tokens
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.segments import SplicedSegment, places
from vllm_patches.spans.planning.stages import Stage
from vllm_patches.spans.prompt.markers import Marked

# A span takes a row of the batch and at least one block, which fewer spliced tokens do not repay.
MIN_SPLICED_TOKENS = 16
# The most that a request may compute, as a multiple of its prompt. The anchor's shared blocks come on top.
MAX_COST = 2


def tokens_saved(stage: Stage) -> int:
    """Against computing it exactly, once its sources are stored. Below 0 where splicing costs more."""
    if stage.probe.usual_tokens > stage.probe.most_tokens:
        # Its probe is expected to end in exact computation.
        return -stage.num_repeated_tokens
    return count_tokens(stage.probe.candidates) - stage.probe.usual_tokens - stage.num_repeated_tokens


def pays(span: Marked, num_spliced_tokens: int, num_unshared_anchor_tokens: int) -> bool:
    """Whether splicing this many of a span's tokens saves more than its source computes beside the span."""
    overhead = num_unshared_anchor_tokens + len(span.head) + len(span.tail)
    return num_spliced_tokens >= MIN_SPLICED_TOKENS and num_spliced_tokens > overhead


def segments_that_pay(
    segments: Sequence[SplicedSegment], spans: Sequence[Marked], num_unshared_anchor_tokens: int
) -> list[SplicedSegment]:
    spliced: Counter[int] = Counter()
    for segment in segments:
        spliced[segment.span] += segment.end - segment.start
    return [one for one in segments if pays(spans[one.span], spliced[one.span], num_unshared_anchor_tokens)]


def is_affordable(plan: Plan) -> bool:
    """For a request that finds nothing stored."""
    sources = {document.key: document for document in plan.documents.values()}.values()
    cost = sum(len(one.tokens) - (len(one.anchor.tokens) if one.anchor else 0) for one in sources)
    cost += plan.num_prompt_tokens - count_tokens(places(plan.unprobed))
    cost -= sum(tokens_saved(stage) for stage in plan.stages if stage.segments)
    # A step that only copies computes one token in vain, which can happen once for each source.
    return cost + len(plan.documents) <= MAX_COST * plan.num_prompt_tokens
