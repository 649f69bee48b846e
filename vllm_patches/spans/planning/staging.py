"""From a prompt and its spans to its stages, under a policy that probes.

Each stage is planned from the prompt up to its own end, so that later turns plan it alike.
"""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache

from vllm_patches.spans.fallbacks import Fallback, FallbackReason
from vllm_patches.spans.planning import costs, fragments, likeness, media, question, stages
from vllm_patches.spans.planning.intervals import Interval, count_tokens
from vllm_patches.spans.planning.media import Media
from vllm_patches.spans.planning.policies import GapPolicy
from vllm_patches.spans.planning.repair import Probe
from vllm_patches.spans.planning.segments import places, spliced_segments
from vllm_patches.spans.planning.stages import Stage
from vllm_patches.spans.prompt.markers import Marked

# From an empty cache, each stage takes a step or two of the engine.
MAX_STAGES = 256
# Planning a stage with spans reads the whole prompt before it. Later spans are computed in place.
MAX_STAGES_WITH_SPANS = 32
# Most of an agent's results never come again, and storing a shorter one would cost over a tenth more.
LEAST_IN_A_LATER_RESULT = 2048
MAX_REMEMBERED = 1 << 14


class Seen(NamedTuple):
    """
    num_repeated: so many of a prompt's first tokens were sent before.
    first_length: that of the first prompt in its conversation to have its spans. The turns before that one
        were computed without them, and so need no stages.
    """

    num_repeated: int = 0
    first_length: int = 0


class Prompt(NamedTuple):
    """`seen` is what is known of earlier requests, where the result may depend on them."""

    token_ids: Sequence[int]
    spans: Sequence[Marked]
    tenant: bytes = b""
    media: Sequence[Media] = ()
    seen: Seen = Seen()


class Staged(NamedTuple):
    """`spans` are those that are spliced. Any that no stage has come first, and need no probe."""

    spans: Sequence[Marked] = ()
    stages: Sequence[Stage] = ()

    @property
    def unprobed(self) -> Sequence[Marked]:
        return [span for span in self.spans if not self.stages or span.end <= self.stages[0].start]


