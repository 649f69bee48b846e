"""The steps of a made-up request. The self-check runs them, so that no user's request is the first to.

position   0           half                           end
probe      [  source  ][ run ][ spliced      ][ question ]
repair                        [ gap ]         [ question ]    and sample
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_patches.spans.messages import Blocks, Copy, Question, Row, SharedBlocks, Step


class Rehearsal(NamedTuple):
    """What this engine's requests can do. `shared` are blocks that they read in place."""

    probes: bool
    has_extra_rows: bool
    shared: Sequence[SharedBlocks] = ()

    def steps(self, block_ids: Blocks, length: int, row_length: int) -> list[Step]:
        """For a prompt of `length` tokens whose KV is in place. Its first half stands in for a source."""
        run = Row(length // 2, length // 2 + row_length)
        gap, question = Row(run.end, run.end + row_length), Row(length - row_length, length)
        copies = [Copy(run.end, question.start, 0, block_ids)]
        scored = Question(question.start, question.end, attempt=1) if self.probes else None
        first = 0 if self.has_extra_rows else 1
        return [
            Step(block_ids, [run, question][first:], copies, False, scored, self.shared),
            Step(block_ids, [gap, question][first:], [], True, None, self.shared),
        ]
