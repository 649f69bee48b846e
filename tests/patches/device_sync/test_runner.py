import contextlib
import importlib
import re
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest

import vllm_patches
from tests.patches.isolation import only_on, patched, release_is, stock

NO_GPU = r"NVIDIA driver|No CUDA GPUs|CUDA error|accelerator"


def register_toy_device(**extras):
    """A device of torch's out-of-tree kind. Returns the list of calls that its module receives."""
    import torch

    calls = []

    class Stream:
        def __init__(self, device=None):
            calls.append("Stream")

        def synchronize(self):
            calls.append("Stream.synchronize")

    class Event:
        def __init__(self, enable_timing=False):
            calls.append("Event")

    module = ModuleType("toy")
    vars(module).update(
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: "the toy's current stream",
        current_device=lambda: 3,
        is_available=lambda: True,
        synchronize=lambda: calls.append("synchronize"),
        **extras,
    )
    torch.utils.rename_privateuse1_backend("toy")
    torch._register_device_module("toy", module)
    return calls


def bare_runner(device):
    import torch

    from tests.patches.real_vllm import bare, runner_class

    return bare(runner_class(), device=torch.device(device), cascade_attn_enabled=True)


@contextlib.contextmanager
def runner_on(device):
    from tests.patches.real_vllm import runner_class, single_worker

    with single_worker() as config:
        yield runner_class()(config, device)


def device_of_new_runner(name):
    with runner_on(name) as runner:
        return repr(runner.device)


def test_the_real_constructor_takes_a_device_name():
    outcome = stock(device_of_new_runner, "cpu")
    if release_is("<0.34"):
        assert re.search(NO_GPU, outcome.error)
    else:
        assert outcome.value == "'cpu'"
    assert patched(device_of_new_runner, "cpu").value == "device(type='cpu')"


def test_an_unknown_device_name_is_a_clear_error():
    assert patched(device_of_new_runner, "gpu0").error.startswith(
        "ValueError: the model runner's device 'gpu0'"
    )


def synchronise_on_cpu():
    import torch

    if release_is("<0.34"):
        return bare_runner("cpu")._sync_device()
    with runner_on(torch.device("cpu")) as runner:
        # This runner waits for its device at the end of a profile run. The model's part of that is left out.
        runner._dummy_run = lambda *args, **kwargs: (None, None)
        runner.is_last_pp_rank = False
        runner.model = runner.model_state = mock.MagicMock()
        return runner.profile_run()


def test_a_runner_on_a_cpu_synchronises_with_no_cuda_call_and_no_accelerator_error():
    assert re.search(NO_GPU, stock(synchronise_on_cpu).error)
    assert patched(synchronise_on_cpu).value is None


def synchronise_on_toy():
    calls = register_toy_device()
    bare_runner("toy:0")._sync_device()
    return calls


@only_on("<0.18")
def test_an_out_of_tree_device_is_synchronised_by_its_own_module():
    assert re.search(NO_GPU, stock(synchronise_on_toy).error)
    assert patched(synchronise_on_toy).value == ["synchronize"]


def properties(device, described):
    register_toy_device(**({"get_device_properties": lambda device: described} if described else {}))
    runner = bare_runner(device)
    runner._init_device_properties()
    return runner.device_properties, runner.num_sms, runner.cascade_attn_enabled


@only_on("<0.32")
@pytest.mark.parametrize(
    ("device", "described", "units"),
    [
        ("cpu", None, None),
        ("toy:0", None, None),
        ("toy:0", SimpleNamespace(name="toy"), None),
        ("toy:0", SimpleNamespace(multi_processor_count=12), 12),
        ("toy:0", SimpleNamespace(max_compute_units=448), 448),
    ],
)
def test_properties_come_from_the_device_and_those_that_it_lacks_are_none(device, described, units):
    assert stock(properties, device, described).error
    assert patched(properties, device, described).value == (described, units, units is not None)


def main_stream_on_toy():
    register_toy_device()
    return bare_runner("toy:0").main_stream


@only_on(">=0.17")
def test_the_main_stream_is_the_devices_own():
    assert stock(main_stream_on_toy).error
    assert patched(main_stream_on_toy).value == "the toy's current stream"


def structured_outputs_on(name):
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    from tests.patches.real_vllm import Redirect

    calls = register_toy_device() if name == "toy" else []
    with Redirect("toy", "cpu"):
        worker = StructuredOutputsWorker(4, 128, name, 1)
    worker.copy_stream.synchronize()
    return str(worker.device), calls


