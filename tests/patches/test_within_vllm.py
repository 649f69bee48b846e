"""What the registry owes to vLLM and torch, whichever patches are on."""

import json
import os
import pickle
import sys

import pytest

import vllm_patches
from tests.patches.device_sync.test_runner import device_of_new_runner
from tests.patches.isolation import only_on, patched, release_is, stock
from tests.patches.splitting_ops.test_compiled import MISSPELT, cuts
from tests.patches.workspace_buffer.allocations import allocated_by, mla_decode_buffer
from vllm_patches import Patch, Target
from vllm_patches.core.registry import registry

OURS = {
    "VLLM_PATCHES_STRICT": "0",
    "VLLM_PATCHES_DEVICE_SYNC": "1",
    "VLLM_PATCHES_EXTRA_SPLITTING_OPS": "vendor::scan",
    "VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE": "0",
}


def start(revert=False, **options):
    from vllm.engine.arg_utils import EngineArgs

    from tests.patches.real_vllm import model_folder

    with model_folder() as folder:
        arguments = EngineArgs(model=folder, skip_tokenizer_init=True, dtype="float32", **options)
        if revert:
            vllm_patches.revert_all()
        return arguments.create_engine_config().model_config.max_model_len


def start_validating(revert=False):
    return start(revert, fail_on_environ_validation=True)


@only_on(">=0.17")
def test_vllms_validation_knows_our_variables_even_with_the_patches_off():
    assert "Unknown vLLM environment variable" in patched(start_validating, True, **OURS).error
    assert patched(start_validating, **OURS).value == 64
    assert stock(start_validating, **OURS).value == 64


@only_on(">=0.17")
def test_vllms_validation_passes_over_a_kubernetes_service_with_our_name():
    service = {"VLLM_PATCHES_PORT": "tcp://127.0.0.1:8000", "VLLM_PATCHES_SERVICE_HOST": "127.0.0.1"}
    assert "Unknown vLLM environment variable" in patched(start_validating, True, **service).error
    outcome = patched(start_validating, **service)
    assert (outcome.value, outcome.warnings) == (64, [])


def compile_key(revert=False):
    import vllm.envs

    from tests.patches.real_vllm import make_config

    if revert:
        vllm_patches.revert_all()
    variables = vllm.envs.compile_factors() if release_is(">=0.12") else vllm.envs.compute_hash()
    compilation = make_config().compilation_config
    config = getattr(compilation, "compute_hash", None) or compilation.compile_factors
    return json.dumps([variables, config()], default=str)


def test_installing_the_package_does_not_change_the_compile_cache_key():
    without = patched(compile_key, True).value
    assert patched(compile_key).value == without
    assert patched(compile_key, VLLM_PATCHES_STRICT="1", VLLM_PATCHES_DEVICE_SYNC="0").value == without
    assert patched(compile_key, VLLM_PATCHES_EXTRA_SPLITTING_OPS="vendor::scan").value != without


def carried_by_ray():
    from vllm.ray.ray_env import get_env_vars_to_copy

    return get_env_vars_to_copy()


def test_ray_carries_every_variable_of_ours():
    toggles = {patch.toggle for patch in registry.patches}
    assert patched(carried_by_ray).value >= {*OURS, *toggles}


def start_with_a_patch_that_does_not_fit():
    target = Target("vllm.engine.arg_utils", "EngineArgs.create_engine_config", wrap=print, params=["gone"])
    vllm_patches.register(Patch(name="stale", purpose="A patch for another release.", targets=[target]))
    return start()


def test_strict_mode_stops_vllms_start():
    assert patched(start_with_a_patch_that_does_not_fit).value == 64
    error = patched(start_with_a_patch_that_does_not_fit, VLLM_PATCHES_STRICT="1").error
    assert error.startswith("RuntimeError: VLLM_PATCHES_STRICT is on, and stale is unsupported")


def modules_that_arming_imports():
    import torch

    vllm_patches.revert_all()
    before = set(sys.modules)
    os.environ["VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE"] = "1GiB"
    vllm_patches.apply_all()
    return {name.split(".")[0] for name in set(sys.modules) - before}, torch.cuda.is_initialized()


def test_nothing_of_ours_imports_a_backend_or_initialises_cuda_before_workers_fork():
    outcome = patched(modules_that_arming_imports)
    assert outcome.status["workspace_buffer"].state == "applied"
    packages, initialised = outcome.value
    assert packages <= {"vllm_patches"}
    assert not initialised


def as_a_build_from_source(scenario, *args):
    import vllm

    vllm_patches.revert_all()
    vllm.__version__ = "0.1.dev1+gabc"
    vllm_patches.apply_all()
    return scenario(*args)


@pytest.mark.parametrize(
    ("name", "scenario", "expected"),
    [
        ("workspace_buffer", (allocated_by, mla_decode_buffer), 2**30),
        ("splitting_ops", (cuts, [MISSPELT]), ["vllm.unified_attention_with_output"]),
        ("device_sync", (device_of_new_runner, "cpu"), "device(type='cpu')"),
    ],
)
def test_on_a_build_from_source_signatures_decide(name, scenario, expected):
    outcome = patched(as_a_build_from_source, *scenario, VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE="1GiB")
    assert outcome.value == expected
    assert "signatures decided" in outcome.status[name].reason


def add_one(original, *args):
    return original(*args) + 1


def compiled_and_pickled():
    import torch
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.activation import SiluAndMul

    from tests.patches.real_vllm import single_worker

    x = torch.zeros(1, 4)
    targets = [
        Target(SiluAndMul.__module__, "SiluAndMul.forward_native", wrap=add_one),
        Target(utils.__name__, "get_token_bin_counts_and_mask", wrap=add_one),
    ]
    vllm_patches.register(Patch(name="plus_one", purpose="Add one.", targets=targets))
    with single_worker():
        layer = SiluAndMul()
    compiled = torch.compile(lambda x: layer.forward_native(x), backend="eager", fullgraph=True)
    wrappers = (SiluAndMul.forward_native, utils.get_token_bin_counts_and_mask)
    return compiled(x).tolist(), [pickle.loads(pickle.dumps(wrapper)) is wrapper for wrapper in wrappers]


def test_torch_compile_traces_a_wrapper_and_pickle_takes_it():
    assert stock(compiled_and_pickled).value[0] == [[0, 0]]
    assert patched(compiled_and_pickled).value == ([[1, 1]], [True, True])
