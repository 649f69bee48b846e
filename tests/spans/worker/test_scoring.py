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
