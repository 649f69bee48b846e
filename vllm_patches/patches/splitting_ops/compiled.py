"""Piecewise graphs under torch.compile, where vLLM cuts a traced graph at the ops in its list."""

from collections.abc import Callable
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.core.notes import note
from vllm_patches.patches.splitting_ops import breakable, names, ops

_VLLM_COMPILE = 3


def complete_list(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    # Afterwards, because the original fills in the defaults and can still change the mode.
    result = original(config, *args, **kwargs)
    note("splitting_ops", "extra ops", "")
    if _has_piecewise_graphs(config) and breakable.is_enabled(config):
        return result
    if why := _why_nothing_is_added(config):
        if ops.EXTRA_OPS.read():
            ops.report_no_effect("extra ops", f"{ops.EXTRA_OPS.name} has no effect, because {why}")
        return result
    before = config.splitting_ops
    after = names.complete(before, ops.vendor_ops(), config._attention_ops)
    if after != before:
        config.splitting_ops = after
        changes = names.describe(before, after)
        logger.info("splitting_ops: %s", changes)
        note("splitting_ops", "changes", changes)
    return result


def check_names(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only now, with the model built and traced, has every op that it can use been registered."""
    listed = kwargs.get("splitting_ops", kwargs.get("ops", args[-1] if args else None))
    # vLLM's defaults name the ops of every model, and a process registers only some.
    for name in ops.without_vllms_defaults(listed if isinstance(listed, list) else ()):
        ops.registered_overloads(name)
    return original(*args, **kwargs)


def _why_nothing_is_added(config: Any) -> str:
    if (config.mode if hasattr(config, "mode") else config.level) != _VLLM_COMPILE:
        return "vLLM does not compile the model piecewise"
    if _fuses_attention(config):
        return "attention fusion keeps the graph whole; turn it off, or set use_inductor_graph_partition"
    if not config.splitting_ops:
        return "splitting_ops is empty, which keeps the graph whole"
    if not _has_piecewise_graphs(config):
        return f"cudagraph_mode {getattr(config.cudagraph_mode, 'name', None)} has no piecewise graphs"
    return ""


def _has_piecewise_graphs(config: Any) -> bool:
    return config.cudagraph_mode is not None and config.cudagraph_mode.requires_piecewise_compilation()


def _fuses_attention(config: Any) -> bool:
    """Fusion needs attention inside the graph, unless Inductor does the splitting later."""
    passes = config.pass_config
    fuses = passes.fuse_attn_quant if hasattr(passes, "fuse_attn_quant") else passes.enable_attn_fusion
    return bool(fuses) and not getattr(config, "use_inductor_graph_partition", False)
