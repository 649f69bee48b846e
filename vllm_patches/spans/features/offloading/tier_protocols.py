"""What fetching needs of vLLM's KV offloading. `tiers.py` provides it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from vllm_patches.spans.engine.backing import Removal
from vllm_patches.spans.engine.pool import BlockTables
from vllm_patches.spans.engine.source import Tier
from vllm_patches.spans.features.offloading.folder import Folder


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
    folders: Sequence[Folder]

    def file_keys(self, keys: Sequence[bytes]) -> list[bytes]:
        """vLLM's own keys for these blocks, each of which names a file."""

    def query(self, keys: Sequence[bytes]) -> Query: ...

    def save(self, keys: Sequence[bytes], pool_hashes: Sequence[bytes]) -> None:
        """As the next step is settled, if the pool still has the blocks. Those in RAM are refreshed."""

    def holding(self, keys: Sequence[bytes]) -> list[Tier]:
        """RAM, if it has all of these blocks."""

    def remove(self, keys: Sequence[bytes], num_kept_blocks: int) -> Removal: ...
