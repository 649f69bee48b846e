"""Which blocks hold a request's state, from its prefix hit to the end of its prompt.

    position   0       hit         last exact block     first span               end
               |        |                  |                 |                    |
    state              the hit's -> published for others -> kept for repair -> the request's own

A state is updated in place. So a step ends at each of these stops, and the next goes on in a copy. The probe
and the repair both start from the kept state. vLLM's own tables get no state before the prompt's end, so none
that has skipped spliced text can come under an exact hash.
"""

from dataclasses import dataclass

from vllm_patches.spans.engine.placement import Allocation, Placement
from vllm_patches.spans.engine.pool import Pool
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.messages import Blocks, Step
from vllm_patches.spans.models.recurrent.states import State, States
from vllm_patches.spans.planning.plan import Plan

# Those in the picture, and one for a token that is computed in vain.
MOST_STATES = 5


@dataclass
class _Chain:
    """`by_stop` has the state that is, or will be, the one at each stop. The last of them is vLLM's."""

    by_stop: dict[int, State]
    unread: State
    position: int


class Chaining(Placement):
    # The recurrent layers would not see them.
    copies_cached_runs = False

    def __init__(self, pool: Pool, states: States) -> None:
        super().__init__(pool)
        self._states = states
        self._chains: dict[RequestState, _Chain] = {}
        # That of the request which vLLM is about to start.
        self._hit = 0

    def num_prompt_blocks(self, plan: Plan) -> int:
        return super().num_prompt_blocks(plan) + MOST_STATES * len(self._states.groups)

    def num_source_blocks(self, plan: Plan) -> int:
        return super().num_source_blocks(plan) + len(plan.documents) * len(self._states.groups)

    def allocation(
        self, state: RequestState, asked: Allocation, num_computed_tokens: int, end: int
    ) -> Allocation:
        if state in self._chains:
            return asked
        self._hit = num_computed_tokens
        # vLLM counts the request's own state, and we the unread one in its place.
        num_states = sum(stop > self._hit for stop in state.plan.stops)
        return asked._replace(reserved_blocks=asked.reserved_blocks + num_states * len(self._states.groups))

    def allocated(self, state: RequestState, end: int) -> None:
        if state in self._chains:
            return
        states, request, hit = self._states, state.request, self._hit
        *stops, last = (stop for stop in state.plan.stops if stop > hit)
        by_stop = {hit: states.hold(states.of(request, hit // self.pool.block_size - 1))} if hit else {}
        by_stop |= {stop: states.new() for stop in stops} | {last: states.hold(states.of(request, -1))}
        self._chains[state] = _Chain(by_stop, states.new(), hit)

    def unread_blocks(self, state: RequestState) -> Blocks:
        """Some kernels skip a row whose state is the null block, and leave its output undefined."""
        return (*super().unread_blocks(state), *([block.block_id] for block in self._chains[state].unread))

    def for_workers(self, state: RequestState, step: Step, end: int) -> Step:
        chain, states = self._chains[state], self._states
        stops, request = list(chain.by_stop), state.request
        # A probe has come to the end, and the repair goes back.
        start = stops[-2] if chain.position == stops[-1] else chain.position
        goal = next(stop for stop in stops if stop > start)
        if start in stops:
            states.copy(chain.by_stop[start], chain.by_stop[goal])
        if end == goal == state.plan.num_exact_blocks * self.pool.block_size:
            states.publish(request, chain.by_stop[goal], state.plan.num_exact_blocks)
        chain.position, tables = end, list(step.block_ids)
        # vLLM moves a row's state from the place of its first token to that of its last.
        for group, block in zip(states.groups, chain.by_stop[goal], strict=True):
            tables[group] = [block.block_id] * len(tables[group])
        if step.is_last:
            self.release(state)
        return step._replace(block_ids=tuple(tables))

    def release(self, state: RequestState) -> None:
        if chain := self._chains.pop(state, None):
            for one in (*chain.by_stop.values(), chain.unread):
                self._states.free(one)
