"""vLLM's own breakable capture and replay, around a stand-in for `torch.cuda.CUDAGraph`.

The stand-in records nothing, so an op runs again on replay only if it was kept out of the graph.
"""

from unittest import mock

import pytest

from tests.patches.isolation import only_on, patched, stock
from tests.patches.splitting_ops.test_compiled import EXTRA, configure

pytestmark = only_on(">=0.22")
BREAKABLE = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}


def capture_and_replay(listed=None, graphs="PIECEWISE"):
    """The ops that ran on each of two replays, each with the input that it saw."""
    import torch
    from vllm.compilation import breakable_cudagraph
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import BatchDescriptor, set_forward_context

    ran = []

    def scan(x, output):
        ran.append(("scan", x.item()))
        output.copy_(x * 2)

    def double(x):
        ran.append(("double", x.item()))
        return x * 2

    library = torch.library.Library("vendor", "FRAGMENT")
    library.define("scan(Tensor x, Tensor(a!) output) -> ()")
    library.define("double(Tensor x) -> Tensor")
    library.impl("scan", scan, "CPU")
    library.impl("double", double, "CPU")
    # Held by the model from before the capture, as a layer might hold it.
    scan_op = torch.ops.vendor.scan.default

    def model(x, output):
        scan_op(x, output)
        torch.ops.vendor.double(output)

    config = configure(listed)
    wrapper = breakable_cudagraph.BreakableCUDAGraphWrapper
    # Without vLLM's compiled extension, a reference to a tensor cannot be made weak.
    on_cpu = dict.fromkeys(("weak_ref_tensor", "weak_ref_tensors"), lambda tensor: tensor)
    with (
        mock.patch("torch.cuda.CUDAGraph"),
        mock.patch("torch.accelerator.empty_cache"),
        mock.patch("vllm.platforms.interface.Platform.get_global_graph_pool"),
        mock.patch.dict(vars(breakable_cudagraph), on_cpu, gc=mock.Mock()),
        torch.inference_mode(),
    ):
        graphed = wrapper(model, config)
        x, output = torch.zeros(1), torch.zeros(1)

        def step(num_tokens, value):
            x.fill_(value)
            batch = {
                "cudagraph_runtime_mode": CUDAGraphMode[graphs],
                "batch_descriptor": BatchDescriptor(num_tokens),
            }
            with set_forward_context(None, config, **batch):
                graphed(x, output)

        step(1, 0)
        step(2, 0)
        ran.clear()
        step(1, 3)
        step(2, 4)
    assert not scan_op.has_kernel_for_dispatch_key("BackendSelect")
    return ran, output.item()


@pytest.mark.parametrize(
    ("listed", "extra"),
    [(None, "vendor::scan"), (["vendor.scan"], ""), (["vendor::scan.default"], "vendor::scan")],
)
def test_a_listed_op_is_kept_out_of_the_graph_and_runs_on_each_replay(listed, extra):
    assert stock(capture_and_replay, listed, **BREAKABLE, **{EXTRA: extra}).value == ([], 0)
    outcome = patched(capture_and_replay, listed, **BREAKABLE, **{EXTRA: extra})
    assert outcome.value == ([("scan", 3), ("scan", 4)], 8)
    assert "breakable graphs break at vendor::scan" in outcome.status["splitting_ops"].reason
    assert outcome.warnings == []


def test_a_full_graph_stays_whole():
    assert patched(capture_and_replay, None, "FULL", **BREAKABLE, **{EXTRA: "vendor::scan"}).value == ([], 0)


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("vendor::double", "cannot break at vendor::double, because it returns its result"),
        ("vendor::scna", "no op vendor::scna is registered"),
    ],
)
def test_the_status_and_one_warning_name_an_op_that_cannot_be_a_break(name, why):
    outcome = patched(capture_and_replay, **BREAKABLE, **{EXTRA: f"{name},vendor::scan"})
    assert outcome.value == ([("scan", 3), ("scan", 4)], 8)
    assert why in outcome.status["splitting_ops"].reason
    assert [why in line for line in outcome.warnings] == [True]
