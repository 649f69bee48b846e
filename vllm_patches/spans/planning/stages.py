"""Stages: a conversation is probed and repaired turn by turn, each time on top of what the last turn left.

    prompt   | span | span | question | answer | question | answer | question |
    stages   [-------- first ---------]        [- second -]        [- third --]

A pass makes one stage's repair, and goes on to probe the next. With the earlier turns in the prefix cache, a
request starts at its last stage. Without them it goes through all, and so arrives at the same KV.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_patches.spans.planning.intervals import Interval, clip, count_tokens, subtract, union
from vllm_patches.spans.planning.repair import Probe
from vllm_patches.spans.planning.segments import SplicedSegment

# Longer text between spans is computed once, by the probe, and then repaired as a span is.
_LONGEST_LABEL = 48
# So is longer text after them, but for its end, which is computed again behind the repair.
_LONGEST_QUESTION, _RECOMPUTED_END = 96, 32


class Stage(NamedTuple):
    """
    start, end: what the turn added. The first stage starts at its first span.
    kept: the part of its question, if any, whose KV stays as the probe computed it.
    segments: the spans that the turn added, whole. A follow-up may have none.
    key: a hash of all that its gaps depend on.
    """

    start: int
    end: int
    probe: Probe
    kept: Sequence[Interval] = ()
    segments: Sequence[SplicedSegment] = ()
    key: bytes = b""

    def recomputed(self, gaps: Sequence[Interval]) -> list[Interval]:
        """What its repair computes. Without gaps, the probe has read the right KV already."""
        text = list(subtract(self.start, self.end, union(self.probe.stretches, self.kept)))
        return union(gaps, text) if gaps else []

    @property
    def num_repeated_tokens(self) -> int:
        """Those that both its probe and its repair compute, whatever the gaps."""
        return self.end - self.start - count_tokens([*self.probe.stretches, *self.kept])


class Repair(NamedTuple):
    """A stage with its gaps. `signature` is a hash of this repair and all before it."""

    stage: Stage
    gaps: Sequence[Interval]
    signature: bytes


def revised_blocks(stage: Stage, gaps: Sequence[Interval], block_size: int) -> list[int]:
    """The whole blocks before the stage that its gaps write again."""
    earlier = clip(gaps, 0, stage.start // block_size * block_size)
    return sorted(
        {index for start, end in earlier for index in range(start // block_size, -(-end // block_size))}
    )


def lay_out(start: int, end: int, probe: Probe) -> Stage:
    """The stage in which long ordinary text is computed once."""
    between = subtract(start, probe.question_start, probe.candidates)
    texts = [(low, high) for low, high in between if high - low > _LONGEST_LABEL]
    after = probe.question_start + len(probe.echo)
    kept = [(after, end - _RECOMPUTED_END)] if end - after > _LONGEST_QUESTION else []
    return Stage(start, end, probe._replace(texts=texts), kept)
