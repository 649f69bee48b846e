"""vLLM's scheduler with the span cache's planner, from a model's configuration and tokenizer alone."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import vllm_patches
from vllm_patches.core import settings
from vllm_patches.spans.hooks import compat
from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.intervals import Interval, count_tokens, union
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.traffic.simulation import DISCOVERED, STOCK, Simulation

BLOCK_SIZE = 16
# What Granite repairs beside the heads, for 1,000 tokens of documents as for 4,000, and its largest share.
_REPAIRED_TOKENS, _MOST_REPAIRED = 195, 0.3


class CannotEstimate(Exception):
    pass


def configure(model: str, options: dict[str, Any]) -> Any:
    """The default policy on the CPU platform, whatever this shell has set for a server."""
    for name in [name for name in os.environ if name.startswith("VLLM_V1_SPANS_")]:
        del os.environ[name]
    os.environ |= {
        settings.CPU_PLATFORM.name: "1",
        settings.ENABLED.name: "1",
        "VLLM_PATCHES_SPAN_CACHE": "1",
    }
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    vllm_patches.apply_all()
    from vllm.engine.arg_utils import EngineArgs

    from vllm_patches.spans.hooks import support

    fixed = {
        "enforce_eager": True,
        "async_scheduling": False,
        "max_num_batched_tokens": 8192,
        "max_num_seqs": 256,
    }
    arguments = EngineArgs(model, block_size=BLOCK_SIZE, language_model_only=True, **fixed | options)
    model_config = arguments.create_model_config()
    if model_config.is_attention_free or model_config.is_hybrid:
        raise CannotEstimate(
            "There is no estimate for a model with Mamba or other recurrent layers, for which the span cache "
            "steps aside by default. Serve it with VLLM_V1_SPANS_RECURRENT=1, and use `vllm-patches replay`."
        )
    config = arguments.create_engine_config()
    if obstacle := next(support.in_config(config), None):
        raise CannotEstimate(f"The span cache steps aside for this model, since {obstacle.explanation}.")
    return config


def simulate(
    config: Any, mode: str, pool_tokens: int, scores: Callable[[Plan], np.ndarray] | None = None
) -> Simulation:
    """Without `scores`, each probe ends in the usual repair."""
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.structured_output import StructuredOutputManager

    config, num_blocks = copy.copy(config), pool_tokens // BLOCK_SIZE + 1
    config.cache_config = copy.copy(config.cache_config)
    config.cache_config.num_gpu_blocks = num_blocks
    pool = KVCacheConfig(num_blocks, [], [compat.group_of_one_attention_layer(BLOCK_SIZE)])
    scheduler = Scheduler(config, pool, StructuredOutputManager(config), BLOCK_SIZE)
    if mode != STOCK:
        probes = _attach(scheduler, mode).planner.probes
        probes.choose_gaps = probes.choose_gaps if scores else usual_gaps
    init_none_hash(_quick_hash)
    hasher = get_request_block_hasher(BLOCK_SIZE, _quick_hash)
    return Simulation(
        scheduler, hasher, scores or (lambda plan: np.zeros(plan.num_prompt_tokens, np.float32))
    )


def _quick_hash(block: object) -> bytes:
    """For SHA-256, which a simulation does not need. It has the same length."""
    return hash(block).to_bytes(8, "little", signed=True) * 4


def _attach(scheduler: Any, mode: str) -> Any:
    from vllm_patches.spans.feature_list import FEATURES
    from vllm_patches.spans.hooks.engine import start
    from vllm_patches.spans.planning.policies import QueryAware

    model, names = scheduler.vllm_config.model_config, ["eviction", "discovery" * (mode == DISCOVERED)]
    features = [feature for feature in FEATURES if feature.name in names]
    cache = start.attach(scheduler, QueryAware(), start.anchor_of(model), features)
    start.teach_template(cache)
    cache.admission.stager.can_revise = model.get_sliding_window() is None
    return cache


def usual_gaps(
    probe: repair.Probe, scores: object, earlier: Sequence[Interval], unrepaired: Sequence[Interval]
) -> list[Interval]:
    """As many tokens as the default policy usually repairs, spread over the spans."""
    own, total = probe.stretches, max(count_tokens(probe.stretches), 1)
    share = (count_tokens(repair.heads(own)) + min(_REPAIRED_TOKENS, _MOST_REPAIRED * total)) / total
    gaps = [(start, min(end, start + max(round(share * (end - start)), repair.HEAD))) for start, end in own]
    # A follow-up mostly repairs one run in the earlier spans, however short they are.
    # It is put in one of the longest stretches that are left, and each turn picks by its position.
    if longest := sorted(unrepaired, key=lambda one: one[0] - one[1])[: len(earlier)]:
        start, end = longest[probe.question_start % len(longest)]
        gaps.append((start, min(start + repair.USUAL_IN_A_FOLLOW_UP, end)))
    return union(gaps)
