"""Which kinds of MLA can be spliced, and the limits where a backend expands each row's context."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.fallbacks import Fallback, FallbackReason, Obstacle
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.models.mla import expansion
from vllm_patches.spans.planning.plan import Plan


def obstacles(config: Any) -> Iterator[Obstacle]:
    if problem := why_not_spliced(config):
        yield Obstacle(FallbackReason.MLA, problem)


def why_not_spliced(config: Any) -> str:
    """Completes "no span is reused, since ...". Empty for a model without MLA, and for dense MLA."""
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    text_config = model.hf_text_config
    has_latent = bool(getattr(text_config, "kv_lora_rank", None))
    if not model.use_mla:
        return "vLLM runs the model's MLA as plain attention, with no latent cache" if has_latent else ""
    if not has_latent or any(getattr(text_config, "compress_ratios", None) or ()):
        return "the model's MLA compresses several tokens into one entry of its cache"
    # The self-check's prompt is far shorter than `index_topk`, so the indexer never has to choose in it.
    if hasattr(text_config, "index_topk"):
        return "the model's MLA is sparse, and the self-check cannot prove its indexer's cache"
    if cache_dtype.endswith("_ds_mla"):
        return f"the model's MLA has a packed cache ({cache_dtype}); pass --kv-cache-dtype auto"
    return ""


class MlaListener(Listener):
    def start(self) -> None:
        from vllm_patches.spans.models.mla.layers import worker_expands_contexts

        self.expands_contexts = any(self.cache.engine.model_executor.collective_rpc(worker_expands_contexts))
        if self.expands_contexts:
            planner = self.cache.planner
            limit = expansion.max_context_tokens(self.scheduler.scheduler_config.max_num_batched_tokens)
            if planner.max_context_tokens is None or limit < planner.max_context_tokens:
                planner.max_context_tokens = limit

    def announcement(self) -> str:
        limit = f"query_aware repairs at most {expansion.MAX_PROBED_RUNS} runs"
        return (
            f"this MLA backend expands the context for every run, so {limit}" if self.expands_contexts else ""
        )

    def planned(self, plan: Plan, request: Request) -> Plan:
        if self.expands_contexts:
            limit = expansion.MAX_PROBED_RUNS
            stages = [one._replace(probe=one.probe._replace(max_runs=limit)) for one in plan.stages]
            plan = replace(plan, stages=stages, stage=next(iter(stages), None))
            if not expansion.pays(plan):
                raise Fallback(FallbackReason.SPANS_TOO_SHORT)
        return plan
