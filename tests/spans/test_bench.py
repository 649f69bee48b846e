"""`vllm-patches bench` on a real engine. Its tests that need no engine are in tests/bench."""

import contextlib
import dataclasses
import json
import re

import numpy as np
import pytest

from examples import demo
from tests.spans.helpers import environment, passes
from vllm_patches import cli
from vllm_patches.bench import measure, prompts, sets
from vllm_patches.bench.data import Layout
from vllm_patches.bench.engine import Engine
from vllm_patches.bench.samples import MODEL, REVISION
from vllm_patches.spans.planning.policies import GapPolicy
from vllm_patches.spans.prompt import markers

SMALL_POOL = ["--engine-args", '{"kv_cache_memory_bytes": 20000000}']


class LastTokens(GapPolicy):
    def __init__(self, count):
        self.count = count

    def get_gaps(self, request, num_computed_tokens, num_external_tokens):
        return [(end - self.count, end) for _, end in request.spans]


def document_tokens(prompt):
    return sum(span.end - span.start for span in markers.read(prompt.extra_args, len(prompt.token_ids)).spans)


def test_a_whole_run_prints_a_table_and_writes_json_and_a_plot(tiny, tmp_path, capsys):
    arguments = ["bench", "--model", tiny("llama", chat=True), "--output", str(tmp_path / "out")]
    arguments += ["--gaps", "0", "999", "--questions", "2", "--timed", "1", "--documents", "2"]
    arguments += ["--policies", "none"]
    with environment():
        assert cli.main([*arguments, *SMALL_POOL]) == 0
    assert "first-token KL" in capsys.readouterr().out
    stock, no_gap, full_gap, policy = json.loads((tmp_path / "out.json").read_text())["results"]
    assert no_gap["first_token_kl"]["mean"] > 1e-2 > 1e-6 > full_gap["first_token_kl"]["mean"]
    assert full_gap["answers"] == stock["answers"] != no_gap["answers"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert policy["answers"] == no_gap["answers"]
    assert policy["warm_speed_up"]["mean"] > 0
    assert [row["answer_agreement"]["mean"] for row in (no_gap, full_gap)] == [0, 1]
    assert [row["tokens_recomputed"]["mean"] for row in (stock, no_gap, full_gap)] == [1, 0, 1]


def test_an_untimed_run_compares_three_gaps_and_the_engines_own_policy(tiny, tmp_path, capsys):
    arguments = ["bench", "--model", tiny("llama", chat=True), "--output", str(tmp_path / "out")]
    arguments += ["--set", "two-turns", "--questions", "2", "--timed", "0", "--documents", "2", "--seed", "3"]
    with environment(VLLM_V1_SPANS_GAP_LENGTH="16"):
        assert cli.main([*arguments, *SMALL_POOL]) == 0
    table = capsys.readouterr().out
    assert "right answers" in table and "speed-up" not in table
    assert not (tmp_path / "out.png").exists()
    rows = {row["name"]: row for row in json.loads((tmp_path / "out.json").read_text())["results"]}
    assert list(rows) == ["stock", "gap 0", "gap 16", "gap 32", "default"]
    assert rows["default"]["warm_seconds"] is rows["default"]["requests_per_second"] is None
    assert rows["default"]["tokens_recomputed"] == rows["gap 16"]["tokens_recomputed"]
    kl = {name: row["first_token_kl"]["mean"] for name, row in rows.items() if name != "stock"}
    assert kl["gap 16"] == pytest.approx(kl["default"], rel=1e-3) != kl["gap 32"]


def test_the_demo_uses_the_engines_own_policy(tiny, monkeypatch, capsys):
    def small_engine(model, revision, **options):
        return Engine(tiny("llama", chat=True), kv_cache_memory_bytes=20_000_000, **options)

    monkeypatch.setattr(demo, "Engine", small_engine)
    with environment(VLLM_V1_SPANS_GAP_LENGTH="100"):
        demo.main()
    reused, length = re.findall(r"span cache .* reused +(\d+) of (\d+)", capsys.readouterr().out)[-1]
    assert 0 < int(reused) < int(length) - 4 * 100


def test_a_prompt_has_the_system_message_and_the_history():
    from transformers import AutoTokenizer

    (example,) = sets.generate("two-turns", 1, documents=2)
    (turn,), (one, other) = example.history, example.documents
    tokenizer = AutoTokenizer.from_pretrained(MODEL, revision=REVISION)

    def text():
        return tokenizer.decode(prompts.build(tokenizer, example).token_ids)

    assert text() == (
        f"<|im_start|>system\n{example.system}<|im_end|>\n"
        f"<|im_start|>user\n{one}\n\n{other}\n\n{turn.question}<|im_end|>\n"
        f"<|im_start|>assistant\n{turn.answer}<|im_end|>\n"
        f"<|im_start|>user\n{example.question}<|im_end|>\n<|im_start|>assistant\n"
    )
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    assert f"<|im_start|>user\n{example.system}\n\n{one}" in text()
    tokenizer.chat_template = None
    assert text().endswith(f"Answer: {turn.answer}\n{example.question}\nAnswer:")


@pytest.fixture(scope="class")
def engine(tiny):
    options = {"kv_cache_memory_bytes": 20_000_000}
    with environment(), contextlib.closing(Engine(tiny("llama", chat=True), **options)) as engine:
        yield engine


class TestFromPython:
    with_grammars = sets.generate("look-alike", 3, documents=3, length=100)
    examples = tuple(dataclasses.replace(one, grammar="", answer_tokens=6) for one in with_grammars)

    def test_the_share_recomputed_is_the_policys_whatever_is_cached(self, engine):
        expected = 3 * 3 * 10 / sum(document_tokens(engine.prompt(one)) for one in self.examples)
        default = engine.scheduler.span_cache.admission.policy
        # The second time, the prompts are prefix hits.
        for mode in (10, 10, f'{__name__}:LastTokens={{"count": 10}}'):
            row = measure.score(engine, self.examples, mode, batch=2)
            assert row["tokens_recomputed"].mean == pytest.approx(expected)
        assert engine.scheduler.span_cache.admission.policy is default

    def test_a_later_policy_computes_no_source_and_each_prompt_once(self, engine):
        engine.forget()
        stock = measure.stock_answers(engine, self.examples)
        measure.score(engine, self.examples, 20)
        with passes(engine.llm) as seen:
            row = measure.score(engine, self.examples, "none", stock)
        built = [engine.prompt(one) for one in self.examples]
        outside_documents = sum(len(one.token_ids) - document_tokens(one) for one in built)
        decoded = sum(one.answer_tokens - 1 for one in self.examples)
        assert decoded < sum(map(len, seen)) <= outside_documents + decoded
        assert row["first_token_kl"].mean > 1e-2

    def test_the_tokens_computed_are_those_that_pass_through_the_model(self, engine):
        examples = [
            dataclasses.replace(one, answer_tokens=1, layout=Layout.QUESTION_FIRST)
            for one in self.examples[:1]
        ]
        engine.forget()
        engine.run([engine.prompt(dataclasses.replace(examples[0], system="Store these."))], 0)
        with passes(engine.llm) as seen:
            row = measure.score(engine, examples, 'query_aware={"effort": 0.1}')
        length = len(engine.prompt(examples[0]).token_ids)
        assert round(row["tokens_computed"].mean * length) == sum(map(len, seen)) < length

    def test_a_grammar_fixes_the_answers_wording(self, engine):
        examples = [dataclasses.replace(one, answer_tokens=60) for one in self.with_grammars]
        answers = measure.score(engine, examples, 4)["answers"]
        assert all(re.fullmatch(one.grammar, text) for one, text in zip(examples, answers, strict=True))

    def test_timed_and_untimed_runs_find_the_same_answers_and_distributions(self, engine):
        timed, untimed = (measure.answer(engine, self.examples, 4, 2, timed=on) for on in (True, False))
        assert timed.texts == untimed.texts
        np.testing.assert_allclose(timed.first_tokens, untimed.first_tokens, atol=1e-3)
        np.testing.assert_allclose(np.exp(untimed.first_tokens).sum(1), 1, atol=1e-3)

    def test_right_answers_are_counted_over_the_questions_that_have_one(self, engine):
        first, second, _ = measure.score(engine, self.examples, None)["answers"]
        given = [{"answers": (first,)}, {"answers": (second,), "wrong_answers": (second,)}, {"answers": ()}]
        examples = [dataclasses.replace(one, **keys) for one, keys in zip(self.examples, given, strict=True)]
        row = measure.score(engine, examples, None)
        assert (row["right"], row["right_answers"].mean) == ([True, False, None], 0.5)
