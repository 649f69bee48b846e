"""A source borrows a state until it is computed. Only its attention's KV is stored."""

from dataclasses import dataclass, field
from typing import cast

from vllm_patches.spans.engine.pool import BlockTables, Pool
from vllm_patches.spans.engine.source import Source
from vllm_patches.spans.engine.sources import Sources
from vllm_patches.spans.models.recurrent.states import State, States
from vllm_patches.spans.planning.keys import Document


@dataclass(eq=False)
class BorrowingSource(Source):
    num_state_blocks: int = 0
    state: State = field(default_factory=list)

    @property
    def num_missing_blocks(self) -> int:
        return super().num_missing_blocks + (0 if self.ready or self.state else self.num_state_blocks)

    def tables_of_its_row(self) -> BlockTables:
        return [*self.tables, *([block] * len(self.tables[0]) for block in self.state)]


class BorrowingSources(Sources):
    """One that is only partly stored starts again, since the state to go on from is gone."""

    def __init__(self, pool: Pool, states: States) -> None:
        super().__init__(pool)
        self._states = states

    def release(self, source: Source) -> None:
        super().release(source)
        if not source.leases:
            self._give_back(source)

    def allocate(self, source: Source) -> None:
        super().allocate(source)
        if source.num_missing_blocks:
            cast(BorrowingSource, source).state = self._states.new()

    def advance(self, source: Source, num_computed_tokens: int) -> None:
        super().advance(source, num_computed_tokens)
        if source.ready:
            self._give_back(source)

    def can_go_on_from(self, source: Source, num_blocks: int) -> bool:
        return num_blocks == len(source.document.hashes)

    def _find(self, document: Document) -> Source:
        source = BorrowingSource(**vars(super()._find(document)), num_state_blocks=len(self._states.groups))
        if not source.ready:
            self._pool.free(source.tables)
            source.tables, source.num_computed_tokens = [[] for _ in source.tables], 0
        return source

    def _give_back(self, source: Source) -> None:
        borrower = cast(BorrowingSource, source)
        self._states.free(borrower.state)
        borrower.state = []