@only_on("==0.35.*")
@pytest.mark.parametrize(
    ("name", "expected"), [("cpu", ("cpu", [])), ("toy", ("toy:3", ["Stream", "Stream.synchronize"]))]
)
def test_structured_outputs_copy_on_a_stream_of_their_device(name, expected):
    assert "torch.cuda.Stream()" in stock(structured_outputs_on, name).trace
    assert patched(structured_outputs_on, name).value == expected


def pipeline_streams_on_toy():
    import torch
    from vllm.v1.worker.gpu.pp_utils import PPHandler

    from tests.patches.real_vllm import Redirect, single_worker

    with single_worker(), Redirect("toy", "cpu"):
        calls = register_toy_device()
        return PPHandler(4, 0, torch.device("toy:0")).main_stream, calls


@only_on(">=0.35")
def test_pipeline_parallelism_broadcasts_on_a_stream_of_its_device():
    assert "torch.cuda" in stock(pipeline_streams_on_toy).trace
    assert patched(pipeline_streams_on_toy).value == ("the toy's current stream", ["Stream"])


def copy_out_on_cpu():
    import torch

    with runner_on(torch.device("cpu")) as runner:
        from vllm.v1.worker.gpu import async_utils

        with async_utils.stream(runner.output_copy_stream, runner.main_stream):
            runner.output_copy_stream.wait_stream(runner.main_stream)
            return runner.output_copy_stream.record_event().query()


@only_on(">=0.34")
def test_the_copy_stream_works_with_the_main_stream_on_a_cpu():
    assert stock(copy_out_on_cpu).error
    assert patched(copy_out_on_cpu).value is True


def event_of_prompt_embeddings_on_cpu():
    import torch

    with runner_on(torch.device("cpu")):
        from vllm.v1.worker.gpu.model_states import prompt_embeds

        event = prompt_embeds.torch.Event()
        event.record()
        return event.query()


@only_on(">=0.36")
def test_prompt_embeddings_can_record_their_event_on_a_cpu():
    assert stock(event_of_prompt_embeddings_on_cpu).error
    assert patched(event_of_prompt_embeddings_on_cpu).value is True


def event_on_toy():
    import torch

    from tests.patches.real_vllm import runner_class
    from vllm_patches.patches.device_sync import followers

    calls = register_toy_device()
    followers.follow(torch.device("toy:0"))
    sys.modules[runner_class().__module__].torch.cuda.Event(blocking=True, enable_timing=True)
    return calls


def test_an_event_drops_the_options_that_only_cuda_has():
    assert patched(event_on_toy).value == ["Event"]


def torch_after_a_cpu_runner():
    import torch

    from tests.patches.real_vllm import runner_class

    modules = (torch, torch.cuda, torch.accelerator)
    before = [dict(vars(module)) for module in modules]
    with runner_on("cpu"):
        rebound = [k for m, old in zip(modules, before, strict=True) for k in old if vars(m)[k] is not old[k]]
    runner_module = sys.modules[runner_class().__module__]
    had_a_view = runner_module.torch is not torch
    vllm_patches.revert_all()
    return rebound, torch.cuda.is_initialized(), had_a_view, runner_module.torch is torch


def test_torch_cuda_is_not_rebound_for_the_process_and_reverting_ends_the_runners_view():
    assert patched(torch_after_a_cpu_runner).value == ([], False, True, True)


def stock_calls_on(device):
    import torch

    runner = bare_runner(device)
    name, use = ("synchronize", "_sync_device") if release_is("<0.18") else ("current_stream", "main_stream")
    with mock.patch.object(torch.cuda, name) as cuda_function:
        getattr(runner, use)()
    return cuda_function.call_count, sys.modules[type(runner).__module__].torch is torch


@pytest.mark.parametrize("device", ["cuda:0", "xla:0"])
def test_on_cuda_or_a_device_with_no_module_vllms_code_runs_with_the_real_torch(device):
    assert patched(stock_calls_on, device).value == (1, True)


def stream_under_vllms_cpu_worker():
    importlib.import_module("vllm.v1.worker.cpu.shm")
    return type(bare_runner("cpu").main_stream).__module__


@only_on(">=0.35")
def test_the_stand_ins_of_vllms_own_cpu_worker_stay_in_use():
    assert patched(stream_under_vllms_cpu_worker).value == "vllm.v1.worker.cpu.shm"


def test_the_status_says_not_needed_for_what_upstream_has_fixed():
    status = patched(vllm_patches.status).status["device_sync"]
    assert status.state == "applied"
    assert bool(re.search("has no _sync_device", status.reason)) == release_is(">=0.18")
