"""The default policy, on real engines: a probe, and then repair of what the question attends to."""

import re

import pytest

from tests.spans.helpers import (
    Case,
    Doc,
    counter,
    difference,
    doc,
    engine,
    passes,
    scheduler_of,
    text,
)

A, B, C = doc("a", 100), doc("b", 77), doc("c", 90)
CASE = Case.of(text(0, 23), A, text(1, 2), B, C, text(2, 21))
DEBUG = {"VLLM_V1_SPANS_DEBUG": "1"}


def repaired(log, case):
    """The tokens of the spans that the last request recomputed, from its line in the log."""
    line = next(line for line in reversed(log) if "recomputed" in line and "spliced" in line)
    runs = [map(int, run) for run in re.findall(r"(\d+)-(\d+)", line.partition("recomputed")[2])]
    in_spans = {position for span in case.spans for position in range(*span)}
    return {position for run in runs for position in range(*run)} & in_spans


def chosen_by(reference, case):
    return reference.repaired_by_default(case.tokens, case.spans)


def check(llm, reference, log, case=CASE, **options):
    output = case.run(llm, **options)
    assert repaired(log, case) == chosen_by(reference, case) != set()
    assert reference.error(output, case.spans, repaired(log, case)) < 1e-3
    return output


class TestOneEngine:
    pytestmark = pytest.mark.matrix

    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, tiny):
        with engine(tiny("llama"), DEBUG) as llm:
            yield llm

    @pytest.fixture
    def llm(self, shared):
        assert shared.reset_prefix_cache(), "a block is still held"
        return shared

    def test_it_repairs_what_the_reference_attends_to_and_then_equals_it(self, llm, reference, log):
        output = check(llm, reference, log, max_tokens=20)
        assert reference.error(output, CASE.spans, 0) > 1e-2, "the probe's own result would pass too"

    def test_cold_and_warm_agree_and_a_warm_request_takes_two_passes(self, llm, reference, log):
        cold = check(llm, reference, log, salt="cold")
        Case.of(text(3, 9), C, B, A, text(4, 5)).run(llm)
        before = [counter(llm, name) for name in ("recomputed_tokens", "probed_tokens")]
        with passes(llm) as seen:
            warm = CASE.run(llm)
        assert difference(cold, warm) < 1e-4
        count = len(repaired(log, CASE))
        assert [len(tokens) for tokens in seen] == [23 + 2 + 23 + 21, count + 2 + 21, 1, 1]
        assert [token for _, token in seen[0][-44:]] == [*CASE.tokens[:23], *CASE.tokens[-21:]], "the echo"
        assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 267 - count)
        after = [counter(llm, name) for name in ("recomputed_tokens", "probed_tokens")]
        assert after == [before[0] + count, before[1] + 2 + 23 + 21]

    def test_another_question_gets_its_own_repair_and_nobody_gets_the_probes_kv(self, llm, reference, log):
        CASE.run(llm, 0)
        check(llm, reference, log)
        first, other = repaired(log, CASE), Case([*CASE.tokens[:-21], *text(9, 21)], CASE.spans)
        check(llm, reference, log, other)
        assert repaired(log, other) != first
        assert reference.error(CASE.run(llm, 0), CASE.spans, 0) < 1e-3
        assert reference.error(CASE.run(llm, marked=False), [], 0) < 1e-3

    def test_the_same_prompt_again_is_a_prefix_hit_without_a_probe(self, llm):
        first = CASE.run(llm)
        with passes(llm) as seen:
            second = CASE.run(llm, max_tokens=3)
        assert [len(tokens) for tokens in seen] == [len(CASE.tokens) % 16, 1, 1]
        assert difference(first, second) < 1e-4

    def test_several_choices_share_one_probe(self, llm, reference):
        before = counter(llm, "probed_tokens")
        output = CASE.run(llm, n=3, temperature=1.0, seed=1)
        assert counter(llm, "probed_tokens") - before == 2 + 23 + 21
        while output.outputs:
            assert reference.error(output, CASE.spans, chosen_by(reference, CASE)) < 1e-3
            output.outputs.pop(0)

    def test_without_a_template_a_later_turn_is_repaired_for_its_own_question(self, llm, reference, log):
        answer = CASE.run(llm, max_tokens=30).outputs[0].token_ids
        check(llm, reference, log, Case([*CASE.tokens, *answer, *text(7, 25)], CASE.spans))

    @pytest.mark.parametrize(
        "case",
        [Case.of(text(0, 9), A, B), Case.of(text(0, 9), A, text(1, 2)), Case.of(text(0, 1), A, C, B)],
        ids=["question first", "one span", "nothing but spans"],
    )
    def test_every_shape_is_probed(self, llm, reference, log, case):
        check(llm, reference, log, case)

    def test_questions_about_a_lone_document_are_prefix_hits(self, llm, reference):
        first, second = (Case.of(text(0, 12), A, text(seed, 20)) for seed in (1, 2))
        assert reference.error(first.run(llm), first.spans, 8) < 1e-3
        with passes(llm) as seen:
            second.run(llm, max_tokens=1)
        assert [len(tokens) for tokens in seen] == [20]

    def test_spans_that_are_alike_are_computed_in_place(self, llm, reference, log):
        twin = Doc([*A[:50], *text(5, 10), *A[55:]])
        assert reference.error(Case.of(text(0, 9), A, twin, text(1, 9)).run(llm), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="spans_too_alike") == 1
        mixed = Case.of(text(0, 1), A, twin, B, C, text(1, 9))
        output, distinct = mixed.run(llm), Case(mixed.tokens, mixed.spans[2:])
        assert 16 <= len(repaired(log, distinct)) < 80
        assert reference.error(output, distinct.spans, repaired(log, distinct)) < 1e-3

    def test_where_a_probe_would_cost_more_than_it_saves_the_request_is_exact(self, llm, reference):
        assert reference.error(Case.of(A, B, text(1, 160)).run(llm), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="spans_too_short") == 1

    def test_spans_too_short_to_splice_are_counted(self, llm, reference):
        before = counter(llm, "fallbacks", reason="spans_too_short")
        assert reference.error(Case.of(text(0, 9), doc(1, 14), doc(2, 15), text(1, 9)).run(llm), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="spans_too_short") == before + 1

    def test_a_probe_without_scores_leaves_the_request_exact_and_says_so(
        self, llm, reference, log, monkeypatch
    ):
        monkeypatch.setattr("vllm_patches.spans.hooks.worker.probe.Scorer.find_questions", lambda *_: None)
        assert reference.error(CASE.run(llm), [], 0) < 1e-3
        assert counter(llm, "failed_probes") == 1
        assert any(line.startswith("WARNING") and "probe" in line for line in log)


