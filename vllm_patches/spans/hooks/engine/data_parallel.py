"""Whether every data-parallel rank of a mixture of experts will run the self-check.

Such ranks share their experts, so a forward pass on one waits for a pass on each of the others. A rank
without the span cache never runs the self-check's pass. vLLM compares the ranks' settings only once they have
started, which is too late, so the ranks meet first in the key-value store of their process group. Unlike a
collective, that asks nothing of a rank that stays away.
"""

import time
from typing import Any

from vllm_patches.spans.fallbacks import FallbackReason, Obstacle

# Ranks come here straight from a warm-up that they run together.
_WAIT_SECONDS = 60.0
_EVERY_RANK = "every rank"


def wait_for_other_ranks(engine: Any, stage: str = "first") -> Obstacle | None:
    """Call this only if that stage of the self-check comes next. All who call it get the same answer."""
    parallel = engine.vllm_config.parallel_config
    if not shares_experts(engine.vllm_config):
        return None
    absent = _absent_ranks(store_of(engine, stage), parallel.data_parallel_rank, parallel.data_parallel_size)
    if not absent:
        return None
    return Obstacle(
        FallbackReason.CONFIGURATION,
        f"data-parallel rank {absent} did not join the self-check within {_WAIT_SECONDS:g} s, and ranks "
        "that share experts must run it together; start every rank with VLLM_PATCHES_SPAN_CACHE=1 and the "
        "same options",
    )


def shares_experts(config: Any) -> bool:
    return config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe


def store_of(engine: Any, stage: str) -> Any:
    from torch.distributed import PrefixStore, distributed_c10d

    # Under torchrun, engines have no group of their own, but share a process with a worker that has one.
    store = engine.dp_store if hasattr(engine, "dp_store") else distributed_c10d._get_default_store()
    return PrefixStore(f"span_cache_{stage}", store)


def _absent_ranks(store: Any, own_rank: int, size: int) -> str:
    """Such as "1, 3". Empty if all have come."""
    store.set(str(own_rank), "present")
    deadline = time.monotonic() + _WAIT_SECONDS
    while absent := [str(rank) for rank in range(size) if not store.check([str(rank)])]:
        if store.check(["verdict"]) or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    # The first verdict stands. Otherwise a late rank would find all present, and run the pass alone.
    verdict = store.compare_set("verdict", "", ", ".join(absent) or _EVERY_RANK).decode()
    return "" if verdict == _EVERY_RANK else verdict
