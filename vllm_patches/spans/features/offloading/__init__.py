"""Offloading: keeps spans in RAM and on disk, through vLLM's own OffloadingConnector."""

from vllm_patches.core.patch import Target
from vllm_patches.core.settings import Setting
from vllm_patches.core.sizes import parse_bytes
from vllm_patches.spans.feature import CONNECTOR, Feature, Metric, Trait, on_objects

_FILES = "vllm.v1.kv_offload.tiering.fs"
_SCHEDULER = "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler:OffloadingConnectorScheduler"


def _limit(text: str) -> int:
    # Whoever writes 500 did not mean bytes, and would lose every stored span.
    if (size := parse_bytes(text)) < 64 << 10:
        raise ValueError("a size of 64KiB or more, such as 500GiB; a number without a unit counts bytes")
    return round(size)


DISK_LIMIT = Setting("VLLM_V1_SPANS_DISK_LIMIT", _limit, 0)

FEATURE = Feature(
    name="offloading",
    only_with=Trait.CONNECTOR,
    needs=["connectors"],
    settings=[DISK_LIMIT],
    listener=f"{__name__}.listener:OffloadingListener",
    worker=f"{__name__}.leftovers:Leftovers",
    targets=[
        *(
            on_objects(CONNECTOR, method)
            for method in (
                "on_new_request",
                "build_connector_meta",
                "has_pending_push_work",
                "update_connector_output",
            )
        ),
        on_objects(_SCHEDULER, "_remove_pending_job"),
        on_objects(f"{_FILES}.manager:FileSystemTierManager", "on_new_request"),
        on_objects(f"{_FILES}.manager:FileSystemTierManager", "shutdown"),
        *(
            Target(
                f"{_FILES}.io",
                function,
                wrap=f"{__name__}.folder:{function}",
                params=["paths", "view", "offsets", "block_size", "use_o_direct"],
            )
            for function in ("batch_load_block", "batch_store_block")
        ),
    ],
    metrics=[
        Metric("damaged_files", "Files of spans that failed their check, and were deleted."),
        Metric("failed_writes", "Times that a span could not be written to a folder."),
    ],
)
