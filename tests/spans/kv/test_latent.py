"""The splice on the cache of multi-head latent attention, in torch and with the kernel."""

import pytest

from vllm_patches.spans.messages import Copy, Step

pytestmark = pytest.mark.usefixtures("real_vllm")


@pytest.mark.parametrize("method", ["torch", "Triton"])
@pytest.mark.parametrize(
    ("dtype", "rotary_size"), [("float32", 64), ("bfloat16", 64), ("float8_e4m3fn", 64), ("bfloat16", 0)]
)
def test_the_latent_is_copied_exactly_and_only_the_rotary_key_is_rotated(method, dtype, rotary_size):
    import torch

    from tests.spans.kv.layers import DEVICE, rope
    from vllm_patches.spans.kv.layout import Declared, Layer, recognise
    from vllm_patches.spans.kv.moves import moves
    from vllm_patches.spans.kv.torch_splice import TorchSplicer
    from vllm_patches.spans.kv.triton_splice import TritonSplicer

    dtype, width, rotating = getattr(torch, dtype), 512 + rotary_size, rope(rotary_size // 2, 1e4, True)
    # Four blocks of 32 slots, in pages of 16.
    before = (10 * torch.randn(128, width, generator=torch.Generator().manual_seed(0))).to(dtype)
    cache = before.clone().view(8, 16, width).to(DEVICE)
    layer = Layer(*recognise(cache, Declared(1, width, 0, latent_size=512), 32), rope=rotating)
    (batch,) = moves([Step(([3, 1],), [], [Copy(20, 45, 5, ([2],))], False)], 32)
    batch.shifts[:] = 100_003
    (TorchSplicer if method == "torch" else TritonSplicer)([layer])(batch)

    found, expected = cache.view(128, width).cpu().double(), before.double()
    targets = [*range(116, 128), *range(32, 45)]
    expected[targets] = expected[69:94].clone()
    if rotary_size:
        pairs = torch.view_as_complex(expected[targets, 512:].view(25, -1, 2))
        rotated = pairs * torch.exp(100_003j * torch.tensor(rotating.frequencies, dtype=torch.float64))
        step = max(torch.finfo(dtype).eps, 1e-6)
        torch.testing.assert_close(
            found[targets, 512:], torch.view_as_real(rotated).flatten(1), rtol=step, atol=1e-4 + step
        )
        expected[targets, 512:] = found[targets, 512:]
    assert torch.equal(found, expected)


def test_a_cache_with_scales_among_its_numbers_is_not_taken_for_a_plain_one():
    """`fp8_ds_mla` has 656 bytes for each token."""
    import torch

    from vllm_patches.spans.kv.layout import Declared, recognise

    declared = Declared(1, 576, 0, latent_size=512)
    assert recognise(torch.zeros(2, 64, 576, dtype=torch.uint8), declared, 64)
    assert recognise(torch.zeros(2, 64, 656, dtype=torch.uint8), declared, 64) is None
