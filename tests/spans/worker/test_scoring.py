"""Scores for a probe, against plain attention."""

import pytest


@pytest.mark.parametrize("window", [0, 37])
@pytest.mark.parametrize("chunk_numbers", [1 << 20, 500])
def test_scores_are_the_largest_attention_weights_however_the_keys_are_chunked(
    monkeypatch, window, chunk_numbers
):
    import torch

    from vllm_patches.spans.kv.layout import Declared, Layer, recognise
    from vllm_patches.spans.worker import scoring

    monkeypatch.setattr(scoring, "_CHUNK_NUMBERS", chunk_numbers)
    torch.manual_seed(0)
    layer = Layer(*recognise(torch.randn(8, 2, 16, 16), Declared(2, 8, 8), 16))
    slots, queries = torch.randperm(128)[:100], torch.randn(11, 6, 8)
    keys = layer.read(slots)[..., :8].repeat_interleave(3, 1)
    expected = torch.zeros(100)
    for position, query in enumerate(queries, 89):
        seen = slice(position + 1 - (window or position + 1), position + 1)
        expected[seen] = expected[seen].maximum((keys[seen] * query).sum(-1).softmax(0).amax(1))
    torch.testing.assert_close(scoring.attention_received(layer, queries, slots, window), expected)


@pytest.mark.parametrize(
    ("dtype", "window", "style"),
    [
        ("float32", 0, "plain"),
        ("float32", 37, "weighted"),
        ("float16", 0, "halves"),
        ("bfloat16", 90, "interleaved"),
        ("float8_e4m3fn", 0, "halves"),
    ],
)
def test_the_kernel_agrees_with_torch(real_vllm, dtype, window, style):
    import torch

    from tests.spans.kv.layers import DEVICE, make_layers, rope
    from vllm_patches.spans.worker import scoring
    from vllm_patches.spans.worker.triton_scoring import TritonScoring

    own_rope = rope(10, 1e4, style == "interleaved")
    layers = make_layers(dtype, [own_rope] * 3)
    slots = torch.stack([torch.randperm(144)[:139] for _ in range(2)]).to(DEVICE)
    queries = {layer: (torch.randn(37, 6, 24) / 200).to(DEVICE) for layer in layers}
    angles = [table.to(DEVICE) for table in own_rope.angles(torch.randint(5000, (139,)))]
    weights = torch.rand(37).to(DEVICE) if style == "weighted" else None
    asking = scoring.Asking(
        queries, slots, {own_rope: angles} if style in ("halves", "interleaved") else {}, weights
    )
    shapes = dict.fromkeys(layers, scoring.Shape(window, 6))
    expected = scoring.in_torch(shapes, asking)
    assert expected.max() > 0.5
    tolerance = 1e-4 if dtype == "float32" else 0.06
    torch.testing.assert_close(TritonScoring(shapes)(asking), expected, rtol=tolerance, atol=1e-6)
