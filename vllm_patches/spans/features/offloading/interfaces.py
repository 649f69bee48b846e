"""What this feature relies on of vLLM's objects, beyond what the span cache itself does."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from vllm_patches.spans.hooks import compat
from vllm_patches.spans.interfaces import describes

_OFFLOADING_SCHEDULER = (
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler:OffloadingConnectorScheduler"
)
_RAM_TIER = "vllm.v1.kv_offload.cpu.manager:CPUOffloadingManager"


class OffloadingConnector(Protocol):
    has_pending_push_work: Callable[[], bool]


class OffloadingConfig(Protocol):
    blocks_per_chunk: int
    kv_group_configs: Sequence[object]


@describes(_OFFLOADING_SCHEDULER)
class OffloadingScheduler(Protocol):
    config: OffloadingConfig
    manager: object


@describes(_OFFLOADING_SCHEDULER, compat.WITH_TIER_LOCK)
class LockingOffloadingScheduler(Protocol):
    """In the releases that hold the tiers' lock through a step."""

    def _release_step(self) -> None: ...


@describes(_OFFLOADING_SCHEDULER, compat.WITH_RECURRENT_LAYERS)
class HybridOffloadingScheduler(Protocol):
    """For a model with recurrent layers."""

    _req_status: Mapping[str, Any]
    _lookup_groups: tuple[int, ...]
    _sliding_window_groups: tuple[int, ...]


@describes("vllm.v1.kv_offload.tiering.fs.manager:FileSystemTierManager")
class FileTier(Protocol):
    file_mapper: Any
    _block_size: int


@describes(_RAM_TIER, compat.WITH_INVALIDATION)
class RamTier(Protocol):
    _policy: Any

    def _invalidate(self, keys: Iterable[bytes]) -> None: ...


@describes(_RAM_TIER, compat.WITHOUT_INVALIDATION)
class OlderRamTier(Protocol):
    """Before vLLM 0.36."""

    _policy: Any
    _num_evictable_cache_chunks: int

    def _free_chunk(self, chunk: object) -> None: ...
