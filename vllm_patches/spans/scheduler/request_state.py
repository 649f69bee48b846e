"""Everything that the scheduler keeps for one request with a plan."""

from dataclasses import dataclass, field

from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Event, Phase
from vllm_patches.spans.scheduler.interfaces import Request
from vllm_patches.spans.store.sources import Source


@dataclass(eq=False)
class RequestState:
    """`leases` holds the sources of the next few spliced segments, in order, by the segment's index."""

    request: Request
    plan: Plan
    phase: Phase = Phase.WAITING
    leases: dict[int, Source] = field(default_factory=dict)

    def on(self, event: Event) -> None:
        self.phase = self.phase.after(event)
