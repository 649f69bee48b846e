"""Architectures, number formats and cache layouts, each on a real engine against the reference."""

import pytest

from tests.spans.helpers import Case, counter, difference, doc, engine, run_all, scheduler_of, text

NEAR = Case.of(text(0, 23), doc(1, 100), doc(2, 77), text(3, 5), doc(4, 90), text(5, 9))


def far(distance):
    """Mostly one document many times over, which is quick to splice and so to move a long way."""
    return Case.of(text(0, 23), *[doc(6, 250)] * (distance // 250), doc(4, 90), doc(1, 100), text(5, 9))


def reference_for(folder):
    from tests.spans.reference import Reference

    return Reference(folder, anchor=[1])


def backend_of(llm):
    return llm.apply_model(
        lambda model: "transformers" if "transformers" in type(model).__module__ else "vllm"
    )[0]


@pytest.mark.parametrize(
    ("name", "backend", "distance"),
    [
        ("llama3", "transformers", 9000),
        ("qwen2", "transformers", 2500),
        ("qwen3", "vllm", 2500),
        ("qwen3", "transformers", 2500),
        pytest.param("qwen3-yarn", "vllm", 9000, marks=pytest.mark.matrix),
        ("qwen3-yarn", "transformers", 2500),
        ("mistral", "vllm", 2500),
        ("mixtral", "vllm", 2500),
        ("phi", "transformers", 2500),
        ("gpt-neox", "transformers", 2500),
        ("gpt-j", "transformers", 2500),
        ("glm", "transformers", 2500),
        ("glm4", "vllm", 2500),
        pytest.param("gemma3", "vllm", 2500, marks=pytest.mark.matrix),
        ("gemma3", "transformers", 2500),
        ("smollm3", "transformers", 2500),
        ("llama4", "vllm", 2500),
        ("gpt-oss", "vllm", 2500),
        ("granite-4", "vllm", 2500),
    ],
)
def test_architecture_matches_the_reference_near_and_far(tiny, name, backend, distance):
    reference = reference_for(tiny(name))
    with engine(tiny(name), model_impl=backend, max_model_len=distance + 512) as llm:
        assert backend_of(llm) == backend
        near, distant = NEAR.run(llm, 0), far(distance).run(llm, 8)
    assert reference.error(near, NEAR.spans, 0) < 1e-3
    assert reference.error(near, [], 0) > 1e-2, "exact output would pass too"
    assert distant.num_cached_tokens >= 82 + 92
    assert reference.error(distant, far(distance).spans, 8) < 1e-3


def test_sliding_windows_also_work_without_the_hybrid_manager(tiny):
    with engine(tiny("gemma3"), disable_hybrid_kv_cache_manager=True) as llm:
        assert len(scheduler_of(llm).kv_cache_config.kv_cache_groups) == 1
        assert reference_for(tiny("gemma3")).error(NEAR.run(llm), NEAR.spans) < 1e-3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"dtype": "bfloat16"}),
        ("qwen3-yarn", {"dtype": "bfloat16"}),
        ("llama", {"dtype": "float16"}),
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("llama", {"kv_cache_dtype": "fp8_e5m2"}),
    ],
    ids=str,
)
def test_low_precision_is_as_close_to_the_reference_as_stock_is_to_its_own(tiny, name, options):
    reference = reference_for(tiny(name))
    cases = [Case.of(text(i, 23), doc((i, 1), 100), doc((i, 2), 77), text(i, 9)) for i in range(12)]
    with engine(tiny(name), **options) as llm:
        spliced, stock = run_all(llm, cases, 0, max_tokens=1), run_all(llm, cases, marked=False, max_tokens=1)
    rounding = sum(reference.error(output, [], 0) for output in stock)
    error = sum(reference.error(output, case.spans, 0) for output, case in zip(spliced, cases, strict=True))
    # Spliced keys are rounded twice.
    assert error < 2 * rounding
    assert error < sum(reference.error(output, [], 0) for output in spliced)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_each_cache_layout_with_torch_and_with_the_kernel(tiny, reference, log, monkeypatch, layout):
    monkeypatch.setattr("vllm_patches.spans.worker.self_check.KERNEL_DEVICES", ("cpu", "cuda"))
    with engine(tiny("llama"), env={"VLLM_KV_CACHE_LAYOUT": layout}) as llm:
        assert llm.llm_engine.vllm_config.cache_config.kv_cache_layout == layout
        assert reference.error(NEAR.run(llm), NEAR.spans) < 1e-3
    # The kernel is chosen only if the torch path has passed first.
    assert any("splicing with Triton" in line for line in log)


def test_under_torch_compile(tiny):
    from torch._dynamo.utils import counters

    graphs = counters["stats"]["unique_graphs"]
    with engine(tiny("qwen3"), enforce_eager=False) as llm:
        output = NEAR.run(llm)
    assert counters["stats"]["unique_graphs"] > graphs
    assert reference_for(tiny("qwen3")).error(output, NEAR.spans) < 1e-3


@pytest.mark.parametrize(
    ("name", "reason", "words", "env"),
    [
        ("dynamic-rope", "length_dependent_rope", "depends on the length", {}),
        ("long-rope", "length_dependent_rope", "depends on the length", {}),
        ("mla", "mla", "MLA", {"VLLM_MLA_DISABLE": "1"}),
        ("lfm2", "mamba", "Mamba", {}),
    ],
)
def test_model_that_cannot_be_spliced_gets_exact_output_and_a_reason(tiny, log, name, reason, words, env):
    with engine(tiny(name), env=env, language_model_only=True) as llm:
        assert (
            difference(
                NEAR.run(llm, 0, salt="marked", max_tokens=1), NEAR.run(llm, marked=False, max_tokens=1)
            )
            < 1e-4
        )
        assert counter(llm, "fallbacks", reason=reason) == 1
    (warning,) = (line for line in log if line.startswith("WARNING"))
    assert words in warning
