"""Weights that are not among an engine's own parameters: those that a quantised kernel keeps, and the experts
of other data-parallel ranks. The keys of format 1 left them out."""

import contextlib
import datetime
import itertools
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_patches.spans.features.offloading import scan
from vllm_patches.spans.features.offloading.folder import Folder
from vllm_patches.spans.hooks.engine import data_parallel

if TYPE_CHECKING:
    import torch

# By an attribute's name: what leads to a weight, and what is scratch space although it sounds like one.
_WEIGHT = re.compile(r"weight|scale|zero|zp|bias|alpha|g_idx|precision_config|quant_config|^_?[wa][123]+$")
_HOLDER = re.compile(r"quant_method|scheme|kernel|^storage$|^data$|flex|_data$")
_SCRATCH = re.compile(r"workspace|buffer|cache|scratch|topk|loader")
_MAX_DEPTH, _WAIT = 6, datetime.timedelta(seconds=120)


def kept_by_kernels(model: "torch.nn.Module") -> Iterator[tuple[str, "torch.Tensor"]]:
    """Such as the experts of gpt-oss, which Triton's kernels wrap in objects of their own."""
    known = {one.data_ptr() for one in itertools.chain(model.parameters(), model.buffers())}
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        is_attention = hasattr(module, "kv_cache")
        if method is not None and not is_attention and not type(method).__name__.startswith("Unquantized"):
            for path, tensor in _tensors_in(module, name.replace(".base_layer", ""), _MAX_DEPTH):
                if tensor.numel() and not tensor.is_meta and tensor.data_ptr() not in known:
                    known.add(tensor.data_ptr())
                    yield path, tensor


def _tensors_in(holder: object, path: str, depth: int) -> Iterator[tuple[str, "torch.Tensor"]]:
    import torch

    for name, value in sorted(getattr(holder, "__dict__", {}).items()) if depth else ():
        if _SCRATCH.search(name) or not (_WEIGHT.search(name) or _HOLDER.search(name)):
            continue
        if isinstance(value, torch.Tensor):
            yield f"{path}.{name}", value
        elif not isinstance(value, torch.nn.Module | type):
            yield from _tensors_in(value, f"{path}.{name}", depth - 1)


def of_every_rank(engine: Any, own: bytes) -> list[bytes] | None:
    """Each data-parallel rank's fingerprint, or None if one stays away. All must call this as they start."""
    parallel, store = engine.vllm_config.parallel_config, data_parallel.store_of(engine, "weights")
    store.set(str(parallel.data_parallel_rank), own.hex())
    ranks = list(map(str, range(parallel.data_parallel_size)))
    try:
        store.wait(ranks, _WAIT)
    except RuntimeError:
        return None
    return [bytes.fromhex(store.get(rank).decode()) for rank in ranks]


def name_in(folder: Folder, partial: bytes, whole: bytes) -> bytes:
    """The fingerprint to use for weights that format 1 knew only in part.

    Its files go to the first whole weights that meet them, as a link in the folder records. Any other weights
    with the same part get keys of their own.
    """
    claim = folder.path / f"span-weights-{partial.hex()}"
    sizes = (file.size for file in scan.span_files(str(folder.path.parent), f"{folder.path.name}_r0/"))
    with contextlib.suppress(OSError):
        if (
            folder.is_writable
            and not claim.is_symlink()
            and folder.block_bytes in itertools.islice(sizes, 100)
        ):
            claim.symlink_to(whole.hex())
    with contextlib.suppress(OSError):
        return partial if os.readlink(claim) == whole.hex() else whole
    return whole
