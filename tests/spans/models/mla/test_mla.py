"""Multi-head latent attention on real engines, with vLLM's latent cache."""

import json
import shutil

import pytest

from tests.spans.helpers import Case, counter, difference, doc, engine, passes, run_all, text
from tests.spans.test_models import NEAR, backend_of, far, reference_for
from tests.spans.test_query_aware import CASE, DEBUG, check, repaired


def runner_of(llm):
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    return runner


def attention_modules(llm):
    modules = runner_of(llm).compilation_config.static_forward_context.values()
    return [module for module in modules if hasattr(module, "kv_lora_rank")]


def copy_of(folder, tmp_path, **changes):
    file = shutil.copytree(folder, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return str(file.parent)


def count_runs(positions):
    return sum(position - 1 not in positions for position in positions)


class TestDeepSeekV3:
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, tiny):
        with engine(tiny("deepseek-v3"), DEBUG, max_model_len=5000) as llm:
            yield llm

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls, tiny):
        return reference_for(tiny("deepseek-v3"))

    @pytest.fixture
    def llm(self, shared):
        assert shared.reset_prefix_cache(), "a block is still held"
        return shared

    @pytest.mark.matrix
    def test_on_the_latent_cache_it_matches_the_reference_with_gaps_and_with_a_probe(
        self, llm, reference, log
    ):
        assert {module.kv_cache.shape[1:] for module in attention_modules(llm)} == {(16, 512 + 64)}
        output = NEAR.run(llm, 0)
        assert reference.error(output, NEAR.spans, 0) < 1e-3
        assert reference.error(output, [], 0) > 1e-2, "exact output would pass too"
        assert reference.error(check(llm, reference, log), CASE.spans, 0) > 1e-2, "so would the probe's own"
        assert counter(llm, "failed_probes") == 0

    def test_it_matches_the_reference_beyond_the_length_that_yarn_extends(self, llm, reference):
        NEAR.run(llm, 8)
        output = far(4250).run(llm, 8)
        assert output.num_cached_tokens >= 82 + 92
        assert reference.error(output, far(4250).spans, 8) < 1e-3

    @pytest.mark.parametrize("gap", [8, None], ids=["gaps", "probe"])
    def test_warm_equals_cold(self, llm, gap):
        cold = CASE.run(llm, gap, salt=f"cold {gap}")
        Case.of(text(3, 9), doc("c", 90), doc("b", 77), doc("a", 100), text(4, 5)).run(llm, gap)
        warm = CASE.run(llm, gap)
        assert (cold.num_cached_tokens, warm.num_cached_tokens > 200) == (0, True)
        assert difference(cold, warm) < 1e-4

    def test_a_full_gap_equals_stock(self, llm):
        assert difference(NEAR.run(llm, 100, salt="marked"), NEAR.run(llm, marked=False)) < 1e-4

    def test_runs_of_one_token_which_vllm_moves_forward_as_decodes_see_the_longer_runs(self, llm, reference):
        NEAR.run(llm, 0)
        case = Case.of(text(7, 30), doc(4, 90), doc(2, 77), doc(1, 100), text(8, 1))
        with passes(llm) as seen:
            output = case.run(llm, 1, max_tokens=1)
        assert [[position for position, _ in tokens] for tokens in seen] == [[*range(31), 120, 197, 297]]
        assert reference.error(output, case.spans, 1) < 1e-3

    def test_a_question_of_one_token_is_probed(self, llm, reference, log):
        check(llm, reference, log, Case([*CASE.tokens[:-21], 77], CASE.spans))

    def test_a_probe_joins_the_runs_that_are_over_the_limit(self, llm, reference, log, monkeypatch):
        monkeypatch.setattr("vllm_patches.spans.models.mla.expansion.MAX_PROBED_RUNS", 12)
        # This model's attention is so even that no token of a long prompt would be chosen.
        monkeypatch.setattr("vllm_patches.spans.planning.repair._THRESHOLD", 0)
        monkeypatch.setattr("vllm_patches.spans.planning.repair._SUM_OVER_THRESHOLD", 1e9)
        case = Case.of(text(0, 23), *(doc(seed, 250) for seed in range(4)), text(2, 21))
        output = case.run(llm)
        expected = reference.repaired_by_default(case.tokens, case.spans, max_runs=12)
        assert repaired(log, case) == expected > reference.repaired_by_default(case.tokens, case.spans)
        assert count_runs(expected) <= 12 + len(case.spans) + 1
        assert reference.error(output, case.spans, repaired(log, case)) < 1e-3

    def test_a_prompt_whose_runs_would_cost_more_than_it_does_is_exact_and_counted(self, llm, reference):
        case, before = Case.of(*[doc(1, 20)] * 70, text(2, 5)), counter(llm, "fallbacks")
        assert reference.error(case.run(llm, 0), case.spans, 0) < 1e-3
        assert counter(llm, "fallbacks") == before
        assert reference.error(case.run(llm, 2), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="spans_too_short") == before + 1

    def test_the_probes_queries_give_the_same_logits_from_the_projection_that_aiter_leaves(
        self, llm, monkeypatch
    ):
        import torch

        from vllm_patches.spans.models.mla.layers import latent_queries

        attention = attention_modules(llm)[1]
        queries = torch.randn(3, 4, 192, generator=torch.Generator().manual_seed(0))
        expected = latent_queries(attention, queries)
        monkeypatch.delattr(attention, "W_UK_T")
        torch.testing.assert_close(latent_queries(attention, queries), expected)