def test_a_model_that_attends_to_everything_is_computed_exactly_at_the_defaults(tiny, reference):
    with engine(tiny("llama"), gap_policy_name="query_aware") as llm:
        for count in (1, 2):
            assert reference.error(CASE.run(llm), [], 0) < 1e-3
            assert counter(llm, "fallbacks", reason="attention_too_spread") == count


def test_a_question_that_is_split_across_steps_under_preemption(tiny, reference):
    cases = [Case.of(text(n, 5), doc(n % 2, 60), doc(2, 70), text(n + 20, 30)) for n in range(10, 14)]
    options = {"async_scheduling": True, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 30}
    with engine(tiny("llama"), max_model_len=256, **options) as llm:
        prompts = [{"prompt_token_ids": case.tokens} for case in cases]
        outputs = llm.generate(prompts, [case.params(max_tokens=80) for case in cases], use_tqdm=False)
        assert sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions") > 0
        assert llm.reset_prefix_cache()
    for case, output in zip(cases, outputs, strict=True):
        assert reference.error(output, case.spans, chosen_by(reference, case)) < 1e-3


@pytest.mark.parametrize(
    ("name", "options"), [("gemma3", {}), ("mistral", {}), ("qwen3", {"enforce_eager": False})], ids=str
)
def test_sliding_windows_and_a_compiled_model(tiny, log, name, options):
    from tests.spans.reference import Reference

    with engine(tiny(name), DEBUG, **options) as llm:
        output = CASE.run(llm)
    reference = Reference(tiny(name), [1])
    assert repaired(log, CASE) == chosen_by(reference, CASE)
    assert reference.error(output, CASE.spans, repaired(log, CASE)) < 1e-3


def test_with_an_fp8_cache_it_chooses_much_the_same(tiny, reference, log):
    with engine(tiny("llama"), DEBUG, kv_cache_dtype="fp8") as llm:
        CASE.run(llm)
    expected = chosen_by(reference, CASE)
    assert len(repaired(log, CASE) & expected) > 0.7 * len(expected)


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_workers_choose_what_one_does(tiny, reference, log, kind):
    with engine(tiny("llama"), DEBUG, async_scheduling=True, **{kind: 2}) as llm:
        check(llm, reference, log)


@pytest.mark.parametrize(
    ("spans", "length", "gap"), [(20, 60, None), (59, 20, 4)], ids=["20 spans", "60 runs"]
)
def test_on_a_full_engine_a_warm_request_has_its_first_token_within_three_steps(tiny, spans, length, gap):
    parts = [part for n in range(spans) for part in (doc(n, length), text(n, 1))]
    case = Case.of(text(0, 9), *parts, text(1, 9))
    with engine(tiny("llama"), max_num_seqs=4, async_scheduling=True) as llm:
        Case.of(*reversed(parts), text(2, 9)).run(llm, 0)
        core, scheduler = llm.llm_engine, scheduler_of(llm)
        for n in range(3):
            core.add_request(
                f"busy-{n}", {"prompt_token_ids": text(n, 9)}, case.params(0, False, max_tokens=50)
            )
        core.step()
        for name in ("warm", "one too many"):
            core.add_request(name, {"prompt_token_ids": case.tokens}, case.params(gap, max_tokens=9))
        for _ in range(3):
            core.step()
        (warm,) = (request for request in scheduler.running if request.request_id.startswith("warm"))
        assert warm.num_computed_tokens >= len(case.tokens)
        assert len(scheduler.running) == 4, "the spare rows became seats"
