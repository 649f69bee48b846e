"""What happens in an engine. A feature overrides the events that it cares about."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.messages import Step
from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.staging import Seen
from vllm_patches.spans.prompt.markers import Marked


class Change(Enum):
    """Why KV that was computed earlier may no longer be used."""

    WEIGHTS = auto()
    # vLLM's prefix cache is being emptied, as it is around any update of the weights that vLLM does not see.
    RESET = auto()
    # Only what was computed with one LoRA adapter. That stays in the pool, under a tenant that nobody has
    # now.
    ADAPTER = auto()


class Events:
    def started(self) -> None:
        """Every feature has."""

    # A request, in the order of its life

    def arrived(self, request: interfaces.Request) -> None:
        """Any request, with spans or without."""

    def reason_to_run_exactly(self, request: Request) -> FallbackReason | None:
        return None

    def find_spans(
        self, request: interfaces.Request, admit: Callable[[Sequence[Marked], Seen], bool]
    ) -> bool:
        """A feature may choose any request's spans. It then passes them to `admit`, with what it has
        seen of the prompt before, and returns True. `admit` tells whether they will be spliced."""
        return False

    def planned(self, plan: Plan, request: Request) -> Plan:
        """Returns the plan, changed or not. It may raise `Fallback`."""
        return plan

    def admitted(self, state: RequestState) -> None:
        """The request will be spliced."""

    def spliced(self, request: Request, document: Document, is_hit: bool) -> None:
        """Once for each of its spans."""

    def leaves_blocks(self, state: RequestState, is_preempted: bool) -> None:
        """It is about to end or be preempted."""

    def finished(self, state: RequestState) -> None: ...

    # A step

    def step_began(self) -> None: ...

    def step_built(self, output: interfaces.SchedulerOutput, steps: Mapping[str, Step]) -> None:
        """vLLM has settled it, and has yet to count its tokens as computed."""

    def step_ran(self, output: interfaces.SchedulerOutput, results: interfaces.ModelRunnerOutput) -> None:
        """vLLM has yet to read the results."""

    def step_ended(self) -> None: ...

    # What is stored

    def document_added(self, tenant: bytes, text: Sequence[int]) -> None:
        """An operator has stored it, ahead of any request."""

    def document_removed(self, tenant: bytes, text: Sequence[int]) -> None: ...

    def workers_were_called(self) -> None:
        """By a client, with any method. That may have changed the weights."""

    def invalidating(self, change: Change) -> None:
        """Give up all blocks. A reset fails if any is held, and then `invalidated` does not follow."""

    def invalidated(self, change: Change) -> None: ...

    def stepped_aside(self, reason: FallbackReason) -> None:
        """From now on every request runs exactly."""
