"""Attention over shared blocks: the Triton kernel against torch, interpreted where there is no GPU."""

import pytest

from vllm_patches.spans.messages import SharedBlocks

pytestmark = pytest.mark.usefixtures("real_vllm")

BLOCK, KEY_SCALE, VALUE_SCALE = 16, 0.5, 2.0
# Two stretches with nothing between them, a shift backwards, and one so far that float32 angles would fail.
SHARED = (SharedBlocks(1, 2, 37), SharedBlocks(3, 1, -11), SharedBlocks(5, 1, 1_000_003))
# For each row: queries, all tokens, shared blocks. A row without queries pads a CUDA graph's batch.
BATCHES = {
    "prefill": [(21, 119, SHARED), (1, 40, ()), (5, 75, SHARED), (18, 18, ()), (0, 0, ())],
    "decode": [(1, 101, SHARED), (2, 7, ()), (0, 0, ())],
}


@pytest.fixture(autouse=True)
def bfloat16_products(monkeypatch):
    """The interpreter multiplies bfloat16 matrices as the integers that it stores them in."""
    import triton.language as tl
    from triton.runtime import interpreter

    dot = interpreter.InterpreterBuilder.create_dot

    def widened(matrix):
        if matrix.dtype != tl.bfloat16:
            return matrix
        return interpreter.TensorHandle((matrix.data.astype("uint32") << 16).view("float32"), tl.float32)

    def create_dot(self, a, b, *args):
        return dot(self, widened(a), widened(b), *args)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)


def error(rows, dtype="float32", stored_as=None, pairs=16, interleaved=False, size=32, group=2, told=None):
    """The largest relative error of any token. The kernel is `told` other shared blocks than torch."""
    import torch

    from tests.spans.kv.layers import DEVICE, rope
    from vllm_patches.spans.features.sharing.shifts import Batch, Rotation, ShiftTable, rotate_shared_keys
    from vllm_patches.spans.features.sharing.triton_attention import attend

    torch.manual_seed(0)
    dtype, stored_as = getattr(torch, dtype), getattr(torch, stored_as or dtype)
    cache = torch.randn(40, BLOCK, 2, 2 * size).to(stored_as)
    tables = torch.randperm(40, dtype=torch.int32).view(5, 8)[: len(rows)]
    starts = torch.tensor([0, *(row[0] for row in rows)]).cumsum(0).int()
    # As in a model, queries are a part of a wider projection.
    queries = torch.randn(int(starts[-1]), 2 * group + 4, size).to(dtype)
    rotate, shifts, rotation = rope(pairs, 1e4, interleaved), ShiftTable(5, 8, DEVICE), Rotation(size, DEVICE)
    rotation.set(rotate)
    # What an earlier request left in the line must not show.
    shifts.write(3, (SharedBlocks(2, 6, 5),))
    shifts.write(3, told or SHARED)
    shifts.set_batch([3 if shared else 0 for _, _, shared in rows])
    lengths = torch.tensor([row[1] for row in rows], dtype=torch.int32)
    batch = Batch(*(one.to(DEVICE) for one in (starts, lengths, tables)), max(row[0] for row in rows))
    scales = [torch.tensor(scale, device=DEVICE) for scale in (KEY_SCALE, VALUE_SCALE)]
    found = torch.full((len(queries), 2 * group, size), torch.nan, dtype=dtype, device=DEVICE)
    on_device = queries.to(DEVICE)[:, : 2 * group], cache.to(DEVICE).transpose(1, 2)
    attend(found, *on_device, batch, shifts, rotation, 0.3, scales)

    expected = []
    for (count, length, shared), start, table in zip(rows, starts, tables, strict=False):
        keys, values = cache.float()[table].split(size, -1)
        rotate_shared_keys(keys, rotate, shared)
        if cache.element_size() == 1:
            keys, values = keys * KEY_SCALE, values * VALUE_SCALE
        keys, values = (one.flatten(0, 1)[:length].repeat_interleave(group, 1) for one in (keys, values))
        logits = torch.einsum("qhd,khd->hqk", queries[start : start + count, : 2 * group].float(), keys) * 0.3
        logits += torch.full((count, length), -torch.inf).triu(length - count + 1)
        expected.append(torch.einsum("hqk,khd->qhd", logits.softmax(-1), values))
    expected = torch.cat(expected)
    return ((found.cpu().float() - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max().item()


@pytest.mark.parametrize(
    ("batch", "options", "tolerance"),
    [
        ("prefill", {}, 1e-5),
        ("decode", {}, 1e-5),
        ("prefill", {"interleaved": True, "group": 3}, 1e-5),
        ("prefill", {"pairs": 5, "size": 40, "group": 1}, 1e-5),
        ("decode", {"pairs": 6, "interleaved": True, "size": 80, "group": 17}, 1e-5),
        ("prefill", {"pairs": 0}, 1e-5),
        ("prefill", {"dtype": "float16"}, 2e-3),
        ("prefill", {"dtype": "bfloat16"}, 2e-2),
        ("prefill", {"dtype": "bfloat16", "stored_as": "float8_e4m3fn"}, 2e-2),
        ("decode", {"dtype": "float16", "stored_as": "float8_e4m3fn"}, 2e-3),
    ],
    ids=str,
)
def test_the_kernel_agrees_with_torch(batch, options, tolerance):
    assert error(BATCHES[batch], **options) < tolerance


def test_a_large_batch_of_decodes_agrees_without_splitting_its_keys(monkeypatch):
    monkeypatch.setattr("vllm_patches.spans.features.sharing.triton_attention._ENOUGH_PROGRAMS", 4)
    assert error(BATCHES["decode"]) < 1e-5


def test_a_shift_that_is_off_by_one_position_shows():
    assert error(BATCHES["prefill"][:1], told=(SHARED[0]._replace(shift=38), *SHARED[1:])) > 0.01


def test_the_tables_keep_their_addresses():
    from tests.spans.kv.layers import DEVICE, rope
    from vllm_patches.spans.features.sharing.shifts import Rotation, ShiftTable

    shifts, rotation = ShiftTable(2, 8, DEVICE), Rotation(8, DEVICE)
    tensors = shifts.lines, shifts.line_of_row, rotation.partners, rotation.frequencies
    before = [one.clone() for one in tensors]
    shifts.write(1, SHARED)
    shifts.set_batch([0, 1])
    rotation.set(rope(4, 1e4))
    assert not any(old.equal(new) for old, new in zip(before, tensors, strict=True))


def test_it_agrees_with_vllms_own_kernel_in_the_gpu_benchmark():
    import torch

    from benchmarks.kernel_attention import measure
    from tests.spans.kv.layers import DEVICE

    assert measure((2, 8, 2), (128, 1, 32), torch.float32, DEVICE, repeats=1)[2] < 1e-5
