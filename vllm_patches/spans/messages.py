"""All that crosses between processes.

The scheduler sends the workers a `Step` for each request with a plan. They answer a probe with `ProbeScores`,
and the self-check with a `Report`. The front end and the engine talk through trace headers.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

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

    Keys are rotated by `start - offset + extra_shift` positions. If it is not `is_from_source`, the blocks
    are an earlier request's, whose keys are where they belong.
    """

    start: int
    end: int
    offset: int
    block_ids: Blocks
    extra_shift: int = 0
    is_from_source: bool = True


class SharedBlocks(NamedTuple):
    """Places in a request's block table that hold a source's blocks. Their keys lack a rotation by
    `shift`."""

    first: int
    num_blocks: int
    shift: int

    @property
    def indices(self) -> range:
        return range(self.first, self.first + self.num_blocks)


class Question(NamedTuple):
    """The workers score the positions up to `end` by the attention that [start, end) pays them.

    `attempt` tells the scores of a probe that was cut short from those of its successor. `echo` is
    computed from `start` on, in the place of the prompt's own tokens. Attention from the positions in
    `middle` counts for less.
    """

    start: int
    end: int
    attempt: int
    echo: Sequence[int] = ()
    middle: Sequence[tuple[int, int]] = ()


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


# vLLM's output has no field for scores. They travel among its prompt log-probabilities, under keys that are
# no request's id, since those are copied to the host without waiting.
SCORES_PREFIX = "\0span-scores-"


class ProbeScores(NamedTuple):
    tensor: "Tensor"

    def to_cpu_nonblocking(self) -> "ProbeScores":
        return ProbeScores(self.tensor.to("cpu", non_blocking=True))


def pop_scores(prompt_logprobs: dict[str, Any], request_id: str) -> Sequence[float] | None:
    scores = prompt_logprobs.pop(SCORES_PREFIX + request_id, None)
    return None if scores is None else scores.tensor.numpy()


@dataclass(frozen=True)
class Report:
    """A worker's answer to the engine. It can splice unless `failure` or `lost_wrapper` is set."""

    failure: str = ""
    # The largest relative error of any layer.
    error: float = 0.0
    # "Triton" or "torch".
    method: str = ""
    # Why the method is torch on a device that should run the kernel.
    kernel_failure: str = ""
    # The same for a probe's scores.
    scoring_failure: str = ""
    # A method of vLLM's whose wrapper did not run in the self-check's pass.
    lost_wrapper: str = ""
    # Extra rows must keep a step's rows times its longest context within this. 0 allows none; None, any.
    max_context_tokens: int | None = None


@dataclass
class Outcome:
    """What the span cache did to a request, up to its first token. `reason` is why it ran exactly."""

    approximate: bool = False
    reused: int = 0
    recomputed: int = 0
    stored: int = 0
    reason: str | None = "no_spans"

    def add(self, other: "Outcome") -> None:
        """For a response that is made of several requests."""
        self.approximate |= other.approximate
        self.reused += other.reused
        self.recomputed += other.recomputed
        self.stored += other.stored
        self.reason = None if self.approximate else other.reason


# vLLM's messages take no new fields. But an engine copies a request's trace headers to its outputs, and every
# front end ignores the headers that it does not know. So either side may run without the span cache.

# The front end sets this on a request with spans. An engine with the span cache removes it.
UNREAD_SPANS = "vllm-patches-unread-spans"
# The engine's counts since it last sent any, as JSON.
_COUNTS = "vllm-patches-span-counts"
_OUTCOME = "vllm-patches-span-outcome"
# Among counts that came on an output of their own, because no request had one.
NO_REQUEST_OUTPUTS = "no_request_outputs"


class HasHeaders(Protocol):
    trace_headers: Mapping[str, str] | None


def put_header(message: HasHeaders, name: str, value: str = "1") -> None:
    message.trace_headers = {**(message.trace_headers or {}), name: value}


def take_header(message: HasHeaders, name: str) -> str | None:
    headers = message.trace_headers
    if not headers or name not in headers:
        return None
    message.trace_headers = {key: value for key, value in headers.items() if key != name} or None
    return headers[name]


def put_counts(message: HasHeaders, counts: Mapping[str, int]) -> None:
    put_header(message, _COUNTS, json.dumps(counts))


def take_counts(message: HasHeaders) -> dict[str, int]:
    return json.loads(take_header(message, _COUNTS) or "{}")


def put_outcome(message: HasHeaders, outcome: Outcome) -> None:
    put_header(message, _OUTCOME, json.dumps(asdict(outcome)))


def take_outcome(message: HasHeaders) -> Outcome | None:
    """An engine of a later release may say more."""
    if found := json.loads(take_header(message, _OUTCOME) or "{}"):
        return Outcome(**{name: found[name] for name in vars(Outcome())})
    return None
