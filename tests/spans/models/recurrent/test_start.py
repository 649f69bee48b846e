"""What a hybrid model has to prove at the start, and what it cannot be combined with."""

import pytest

from tests.spans.helpers import Case, counter, difference, doc, engine, scheduler_of, text

CASE = Case.of(text(0, 23), doc(1, 100), doc(2, 77), text(5, 9))


def warning_of_an_exact_engine(folder, log, env, **options):
    with engine(folder, {"VLLM_V1_SPANS_RECURRENT": "force"} | env, **options) as llm:
        marked, plain = (
            CASE.run(llm, 0, salt="marked", max_tokens=1),
            CASE.run(llm, marked=False, max_tokens=1),
        )
        assert difference(marked, plain) < 1e-4
        assert counter(llm, "fallbacks", reason="mamba") == 1
    (warning,) = (line for line in log if line.startswith("WARNING"))
    return warning


def test_random_weights_fail_the_recall_check_and_the_log_has_the_figures(tiny, log):
    env = {"VLLM_V1_SPANS_RECURRENT": "1"}
    warning = warning_of_an_exact_engine(tiny("lfm2", chat=True), log, env, max_model_len=4096)
    assert "the recall check failed: 0 of 12 answers were right when computed exactly" in warning


@pytest.mark.parametrize(
    ("name", "env", "options", "words"),
    [
        ("lfm2", {"VLLM_V1_SPANS_RECURRENT": "1"}, {}, "has no tokenizer; VLLM_V1_SPANS_RECURRENT=force"),
        ("lfm2", {}, {"prefix_match_unit": 8}, "leave out --mamba-block-size and --prefix-match-unit"),
        ("mamba2", {}, {}, "it has no attention layers"),
    ],
)
def test_what_rules_the_chain_out_is_named(tiny, log, name, env, options, words):
    assert words in warning_of_an_exact_engine(tiny(name), log, env, **options)


def test_the_self_check_finds_rows_that_are_not_chained(tiny, log, monkeypatch):
    """On a GPU they would all read the same state. Here, one after the other, they would not."""
    from vllm_patches.spans.models.recurrent.chains import Chains

    laid_out = Chains.rows_laid_out

    def in_reverse(self, *args):
        laid_out(self, *args)
        self._laid_out = [chain[::-1] for chain in self._laid_out]

    monkeypatch.setattr(Chains, "rows_laid_out", in_reverse)
    assert "chained rows give another state than one row" in warning_of_an_exact_engine(tiny("lfm2"), log, {})


def test_the_audit_and_sharing_step_aside_alone(tiny, log):
    env = {"VLLM_V1_SPANS_RECURRENT": "force", "VLLM_V1_SPANS_AUDIT": "1", "VLLM_V1_SPANS_SHARE": "1"}
    with engine(tiny("lfm2"), env) as llm:
        assert not scheduler_of(llm).span_cache.obstacle
        CASE.run(llm, 0)
        assert counter(llm, "stored_tokens") > 0
    warnings = " ".join(line for line in log if line.startswith("WARNING"))
    assert "VLLM_V1_SPANS_AUDIT has no effect, since the model has recurrent layers" in warnings
    assert "spans are copied although VLLM_V1_SPANS_SHARE is set" in warnings


@pytest.mark.parametrize(
    ("counts", "has_passed"),
    [((12, 12, 0), True), ((9, 6, 0), True), ((8, 8, 0), False), ((12, 5, 0), False), ((12, 12, 1), False)],
)
def test_the_recall_check_needs_right_answers_that_are_spliced_and_kept(real_vllm, counts, has_passed):
    from vllm_patches.spans.models.recurrent.recall import Result

    assert Result(*counts).has_passed == has_passed
    assert str(Result(*counts)).startswith(f"the recall check {'passed' if has_passed else 'failed'}")
