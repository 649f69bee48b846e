"""Sharing: running requests read one copy of a span, through an attention backend of its own."""

import importlib

from vllm_patches.core.patch import Target, Undo
from vllm_patches.core.settings import Setting, boolean
from vllm_patches.spans.feature import Feature

SHARE = Setting("VLLM_V1_SPANS_SHARE", boolean, False)


def _register_backend(runner_class: object) -> Undo:
    """A worker in a process of its own has not built the engine's configuration, where this is also done."""
    if not SHARE.read():
        return lambda: None
    backend = importlib.import_module(f"{__name__}.backend")
    backend.register()
    return backend.unregister


FEATURE = Feature(
    name="sharing",
    switch=SHARE,
    listener=f"{__name__}.listener:SharingListener",
    targets=[
        Target(
            "vllm.engine.arg_utils",
            "EngineArgs.create_engine_config",
            wrap=f"{__name__}.backend:create_engine_config",
        ),
        Target("vllm.v1.worker.gpu.model_runner", "GPUModelRunner", edit=_register_backend),
    ],
)
