"""Where sources can be kept beyond the pool."""

from collections.abc import Iterable
from typing import NamedTuple

from vllm_patches.spans.engine.source import Source, Tier
from vllm_patches.spans.planning.keys import Document


class Removal(NamedTuple):
    """The tiers that gave up something of a span, and those that may still have some of it."""

    removed_from: list[Tier]
    left_in: list[Tier]


class Backing:
    """This one keeps nothing. A feature may put another in its place."""

    def save(self, document: Document) -> None:
        """Told of each whole document that is computed or used."""

    def look_up(self, sources: Iterable[Source], request_id: str = "") -> bool:
        """Returns whether a request that has not started should wait for the answer."""
        return False

    def allocated(self, sources: Iterable[Source]) -> None:
        """These are leased for this step, and have their blocks."""

    def where(self, document: Document) -> list[Tier]:
        """The tiers that have the whole document."""
        return []

    def remove(self, document: Document, num_kept_blocks: int = 0) -> Removal:
        """Its first blocks may be kept, for documents that begin alike."""
        return Removal([], [])
