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

A request whose plan has a probe takes this way instead of PREFILLING:

        WAITING --PROBE_ALLOCATED--> PROBING --PROMPT_PROBED--> AWAITING_SCORES --GAPS_CHOSEN--> REPAIRING

With another stage to go, it is PROBING again. Otherwise SEGMENTS_PASSED makes it ORDINARY.
After LOAD_FAILED its probe starts again, from PREFILLING.
PREEMPTED takes any running request back to WAITING.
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
    # The probe goes through the prompt. vLLM's count stops at the stage's start.
    PROBING = auto()
    # The probe's last step is scheduled, and its scores have not come back yet.
    AWAITING_SCORES = auto()
    # As PREFILLING, but the segments that were probed are in place, and it may be behind vLLM's count.
    REPAIRING = auto()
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
    PROBE_ALLOCATED = auto()
    PROMPT_PROBED = auto()
    GAPS_CHOSEN = auto()
    SEGMENTS_PASSED = auto()
    LOAD_FAILED = auto()
    PREEMPTED = auto()


RUNNING_PHASES = set(Phase) - {Phase.WAITING, Phase.LOADING}
_TRANSITIONS = {
    Event.LOAD_MATCHED: ({Phase.WAITING}, Phase.LOADING),
    Event.BLOCKS_ALLOCATED: ({Phase.WAITING, Phase.LOADING, Phase.PREFILLING}, Phase.PREFILLING),
    Event.SEGMENTS_PASSED: ({Phase.WAITING, Phase.PREFILLING, Phase.REPAIRING}, Phase.ORDINARY),
    # From PREFILLING, where a failed load leaves it.
    Event.PROBE_ALLOCATED: ({Phase.WAITING, Phase.PROBING, Phase.PREFILLING, Phase.REPAIRING}, Phase.PROBING),
    Event.PROMPT_PROBED: ({Phase.PROBING}, Phase.AWAITING_SCORES),
    Event.GAPS_CHOSEN: ({Phase.AWAITING_SCORES}, Phase.REPAIRING),
    Event.LOAD_FAILED: (RUNNING_PHASES, Phase.PREFILLING),
    Event.PREEMPTED: (RUNNING_PHASES, Phase.WAITING),
}


@dataclass(frozen=True)
class Progress:
    """A request at the start of a step. The first two counts are vLLM's, and include generated tokens.

    Once it has begun a probe, its pass has come to `num_walked_tokens`. Earlier passes have left the first
    `num_placed_tokens` in its blocks.
    """

    phase: Phase
    num_computed_tokens: int
    num_tokens: int
    num_walked_tokens: int = 0
    num_placed_tokens: int = 0

    def position(self, plan: Plan) -> int:
        """The first position whose KV is still missing."""
        if self.phase is Phase.LOADING:
            return min(self.num_computed_tokens, plan.holes[0][0])
        is_staged = self.phase in (Phase.PROBING, Phase.AWAITING_SCORES, Phase.REPAIRING)
        return self.num_walked_tokens if is_staged else self.num_computed_tokens

    def needs_proposal(self, plan: Plan) -> bool:
        if self.phase is Phase.WAITING:
            hit = self.num_computed_tokens
            return plan.next_segment(hit) < len(plan.segments) or bool(plan.stage) or plan.lacks_kept(hit)
        return self.phase is not Phase.ORDINARY
