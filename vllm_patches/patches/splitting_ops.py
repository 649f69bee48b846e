"""Makes `splitting_ops` mean what it says on the installed release, in piecewise CUDA graph modes."""

import functools
from collections.abc import Callable
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.core.notes import note
from vllm_patches.core.patch import Patch, Target
from vllm_patches.core.settings import Setting
from vllm_patches.patches import _splitting

EXTRA_OPS = Setting[tuple[str, ...]]("VLLM_PATCHES_EXTRA_SPLITTING_OPS", _splitting.parse_ops, ())
_KUNLUN_OP = "vllm::unified_attention_with_output_kunlun"
_VLLM_COMPILE = 3


def _complete_list(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    # Afterwards, because the original fills in the defaults and can still change the mode.
    result = original(config, *args, **kwargs)
    before = config.splitting_ops
    if before and _is_piecewise(config) and not _fuses_attention(config):
        after = _splitting.complete(before, _vendor_ops(), config._attention_ops)
        if after != before:
            config.splitting_ops = after
            changes = _splitting.describe(before, after)
            logger.info("splitting_ops: %s", changes)
            note(PATCH.name, "changes", changes)
    return result


def _is_piecewise(config: Any) -> bool:
    mode = config.mode if hasattr(config, "mode") else config.level
    graphs = config.cudagraph_mode
    return mode == _VLLM_COMPILE and graphs is not None and graphs.requires_piecewise_compilation()


def _fuses_attention(config: Any) -> bool:
    """Fusion needs attention inside the graph, unless Inductor does the splitting later."""
    passes = config.pass_config
    fuses = passes.fuse_attn_quant if hasattr(passes, "fuse_attn_quant") else passes.enable_attn_fusion
    return bool(fuses) and not getattr(config, "use_inductor_graph_partition", False)


def _vendor_ops() -> tuple[str, ...]:
    from vllm.platforms import current_platform

    # Asked of the class: an instance answers to any name, with a warning.
    on_kunlun = hasattr(type(current_platform), "is_kunlun") and current_platform.is_kunlun()
    return (_KUNLUN_OP, *EXTRA_OPS.read()) if on_kunlun else EXTRA_OPS.read()


def _check_names(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only now, with the model built and traced, has every op that it can use been registered."""
    from vllm.config import CompilationConfig

    names = kwargs.get("splitting_ops", kwargs.get("ops", args[-1] if args else None))
    for name in names if isinstance(names, list) else ():
        # vLLM's own lists name the ops of every model, and a process registers only some.
        if name not in CompilationConfig._attention_ops and not name.endswith("_kv_cache_update"):
            _warn_unless_registered(name)
    return original(*args, **kwargs)


@functools.cache
def _warn_unless_registered(name: str) -> None:
    import torch

    namespace, op, overload = _splitting.split_name(name) or ("", "", "")
    packet = getattr(getattr(torch.ops, namespace), op, None) if namespace else None
    if packet is None or (overload and overload not in packet.overloads()):
        logger.warning("splitting_ops: no op %s is registered, so it splits nothing; check its name", name)


PATCH = Patch(
    name="splitting_ops",
    purpose="Respell and complete splitting_ops, so that piecewise graphs are cut at attention.",
    upstream="https://github.com/baidu/vLLM-Kunlun/pull/329",
    remove_when="vLLM takes both spellings, and lets a list add to its defaults",
    versions=">=0.10.1",
    tested="0.35.0",
    settings=[EXTRA_OPS],
    targets=[
        Target("vllm.config.compilation", "CompilationConfig.set_splitting_ops_for_v1", wrap=_complete_list),
        Target("vllm.compilation.backends", "split_graph", wrap=_check_names, optional=True),
        Target(
            "vllm.compilation.partition_rules",
            "inductor_partition_rule_context",
            wrap=_check_names,
            versions=">=0.11.1",
            optional=True,
        ),
    ],
)
