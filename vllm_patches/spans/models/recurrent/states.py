"""Recurrent states in vLLM's pool. One takes a block in each recurrent KV cache group."""

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.pool import Pool

State = list[interfaces.Block]


class States:
    """`copies` are pairs of block ids, which the workers copy before the step's forward pass."""

    def __init__(self, blocks: interfaces.BlockPool, pool: Pool) -> None:
        self._blocks, self._pool, self.groups = blocks, pool, pool.block_sizes.recurrent
        self.copies: list[tuple[int, int]] = []

    def new(self) -> State:
        """It is never read before it is written, so it need not be zeroed."""
        return self._blocks.get_new_blocks(len(self.groups))

    def of(self, request: Request, block_index: int) -> State:
        """The one in vLLM's own tables."""
        tables = request.block_tables()
        return [tables[group][block_index] for group in self.groups]

    def hold(self, state: State) -> State:
        self._blocks.touch(state)
        return state

    def free(self, state: State) -> None:
        if state:
            self._pool.free([state])

    def copy(self, source: State, target: State) -> None:
        self.copies += ((one.block_id, other.block_id) for one, other in zip(source, target, strict=True))

    def publish(self, request: Request, state: State, num_blocks: int) -> None:
        """As the state after so many of the request's blocks, for prefix hits."""
        for group, block in zip(self.groups, state, strict=True):
            table, size = [block] * num_blocks, self._pool.block_size
            self._blocks.cache_full_blocks(request.original, table, num_blocks - 1, num_blocks, size, group)
