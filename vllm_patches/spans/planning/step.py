"""What one forward pass does for a request with a plan. The scheduler sends this to the workers."""

from collections.abc import Sequence
from typing import NamedTuple

# A block table for each KV cache group.
Blocks = tuple[list[int], ...]


class Row(NamedTuple):
    """A row of the batch, which computes positions [start, end).

    A source's row brings its own tokens and blocks. Any other row uses the request's.
    A drafter may read the token at `end` too. `next_token` is that of a source, or a filler after its last.
    """

    start: int
    end: int
    tokens: Sequence[int] | None = None
    block_ids: Blocks | None = None
    next_token: int = 0


class Copy(NamedTuple):
    """Fills the request's positions [start, end) from the source in `block_ids`, from its `offset` on.

    Keys are turned by `start - offset + extra_shift` positions. If it is not `is_from_source`, the blocks are
    an earlier request's, whose keys are where they belong.
    """

    start: int
    end: int
    offset: int
    block_ids: Blocks
    extra_shift: int = 0
    is_from_source: bool = True


class SharedBlocks(NamedTuple):
    """Places in a request's block table that hold a source's blocks. Their keys lack a turn by `shift`."""

    first: int
    num_blocks: int
    shift: int

    @property
    def indices(self) -> range:
        return range(self.first, self.first + self.num_blocks)


class Question(NamedTuple):
    """The workers score the positions up to `end` by the attention that [start, end) pays them.

    `attempt` tells the scores of a probe that was cut short from those of its successor.
    """

    start: int
    end: int
    attempt: int


class Step(NamedTuple):
    """The copies run before the rows.

    If `is_last`, the request has passed all its segments, and its last row goes on as an ordinary request.
    A probe's `question` is the end of its last row. `shared` says which of `block_ids` are not its own.
    """

    block_ids: Blocks
    rows: list[Row]
    copies: list[Copy]
    is_last: bool
    question: Question | None = None
    shared: Sequence[SharedBlocks] = ()
