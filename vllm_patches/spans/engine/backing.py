"""Where sources can be kept beyond the pool."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from vllm_patches.spans.engine.source import Source, Tier
from vllm_patches.spans.planning.keys import Document


class Removal(NamedTuple):
    """The tiers that gave up something of a span, and those that may still have some of it."""

    removed_from: list[Tier]
    left_in: list[Tier]


class Files(Protocol):
    """Sources on disk. These methods wait for it, so they are for other threads than the engine's.

    `home` is a folder that every engine with these files has, if this one may write there.
    `model` stands for the weights: another engine's files are of use only if it has the same.
    """

    home: Path | None
    model: bytes

    def keys_of(self, document: Document) -> list[bytes]:
        """One for each file. Documents that begin alike have the first in common."""

    def has_files(self, keys: Sequence[bytes]) -> bool: ...

    def remove_files(self, keys: Sequence[bytes]) -> Removal: ...


class Backing:
    """This one keeps nothing. A feature may put another in its place."""

    files: Files | None = None

    def save(self, document: Document) -> None:
        """Told of each whole document that is computed or used."""

    def look_up(self, sources: Iterable[Source], request_id: str = "") -> bool:
        """Returns whether a request that has not started should wait for the answer."""
        return False

    def allocated(self, sources: Iterable[Source]) -> None:
        """These are leased for this step, and have their blocks."""

    def where(self, document: Document) -> list[Tier]:
        """The tiers that have the whole document, apart from `files`."""
        return []

    def remove(self, document: Document, num_kept_blocks: int = 0) -> Removal:
        """Apart from `files`. Its first blocks may be kept, for documents that begin alike."""
        return Removal([], [])
