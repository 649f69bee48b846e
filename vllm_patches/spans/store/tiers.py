"""What the span cache needs of vLLM's KV offloading. `vllm_hooks/tiers.py` provides it."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from vllm_patches.spans.store.pool import BlockTables


class Tier(Enum):
    """Where a stored span is. The value is its label in the metrics."""

    POOL = "gpu"
    RAM = "ram"
    DISK = "disk"
    # An object store, or another engine's RAM.
    REMOTE = "remote"


class Removal(NamedTuple):
    """The tiers that gave up something of a span, and those that may still have some of it."""

    removed_from: list[Tier]
    left_in: list[Tier]


class Query(Protocol):
    """The search for one span's blocks, which may end in one load."""

    def match(self, num_present_blocks: int) -> int | None:
        """How many of the first blocks there will be after a load. None while the tiers are finding out, or
        are bringing the blocks into RAM."""

    def load(self, tables: BlockTables, on_end: Callable[[bool], None]) -> Tier:
        """Right after a match, in a step that is being scheduled. `on_end` is told whether it succeeded."""

    def close(self) -> None:
        """A load that is under way then never reports its end, and its blocks may be freed at once."""


class Tiers(Protocol):
    def query(self, keys: Sequence[bytes]) -> Query: ...

    def save(self, keys: Sequence[bytes], pool_hashes: Sequence[bytes]) -> None:
        """As the next step is settled, if the pool still has the blocks. Those in RAM are refreshed."""

    def holding(self, keys: Sequence[bytes]) -> list[Tier]:
        """The tiers that have all of these blocks. Remote ones cannot be asked."""

    def remove(self, keys: Sequence[bytes], num_kept_blocks: int) -> Removal: ...
