"""The self-check runs a request's paths before any request does, and copes with fp8 as GPUs have it."""

import pytest

from tests.spans.helpers import Case, counter, doc, engine, text
from tests.spans.test_query_aware import CASE, DEBUG, repaired

pytestmark = pytest.mark.usefixtures("real_vllm")
SCORING = "vllm_patches.spans.worker.scoring.attention_received"


def refuse(*args, **kwargs):
    raise RuntimeError("no kernel image is available")


def test_an_engine_that_cannot_probe_steps_aside_at_its_start(tiny, reference, log, monkeypatch):
    monkeypatch.setattr(SCORING, refuse)
    with engine(tiny("llama")) as llm:
        (warning,) = (line for line in log if line.startswith("WARNING"))
        assert "a probe could not read the model's attention (RuntimeError: no kernel image" in warning
        assert reference.error(CASE.run(llm), [], 0) < 1e-3
        assert (counter(llm, "fallbacks", reason="self_check"), counter(llm, "failed_probes")) == (1, 0)


def test_fixed_gaps_need_no_probe(tiny, reference, monkeypatch):
    monkeypatch.setattr(SCORING, refuse)
    with engine(tiny("llama"), {"VLLM_V1_SPANS_GAP_LENGTH": "32"}) as llm:
        assert reference.error(CASE.run(llm), CASE.spans, 32) < 1e-3


def test_an_engine_that_cannot_score_shared_blocks_copies_them(tiny, log, monkeypatch):
    monkeypatch.setattr("vllm_patches.spans.features.sharing.shifts.angles_by_slot", refuse)
    with engine(tiny("llama"), DEBUG | {"VLLM_V1_SPANS_SHARE": "1"}) as llm:
        assert any("spans are copied although" in line and "no kernel image" in line for line in log)
        CASE.run(llm)
        assert repaired(log, CASE)
        assert counter(llm, "failed_probes") == counter(llm, "fallbacks") == 0


def test_with_a_scale_for_each_kv_head_the_probe_chooses_as_with_one_scale(tiny, log):
    import torch

    def set_scales(worker, key_scales):
        for attention in worker.model_runner.compilation_config.static_forward_context.values():
            attention._k_scale = torch.tensor(key_scales)

    chosen = []
    with engine(tiny("llama"), DEBUG, kv_cache_dtype="fp8") as llm:
        # Powers of two, which leave fp8's rounding as it is.
        for scales in (0.125, [0.25, 0.03125]):
            assert llm.reset_prefix_cache()
            llm.collective_rpc(set_scales, args=(scales,))
            Case.of(text(0, 5), doc(1, 60), doc(2, 60), text(1, 5)).run(llm)
            CASE.run(llm)
            chosen.append(repaired(log, CASE))
        assert counter(llm, "failed_probes") == 0
    assert chosen[0] == chosen[1] != set()


def test_fp8_queries_take_their_own_heads_scales():
    from types import SimpleNamespace

    import torch

    from vllm_patches.spans.hooks.worker.layers import LayerReader

    layer = SimpleNamespace(num_heads=4, head_size=8, impl=SimpleNamespace(scale=0.5))
    layer._q_scale = torch.tensor([2.0, 6.0])
    queries = LayerReader().scaled_queries(layer, torch.ones(3, 32).to(torch.float8_e4m3fn))
    assert queries[2, :, 5].tolist() == [1, 1, 3, 3]


class TestNoiseFromRounding:
    """In deeper layers, the halves of the repeated prompt differ by what fp8 attention has rounded."""

    @staticmethod
    def verify(noise, name, dtype="float8_e4m3fn", rotates=True):
        import torch

        from vllm_patches.spans.kv import layout
        from vllm_patches.spans.kv.rope import Rope
        from vllm_patches.spans.planning.block_sizes import BlockSizes
        from vllm_patches.spans.worker import self_check
        from vllm_patches.spans.worker.repeated_prompt import first_half_onto_second

        generator, rope = torch.Generator().manual_seed(0), Rope(tuple(0.9**n for n in range(32)))
        vectors = torch.randn(1, 2, 128, generator=generator).repeat(64, 1, 1)
        vectors += (
            noise * torch.randn(vectors.shape, generator=generator) * (torch.arange(64) > 32).view(-1, 1, 1)
        )
        rope.rotate(vectors[..., :64], *rope.angles(torch.arange(64)))
        cache = vectors.view(4, 16, 2, 128).transpose(1, 2).to(getattr(torch, dtype))
        recognised = layout.recognise(cache, layout.Declared(2, 64, 64), 16)
        layer = layout.Layer(*recognised, rope=rope if rotates else Rope(), name=name)
        trial = first_half_onto_second(([0, 1, 2, 3],), 64, BlockSizes((16,)))
        try:
            return self_check.verify([layer], trial, {"second"})[1].failure
        except self_check.Failed as failure:
            return str(failure)

    def test_it_does_not_count_against_a_deeper_layer(self):
        assert self.verify(0.6, "second") == ""

    @pytest.mark.parametrize(
        "case", [("first",), ("second", "bfloat16"), ("second", "float8_e4m3fn", False)], ids=str
    )
    def test_it_excuses_neither_the_first_layer_nor_another_cache_nor_keys_that_are_not_rotated(self, case):
        assert "spliced KV differs from computed KV" in self.verify(0.6, *case)
