"""Engines and servers with vLLM's own offloading."""

import time

from tests.spans.helpers import counter, scheduler_of

RAM = {"kv_offloading_size": 0.02}


def tiering(folder, **more):
    """The value of `--kv-transfer-config` for RAM with a folder behind it."""
    tier = {"type": "fs", "root_dir": str(folder), "n_read_threads": 2, "n_write_threads": 2}
    extra = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 20 << 20, "secondary_tiers": [tier]}
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra | more,
    }


def on_disk(folder, **more):
    from vllm.config import KVTransferConfig

    return {"kv_transfer_config": KVTransferConfig(**tiering(folder, **more))}


def span_files(folder):
    return sorted(folder.rglob(f"*{b'spanblck'.hex()}.bin"))


def settle(llm):
    """Step for as long as a server's engine would. One in this process stops with its last request."""
    core = llm.llm_engine.engine_core.engine_core
    while scheduler_of(llm).has_requests() or core.batch_queue:
        if not core.step_fn()[1]:
            time.sleep(0.001)


def empty_the_pool(llm, and_ram=False):
    settle(llm)
    assert llm.reset_prefix_cache(reset_connector=and_ram)
    settle(llm)


def run_counting(llm, case, *args, **kwargs):
    """The output, and where its spans came from."""

    def counts():
        by_tier = {tier: counter(llm, "tier_hits", tier=tier) for tier in ("gpu", "ram", "disk")}
        return by_tier | {"misses": counter(llm, "misses")}

    before, output = counts(), case.run(llm, *args, **kwargs)
    return output, {name: count - before[name] for name, count in counts().items() if count != before[name]}
