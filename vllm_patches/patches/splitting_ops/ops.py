"""The ops that the user and the platform add to vLLM's own, and what becomes of each."""

import functools
from collections.abc import Iterable
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.core.notes import note
from vllm_patches.core.settings import Setting
from vllm_patches.patches.splitting_ops import names

EXTRA_OPS = Setting[tuple[str, ...]]("VLLM_PATCHES_EXTRA_SPLITTING_OPS", names.parse_ops, ())
_KUNLUN_OP = "vllm::unified_attention_with_output_kunlun"


def vendor_ops() -> tuple[str, ...]:
    from vllm.platforms import current_platform

    # Asked of the class: an instance answers to any name, with a warning.
    on_kunlun = hasattr(type(current_platform), "is_kunlun") and current_platform.is_kunlun()
    return (_KUNLUN_OP, *EXTRA_OPS.read()) if on_kunlun else EXTRA_OPS.read()


def without_vllms_defaults(ops: Iterable[str]) -> list[str]:
    from vllm.config import CompilationConfig

    return [
        op for op in ops if op not in CompilationConfig._attention_ops and not op.endswith("_kv_cache_update")
    ]


def registered_overloads(name: str) -> list[Any]:
    """The `OpOverload`s that a name stands for. If torch has none, the user is told."""
    import torch

    namespace, op, overload = names.split_name(name) or ("", "", "")
    packet = getattr(getattr(torch.ops, namespace), op, None) if namespace else None
    found = [getattr(packet, each) for each in packet.overloads() if overload in ("", each)] if packet else []
    if not found:
        report_no_effect(name, f"no op {name} is registered, so it splits nothing; check its name")
    return found


def report_no_effect(topic: str, why: str) -> None:
    note("splitting_ops", topic, why)
    _warn_once(why)


@functools.cache
def _warn_once(text: str) -> None:
    logger.warning("splitting_ops: %s", text)
