"""The fingerprint of a model: all that its KV depends on, but for tokens and tenant. It is in stored keys."""

import os
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_patches.core.log import logger
from vllm_patches.spans.features.offloading.all_weights import kept_by_kernels
from vllm_patches.spans.features.offloading.stored_keys import model_fingerprint
from vllm_patches.spans.planning.keys import digest_of

if TYPE_CHECKING:
    import torch

# Entries of a model's configuration that say where it came from or how to generate, not how it computes.
_IRRELEVANT = {"transformers_version", "name_or_path", "use_cache", "auto_map", "dtype", "torch_dtype"}


class Fingerprints(NamedTuple):
    """Of the engine's own parameters, and of those with what its kernels keep. Most models have no more."""

    partial: bytes
    whole: bytes


def fingerprints(config: Any, executor: Any) -> Fingerprints:
    digests = executor.collective_rpc(worker_digests)
    if problem := next((one for one in digests if isinstance(one, str)), ""):
        return Fingerprints(*[private(problem)] * 2)
    partial, others = (
        model_fingerprint(settings_of(config), [one[0] for one in digests]),
        [one[1] for one in digests],
    )
    return Fingerprints(partial, digest_of([partial, *others]) if any(others) else partial)


def private(reason: str) -> bytes:
    """With this fingerprint an engine finds only what it has stored itself."""
    logger.warning("span_cache: spans are not shared with other engines, since %s", reason)
    return os.urandom(32)


def settings_of(config: Any) -> dict[str, object]:
    speculative = config.speculative_config
    draft = getattr(speculative, "draft_model_config", None)
    has_draft = draft is not None and draft is not config.model_config
    settings = {
        "model": _model_settings(config.model_config),
        "draft": _model_settings(draft) | {"method": speculative.method} if has_draft else None,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "kv_cache_layout": getattr(config.cache_config, "kv_cache_layout", None),
    }
    return _plain_mapping(settings)


def _model_settings(model_config: Any) -> dict[str, object]:
    return {
        # With `--hf-overrides` applied. It has the RoPE settings and the checkpoint's quantisation.
        "config": model_config.hf_config.to_dict(),
        "revision": model_config.revision,
        "quantization": model_config.quantization,
        "compute_dtype": model_config.dtype,
    }


def _plain_mapping(mapping: Mapping[Any, object]) -> dict[str, object]:
    """Without what is unset, so that a new option in a later release changes nothing."""
    return {
        str(key): _plain(value)
        for key, value in mapping.items()
        if value is not None and key not in _IRRELEVANT and not str(key).startswith("_")
    }


def _plain(value: object) -> object:
    import torch

    if isinstance(value, Enum):
        return value.name
    if isinstance(value, Mapping):
        return _plain_mapping(value)
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    return _plain_mapping(getattr(value, "__dict__", {}))


def worker_digests(worker: Any) -> tuple[bytes, bytes] | str:
    """Runs in each worker. The second is of what kernels keep, or empty. Text says why there are none."""
    from vllm_patches.spans.features.offloading.weights import weights_digest
    from vllm_patches.spans.hooks.worker import monitors

    runner = worker.model_runner
    try:
        draft = runner.get_draft_model() if hasattr(runner, "get_draft_model") else None
        models = [one for one in (runner.get_model(), draft) if one is not None]
        with monitors.paused():
            weights = [weights_digest(_tensors(one)) for one in models]
            others = [weights_digest(found) for one in models if (found := list(kept_by_kernels(one)))]
        # Backends arrange a block's bytes in different ways, and vLLM's own file names do not say in which.
        backends = sorted({group.backend.get_name() for groups in runner.attn_groups for group in groups})
        return digest_of([*weights, *backends]), b"".join(others)
    except Exception as error:
        return f"the weights cannot be read ({type(error).__name__}: {error})"


def _tensors(model: "torch.nn.Module") -> Iterator[tuple[str, "torch.Tensor"]]:
    """The parameters, and the scales of a quantised KV cache. Other buffers are derived, or scratch space."""
    scales = (
        pair for pair in model.named_buffers() if pair[0].endswith(("_k_scale", "_v_scale", "_q_scale"))
    )
    for name, tensor in (*model.named_parameters(), *scales):
        # With `--enable-lora` each layer is wrapped in another.
        yield from _inner_tensors(name.replace(".base_layer.", "."), tensor)


def _inner_tensors(name: str, tensor: Any) -> Iterator[tuple[str, "torch.Tensor"]]:
    """Some quantised weights keep their bytes in other tensors."""
    if hasattr(tensor, "partitions"):
        inner = dict(tensor.partitions)
    elif hasattr(tensor, "__tensor_flatten__"):
        inner = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
    elif tensor.numel():
        yield name, tensor
        return
    elif name.endswith(".weight"):
        raise ValueError(f"{name} has been handed over to a kernel")
    else:
        return
    for key, one in inner.items():
        yield from _inner_tensors(f"{name}.{key}", one)
