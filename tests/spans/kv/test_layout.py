"""Slots, layouts and rotates, on small tensors."""

import cmath

import pytest

from vllm_patches.spans.messages import Copy, Step

pytestmark = pytest.mark.usefixtures("real_vllm")


def test_a_far_rotate_is_exact():
    import torch

    from tests.spans.kv.layers import rope

    keys = torch.tensor([[[1.0, 0.5, 0.0, 2.0, 7.0]]])
    rotating = rope(2, 1e4)
    rotating.rotate(keys, *rotating.angles(torch.tensor([1_000_003])))
    first, second = cmath.exp(1_000_003j), (0.5 + 2j) * cmath.exp(10_000.03j)
    assert keys.flatten().tolist() == pytest.approx(
        [first.real, second.real, first.imag, second.imag, 7], abs=1e-6
    )


def test_long_copies_come_in_bounded_batches():
    import torch

    from vllm_patches.spans.kv.moves import moves

    blocks = list(range(10_000))
    batches = list(moves([Step((blocks[5000:],), [], [Copy(7, 70_007, 2, (blocks[:5000],))], False)], 16))
    assert [len(batch) for batch in batches] == [32768, 32768, 4464]
    assert torch.cat([batch.targets(0) for batch in batches]).tolist() == list(range(80_007, 150_007))


def test_a_block_may_be_several_pages_but_not_a_part_of_one():
    import torch

    from vllm_patches.spans.kv.layout import Declared, Layer, recognise
    from vllm_patches.spans.kv.moves import moves

    # Three blocks of 32 slots, in pages of 16. Each slot holds its own number.
    cache, declared = torch.arange(96.0).view(6, 1, 16, 1).repeat(1, 2, 1, 8), Declared(2, 4, 4)
    (batch,) = moves([Step(([1, 0],), [], [Copy(30, 34, 14, ([2],))], False)], 32)
    layer = Layer(*recognise(cache, declared, 32))
    assert layer.read(batch.sources(0))[:, 0, 0].tolist() == [78, 79, 80, 81]
    assert layer.read(batch.targets(0))[:, 0, 0].tolist() == [62, 63, 0, 1]
    assert recognise(cache, declared, 8) is None


def test_calibration_self_check_and_both_splices_follow_a_new_layout(monkeypatch):
    """It has one head, no values, and its rotary part last."""
    import torch

    from tests.spans.kv.layers import DEVICE, rope
    from vllm_patches.spans.kv import layout
    from vllm_patches.spans.kv.rope import candidates
    from vllm_patches.spans.planning.block_sizes import BlockSizes
    from vllm_patches.spans.worker import self_check
    from vllm_patches.spans.worker.calibration import calibrate
    from vllm_patches.spans.worker.repeated_prompt import first_half_onto_second

    def rotary_last(cache, declared):
        return cache.unsqueeze(1), layout.Layout((range(20), range(20, 28)), rotary=range(20, 28))

    monkeypatch.setattr(layout, "LAYOUTS", (*layout.LAYOUTS, rotary_last))
    monkeypatch.setattr(self_check, "KERNEL_DEVICES", (DEVICE.type,))
    used = rope(4, 100, interleaved=True)
    rotated = (1 + 2j) * torch.exp(1j * torch.arange(64.0)[:, None] * torch.tensor(used.frequencies))
    # So large that it would hide any error in the rotary part, if the two were judged together.
    unrotated = torch.arange(1, 21).expand(64, 20) * 1e4
    computed = torch.cat([unrotated, torch.view_as_real(rotated).flatten(1)], 1).view(4, 16, 28).to(DEVICE)
    layer = layout.Layer(*layout.recognise(computed.clone(), layout.Declared(1, 28, 0), 16))
    trial = first_half_onto_second(([0, 1, 2, 3],), 64, BlockSizes((16,)))

    calibrated = calibrate(layer, candidates([rope(4, 1e4).frequencies, used.frequencies]), trial)
    assert calibrated.rope == used
    _, report = self_check.verify([calibrated], trial)
    assert (report.method, report.kernel_failure) == ("Triton", "")
    torch.testing.assert_close(layer.cache[:, 0], computed, rtol=0, atol=1e-4)
    with pytest.raises(self_check.Failed, match="differs from computed"):
        self_check.verify([layer], trial)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_the_torch_splice_never_reads_from_the_device(dtype):
    """A meta tensor has no data, so any step that would make the host wait for a GPU's data raises."""
    import dataclasses

    import torch

    from tests.spans.kv.layers import make_layers, rope
    from vllm_patches.spans.kv.moves import moves
    from vllm_patches.spans.kv.torch_splice import TorchSplicer

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **kwargs or {})

    names = []
    (layer,) = make_layers(dtype, [rope(12, 1e4)])
    evenly_spaced = layer.cache.to("meta")
    layers = [dataclasses.replace(layer, cache=one) for one in (evenly_spaced, evenly_spaced.contiguous())]
    with Calls():
        TorchSplicer(layers)(*moves([Step(([5, 3],), [], [Copy(3, 30, 5, ([2, 1],))], False)], 16))
    assert {"index_copy_", "__setitem__"} <= set(names), "both ways to write were taken"