@dataclass
class Stager:
    """`can_revise` is false where the KV of earlier turns cannot be repaired further."""

    num_anchor_tokens: int
    # Those that each source computes for itself.
    num_unshared_anchor_tokens: int
    can_revise: bool = True
    turns: question.Turns = field(default_factory=question.Turns)
    decode: fragments.Decode | None = None
    _added: LRUCache[bytes, Staged | FallbackReason] = field(default_factory=lambda: LRUCache(MAX_REMEMBERED))

    def plan(self, policy: GapPolicy, prompt: Prompt) -> Staged:
        """A span that is short, or like other text, is plain text. Raises `Fallback` if all are."""
        num_unshared = self.num_unshared_anchor_tokens
        long = [span for span in prompt.spans if costs.pays(span, span.end - span.start, num_unshared)]
        if not long:
            raise Fallback(FallbackReason.SPANS_TOO_SHORT)
        prompt, tokens = prompt._replace(spans=long), array("i", prompt.token_ids)
        digest = sha256(ascii((prompt.tenant, prompt.media, type(policy), vars(policy))).encode())
        staged, reason, reached, num_with_spans = Staged(), FallbackReason.SPANS_TOO_SHORT, 0, 0
        if len(exchanges := self._exchanges(prompt)) > MAX_STAGES:
            raise Fallback(FallbackReason.TOO_MANY_TURNS)
        for start, end in exchanges:
            new = [span for span in long if reached < span.end <= end]
            edges = [(span.start, span.end, tuple(span.head), tuple(span.tail)) for span in new]
            digest.update(ascii((end, edges)).encode() + tokens[reached:end].tobytes())
            key, reached, num_with_spans = digest.digest(), end, num_with_spans + bool(new)
            added: Staged | FallbackReason = reason
            if new and num_with_spans <= MAX_STAGES_WITH_SPANS:
                added = self._added.get(key) or self._add(policy, prompt, staged, new, (start, end), key)
                self._added[key] = added
            if isinstance(added, FallbackReason):
                reason = added
                added = Staged(
                    (), [self._follow_up(staged.stages[-1], start, end, key)] if staged.stages else []
                )
            staged = Staged([*staged.spans, *added.spans], [*staged.stages, *added.stages])
            # A remembered stage must follow just what it followed when it was planned.
            digest.update(ascii((len(staged.spans), [one.key for one in added.stages])).encode())
        if not staged.spans:
            raise Fallback(reason)
        return staged

    def forget(self) -> None:
        self._added.clear()

    def _exchanges(self, prompt: Prompt) -> list[Interval]:
        if prompt.media or not self.can_revise:
            return [(0, len(prompt.token_ids))]
        found = question.exchanges(prompt.token_ids, places(prompt.spans), self.turns)
        num_together = sum(end <= prompt.seen.first_length for _, end in found)
        return [(0, found[num_together - 1][1]), *found[num_together:]] if num_together else found

    def _follow_up(self, last: Stage, start: int, end: int, key: bytes) -> Stage:
        """For a turn that brings no spans. All of it is the question."""
        stage = stages.lay_out(start, end, Probe(start, (), effort=last.probe.effort))
        return stage._replace(key=key)

    def _add(
        self,
        policy: GapPolicy,
        prompt: Prompt,
        so_far: Staged,
        new: Sequence[Marked],
        exchange: Interval,
        key: bytes,
    ) -> Staged | FallbackReason:
        """What a turn with new spans adds, or why they are plain text."""
        start, end = exchange
        is_short = count_tokens(places(new)) < LEAST_IN_A_LATER_RESULT and end > prompt.seen.first_length
        if is_short and question.is_in_later_result(prompt.token_ids[: new[0].start], self.turns):
            return FallbackReason.SPANS_TOO_SHORT
        tokens, spans = prompt.token_ids[:end], places([span for span in prompt.spans if span.end <= end])
        if self.decode and fragments.is_in_fragments(tokens, places(new), self.decode):
            return FallbackReason.TEXT_IN_FRAGMENTS
        distinct = list(itertools.compress(new, likeness.are_distinct(tokens, spans)[-len(new) :]))
        if not distinct:
            return FallbackReason.SPANS_TOO_ALIKE
        # Spans that are too alike are still not the user's words.
        images, num_answered = [one[:2] for one in prompt.media], start if so_far.spans else 0
        asked = question.find(tokens, spans, images, self.turns, prompt.seen.num_repeated, num_answered)
        probe = policy.plan_probe(places(distinct), asked)
        if probe is None and not so_far.stages:
            return Staged(distinct)
        if not (probe and probe.candidates) or media.within(prompt.media, probe.question_start, asked.start):
            return FallbackReason.SPANS_TOO_SHORT
        start = start if so_far.stages else probe.candidates[0][0]
        # An image is computed whole or not at all.
        stage = Stage(start, end, probe) if prompt.media else stages.lay_out(start, end, probe)
        # Where turns cannot be told apart, each would compute the whole history. Exact ones are prefix hits.
        has_turns = self.can_revise and list(tokens[-len(self.turns.reply) :]) == list(self.turns.reply)
        if costs.tokens_saved(stage) <= (0 if has_turns else count_tokens(stage.kept)):
            return (
                FallbackReason.SPANS_TOO_SHORT
                if len(distinct) == len(new)
                else FallbackReason.SPANS_TOO_ALIKE
            )
        segments = spliced_segments(distinct, [(probe.question_start, end)], end, self.num_anchor_tokens)
        segments = [one._replace(span=len(so_far.spans) + one.span) for one in segments]
        key = sha256(key + ascii(probe).encode()).digest()
        return Staged(distinct, [stage._replace(segments=segments, key=key)])
