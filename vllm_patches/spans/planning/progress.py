"""How far a request has come through its plan.

                     LOAD_MATCHED
        WAITING ---------------------> LOADING
         |   |                            |
         |   +--- BLOCKS_ALLOCATED ---+---+
         |                            v
         |                       PREFILLING <-------+
         |                            |             |
         |                     SEGMENTS_PASSED   LOAD_FAILED
         |                            v             |
         +---- SEGMENTS_PASSED --> ORDINARY --------+
               (by a prefix hit)

PREEMPTED takes a running request back to WAITING.
"""

from dataclasses import dataclass
from enum import Enum, auto

from vllm_patches.spans.planning.plan import Plan


class Phase(Enum):
    # The request is new or preempted. The workers do not know it.
    WAITING = auto()
    # A KV connector has matched tokens. vLLM counts them all as computed, the holes among them too.
    LOADING = auto()
    # We lay out its steps. Between them the workers hold a placeholder under its id.
    PREFILLING = auto()
    # It is past its last segment, and vLLM schedules it like any other request.
    ORDINARY = auto()

    def after(self, event: "Event") -> "Phase":
        allowed, result = _TRANSITIONS[event]
        if self not in allowed:
            raise RuntimeError(f"span_cache: {event.name} cannot happen to a request that is {self.name}")
        return result


class Event(Enum):
    LOAD_MATCHED = auto()
    BLOCKS_ALLOCATED = auto()
    SEGMENTS_PASSED = auto()
    LOAD_FAILED = auto()
    PREEMPTED = auto()


_RUNNING = {Phase.PREFILLING, Phase.ORDINARY}
_TRANSITIONS = {
    Event.LOAD_MATCHED: ({Phase.WAITING}, Phase.LOADING),
    Event.BLOCKS_ALLOCATED: ({Phase.WAITING, Phase.LOADING, Phase.PREFILLING}, Phase.PREFILLING),
    Event.SEGMENTS_PASSED: ({Phase.WAITING, Phase.PREFILLING}, Phase.ORDINARY),
    Event.LOAD_FAILED: (_RUNNING, Phase.PREFILLING),
    Event.PREEMPTED: (_RUNNING, Phase.WAITING),
}


@dataclass(frozen=True)
class Progress:
    """A request at the start of a step. The counts are vLLM's; `num_tokens` includes generated tokens."""

    phase: Phase
    num_computed_tokens: int
    num_tokens: int

    def position(self, plan: Plan) -> int:
        """The first position whose KV is still missing."""
        if self.phase is Phase.LOADING:
            return min(self.num_computed_tokens, plan.holes[0][0])
        return self.num_computed_tokens

    def needs_proposal(self, plan: Plan) -> bool:
        if self.phase is Phase.WAITING:
            return plan.next_segment(self.num_computed_tokens) < len(plan.segments)
        return self.phase is not Phase.ORDINARY