@pytest.mark.parametrize(
    ("name", "backend", "layout"),
    [
        ("deepseek-v3-without-q-lora", "vllm", "LBHNC"),
        ("deepseek-v3", "transformers", "LBHNC"),
        ("glm-4.7-flash", "vllm", "LBNHC"),
        ("kimi-k2", "vllm", "BLNHC"),
    ],
)
def test_family_matches_the_reference_far_and_with_a_probe(tiny, tmp_path, log, name, backend, layout):
    folder = tiny("deepseek-v3" if name == "kimi-k2" else name)
    reference = reference_for(folder)
    if name == "kimi-k2":
        # Its checkpoints name DeepSeek V3's class, under a model type that only vLLM knows.
        folder = copy_of(folder, tmp_path, model_type="kimi_k2")
    with engine(
        folder, DEBUG | {"VLLM_KV_CACHE_LAYOUT": layout}, model_impl=backend, max_model_len=3000
    ) as llm:
        assert (backend_of(llm), len(attention_modules(llm))) == (backend, 2)
        check(llm, reference, log)
        output = far(2500).run(llm, 8)
    assert reference.error(output, far(2500).spans, 8) < 1e-3
    assert reference.error(output, [], 0) > 1e-2, "exact output would pass too"


def test_with_blocks_of_several_pages_chunked_contexts_and_the_kernel(tiny, log, monkeypatch):
    """Scheduled asynchronously and in small steps."""
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    monkeypatch.setattr("vllm_patches.spans.worker.self_check.KERNEL_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(
        MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", staticmethod(lambda config: 128)
    )
    reference = reference_for(tiny("deepseek-v3"))
    options = {"block_size": 64, "max_num_batched_tokens": 96, "async_scheduling": True}
    cases = [NEAR, Case.of(text(9, 41), doc(4, 90), doc(1, 100), text(10, 3))]
    with engine(tiny("deepseek-v3"), DEBUG, **options) as llm:
        assert {module.kv_cache.shape[1] for module in attention_modules(llm)} == {16}
        for case, output in zip(cases, run_all(llm, cases, 8), strict=True):
            assert reference.error(output, case.spans, 8) < 1e-3
        check(llm, reference, log)
        many = Case.of(text(9, 5), *[doc(1, 100)] * 10, text(10, 3))
        with passes(llm) as seen:
            assert reference.error(many.run(llm, 2, max_tokens=1), many.spans, 2) < 1e-3
    # Its 11 runs are 28 tokens. But a step's extra rows may expand only 32 * 96 tokens.
    assert [count_runs({position for position, _ in tokens}) for tokens in seen] == [4, 4, 3]
    assert any("splicing with Triton" in line and "at most 16 runs" in line for line in log)


def test_deepseeks_mtp_module_has_a_latent_cache_too_and_changes_no_output(tiny, tmp_path, log):
    import torch
    from safetensors.torch import load_file, save_file

    reference = reference_for(tiny("deepseek-v3"))
    folder = copy_of(tiny("deepseek-v3"), tmp_path, num_nextn_predict_layers=1)
    weights, module = load_file(f"{folder}/model.safetensors"), "model.layers.2."
    weights |= {k.replace(".1.", ".2.", 1): v.clone() for k, v in weights.items() if "layers.1." in k}
    weights |= {f"{module}{name}.weight": torch.ones(128) for name in ("enorm", "hnorm", "shared_head.norm")}
    weights[f"{module}eh_proj.weight"] = torch.eye(128).repeat(1, 2)
    weights[f"{module}shared_head.head.weight"] = weights["lm_head.weight"].clone()
    save_file(weights, f"{folder}/model.safetensors")
    with engine(folder, DEBUG, speculative_config={"method": "mtp", "num_speculative_tokens": 2}) as llm:
        assert len(attention_modules(llm)) == 3
        assert reference.error(NEAR.run(llm, max_tokens=6), NEAR.spans) < 1e-3
        check(llm, reference, log, max_tokens=6)


def test_the_self_check_fails_when_the_latent_is_turned_in_place_of_the_rotary_key(tiny, log, monkeypatch):
    from vllm_patches.spans.kv import layout

    def rotary_first(cache, declared):
        view, right = layout.latent_then_rotary(cache, declared)
        return view, right._replace(rotary=range(len(right.rotary)))

    monkeypatch.setattr(layout, "LAYOUTS", (rotary_first,))
    with engine(tiny("deepseek-v3")) as llm:
        assert reference_for(tiny("deepseek-v3")).error(NEAR.run(llm, 0), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="self_check") == 1
    (warning,) = (line for line in log if line.startswith("WARNING"))
    assert "spliced KV differs from computed KV" in warning
