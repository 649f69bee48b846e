"""Gap policies, the variables, and what the engine does when it cannot splice."""

import pytest

import vllm_patches
from tests.spans.helpers import (
    Case,
    counter,
    difference,
    doc,
    engine,
    environment,
    scheduler_of,
    text,
)
from vllm_patches.spans import GapPolicy, register_gap_policy
from vllm_patches.spans.hooks.config.arguments import gap_policy

CASE = Case.of(text(0, 23), doc(1, 100), doc(2, 77), text(5, 9))
GPT2 = "openai-community/gpt2"


class Moody(GapPolicy):
    """Recomputes each span's middle, unless the request asks for trouble."""

    def __init__(self, width):
        self.width = width

    def get_gaps(self, request, num_computed_tokens, num_external_tokens):
        if request.max_tokens == 1:
            raise RuntimeError("not today")
        if request.max_tokens == 2:
            return [(50, 40)]
        return [((start + end) // 2, (start + end) // 2 + self.width) for start, end in request.spans]


def span_cache_status():
    return next(record for record in vllm_patches.status() if record.name == "span_cache")


@pytest.mark.parametrize(
    ("env", "options", "gap"),
    [
        ({"VLLM_V1_SPANS_GAP_LENGTH": "5", "VLLM_V1_SPANS_PAD_TOKEN": "7"}, {}, 5),
        ({"VLLM_V1_SPANS_GAP_POLICY_ENABLE": "off"}, {}, 0),
        ({"VLLM_V1_SPANS_GAP_LENGTH": "5"}, {"gap_policy_name": "none"}, 0),
        ({"VLLM_V1_SPANS_GAP_POLICY_ENABLE": "0"}, {"gap_policy_config": {"gap_length": 9}}, 9),
    ],
    ids=str,
)
def test_arguments_win_over_variables_and_a_request_over_both(tiny, reference, env, options, gap):
    with engine(tiny("llama"), env=env, **options) as llm:
        assert reference.error(CASE.run(llm), CASE.spans, gap) < 1e-3
        assert reference.error(CASE.run(llm, 20), CASE.spans, 20) < 1e-3


@pytest.mark.parametrize(("given", "expected"), [(None, 32), (48, 48)])
def test_block_size_variable_applies_where_none_is_given(tiny, reference, given, expected):
    with engine(tiny("llama"), env={"VLLM_V1_SPANS_BLOCK_SIZE": "32"}, block_size=given) as llm:
        assert scheduler_of(llm).block_size == expected
        assert reference.error(CASE.run(llm), CASE.spans) < 1e-3
        assert "self-check passed" in span_cache_status().reason


def test_a_policy_that_misbehaves_costs_only_that_request_its_speed(tiny, reference, log):
    register_gap_policy("moody", Moody)
    with engine(tiny("llama"), gap_policy_name="moody", gap_policy_config='{"width": 6}') as llm:
        assert all(reference.error(CASE.run(llm, max_tokens=n, salt=str(n)), [], 0) < 1e-3 for n in (1, 2))
        assert reference.error(CASE.run(llm), CASE.spans, {*range(73, 79), *range(161, 167)}) < 1e-3
        assert counter(llm, "fallbacks", reason="gap_policy") == 2
    (warning,) = (line for line in log if line.startswith("WARNING"))
    assert "not today" in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gap_policy_name": "span-aware"}, "valid names: .*none, query_aware, span_aware"),
        ({"gap_policy_config": {"gap_length": 4, "effort": 2}}, "valid keys: gap_length"),
        ({"gap_policy_config": {"gap_length": "4"}}, "gap_length must be"),
        ({"gap_policy_config": "{"}, "gap_policy_config must be a JSON object"),
    ],
    ids=str,
)
def test_a_mistaken_policy_stops_the_start(tiny, options, message):
    with pytest.raises(ValueError, match=message), engine(tiny("llama"), **options):
        pass


@pytest.mark.parametrize(
    ("env", "config", "expected"),
    [
        ({}, "{}", "QueryAware"),
        ({}, '{"gap_length": 4}', "SpanAware"),
        ({"VLLM_V1_SPANS_GAP_LENGTH": "5"}, "{}", "SpanAware"),
        ({"VLLM_V1_SPANS_GAP_LENGTH": "5"}, '{"effort": 2}', "QueryAware"),
        ({"VLLM_V1_SPANS_GAP_POLICY_ENABLE": "0"}, "{}", "NoGaps"),
    ],
    ids=str,
)
def test_a_config_without_a_name_is_the_default_policys_unless_its_key_is_anothers(
    tiny, env, config, expected
):
    from vllm import EngineArgs

    with environment(**env):
        assert type(gap_policy(EngineArgs(tiny("llama"), gap_policy_config=config))).__name__ == expected


def test_a_misspelt_key_without_a_name_is_told_the_default_policys_keys(tiny):
    from vllm import EngineArgs

    with pytest.raises(ValueError, match=r"query_aware.*valid keys: effort"):
        EngineArgs(tiny("llama"), gap_policy_config={"efort": 2})


def test_a_malformed_variable_is_an_error_that_names_it(real_vllm):
    with (
        pytest.raises(ValueError, match="VLLM_V1_SPANS_GAP_LENGTH"),
        environment(VLLM_V1_SPANS_GAP_LENGTH="-3"),
    ):
        pass


@pytest.mark.matrix
def test_with_the_patch_off_markers_do_nothing(tiny, reference):
    with engine(tiny("llama"), env={"VLLM_PATCHES_SPAN_CACHE": "0"}) as llm:
        CASE.run(llm)
        output = Case.of(text(9, 4), doc(2, 77), doc(1, 100), text(5, 9)).run(llm)
    assert output.num_cached_tokens == 0
    assert reference.error(output, [], 0) < 1e-3


def test_promise_8_learned_positions_get_exact_output_and_one_warning(real_vllm, log):
    with engine(GPT2, max_model_len=512) as llm:
        assert difference(CASE.run(llm, 0, salt="marked"), CASE.run(llm, marked=False)) < 1e-4
        assert counter(llm, "fallbacks", reason="self_check") == 1
        assert "failed the self-check" in span_cache_status().reason
    (warning,) = (line for line in log if line.startswith("WARNING"))
    assert "failed the self-check" in warning


@pytest.mark.parametrize("fault", ["base", "style"])
def test_promise_8_a_wrong_rotation_fails_the_self_check_and_strict_mode_stops(tiny, monkeypatch, fault):
    from vllm_patches.spans.kv import rope

    found = rope.candidates

    def wrong(model):
        if fault == "style":
            return [one for one in found(model) if one.interleaved]
        return [rope.Rope(tuple(f**1.05 for f in one.frequencies), one.interleaved) for one in found(model)]

    monkeypatch.setattr(rope, "candidates", wrong)
    with (
        pytest.raises(RuntimeError, match=r"STRICT.*self-check"),
        engine(tiny("llama"), {"VLLM_PATCHES_STRICT": "1"}),
    ):
        pass


def test_an_engine_behind_the_rust_front_end_says_what_will_not_work(tiny, log):
    with engine(tiny("llama"), {"VLLM_USE_RUST_FRONTEND": "1"}):
        (warning,) = (line for line in log if line.startswith("WARNING"))
    assert "cache_span, automatic marking and the preload have no effect" in warning
