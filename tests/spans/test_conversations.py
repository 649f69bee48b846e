"""Conversations under the default policy: each turn is repaired on top of what the last one left."""

import pytest

from tests.spans.helpers import Case, counter, difference, doc, engine, passes, scheduler_of, text
from tests.spans.passes import TURNS, first_turn, next_turn
from vllm_patches.spans.features.eviction.expendable import is_copy

A, B, C = doc("a", 150), doc("b", 130), doc("c", 140)
FIRST = first_turn(A, text(1, 2), B, text(2, 12))


@pytest.fixture(autouse=True)
def readily_revised(monkeypatch):
    """Random weights have no clear peaks."""
    for name in ("_EDGE", "_CLEARLY"):
        monkeypatch.setattr(f"vllm_patches.spans.planning.repair.{name}", 1)


@pytest.fixture
def reference(reference, monkeypatch):
    monkeypatch.setattr(reference, "turns", TURNS)
    return reference


def chatting(llm):
    scheduler_of(llm).span_cache.admission.stager.turns = TURNS
    return llm


def talk(llm, *questions, case=FIRST):
    """Each turn's prompt, output and forward passes."""
    turns = []
    for question in (None, *questions):
        if question:
            case = next_turn(case, turns[-1][1].outputs[0].token_ids, *question)
        with passes(llm) as seen:
            turns.append((case, case.run(llm, max_tokens=20), seen))
    return turns


class TestOneEngine:
    pytestmark = pytest.mark.matrix

    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, tiny):
        with engine(tiny("llama"), async_scheduling=True) as llm:
            yield chatting(llm)

    @pytest.fixture
    def llm(self, shared):
        assert shared.reset_prefix_cache(), "a block is still held"
        return shared

    def test_a_follow_up_computes_its_question_and_what_no_turn_has_repaired(self, llm, reference):
        repaired, turns = set(), talk(llm, [text(3, 20)], [text(4, 20)], [text(5, 20)])
        for number, (case, output, seen) in enumerate(turns):
            assert reference.error(output, case.spans) < 1e-3
            computed = [position for step in seen for position, _ in step if position < len(case.tokens)]
            in_spans = {position for position in computed if position < case.spans[-1][1]}
            so_far = reference.repaired_by_default(case.tokens, case.spans)
            if number:
                assert in_spans == so_far - repaired != set()
                assert len(computed) - len(in_spans) <= 2 * 22 + 2 + 16, "it computed its history"
                assert output.num_cached_tokens == len(case.tokens) - len(set(computed))
            repaired = so_far

    def test_from_an_empty_cache_a_later_turn_gives_the_same(self, llm):
        case, warm, _ = talk(llm, [text(3, 20)], [C, text(4, 12)], [text(5, 3)])[-1]
        assert llm.reset_prefix_cache()
        assert difference(case.run(llm, max_tokens=20), warm) < 1e-4

    def test_a_branch_and_the_first_turn_still_find_their_own_kv(self, llm, reference):
        (first, answer, _), _ = talk(llm, [text(3, 20)])
        with passes(llm) as seen:
            assert difference(first.run(llm, max_tokens=20), answer) < 1e-4
        assert len(seen[0]) <= 16
        branch = next_turn(first, answer.outputs[0].token_ids, text(6, 20))
        assert reference.error(branch.run(llm), branch.spans) < 1e-3

    def test_copies_that_were_evicted_are_spliced_again_and_no_turn_is_repeated(self, llm, reference):
        case, output, _ = talk(llm, [text(3, 20)], [text(4, 20)])[-1]
        manager = scheduler_of(llm).kv_cache_manager
        manager.evict_blocks({block.block_id for block in filter(is_copy, manager.block_pool.blocks)})
        case, hits = next_turn(case, output.outputs[0].token_ids, text(5, 20)), counter(llm, "hits")
        with passes(llm) as seen:
            output = case.run(llm, max_tokens=1)
        assert counter(llm, "hits") > hits
        assert len(seen) == 2
        assert reference.error(output, case.spans) < 1e-3

    def test_a_follow_up_that_lacks_nothing_is_computed_once(self, llm, reference, monkeypatch):
        monkeypatch.setattr("vllm_patches.spans.planning.repair._CLEARLY", 1e9)
        case, output, seen = talk(llm, [text(3, 20)], [text(4, 20)])[-1]
        assert [position for position, _ in seen[1]] == [len(case.tokens) - 1]
        assert reference.error(output, case.spans) < 1e-3

    def test_documents_that_come_with_a_later_turn_are_spliced(self, llm, reference):
        case, output, _ = talk(llm, [C, text(3, 12)])[-1]
        assert len(set(range(*case.spans[-1])) - reference.repaired_by_default(case.tokens, case.spans)) > 70
        assert reference.error(output, case.spans) < 1e-3

    def test_several_choices_share_a_follow_ups_probe(self, llm, reference):
        case = next_turn(FIRST, FIRST.run(llm).outputs[0].token_ids, text(3, 30))
        before = counter(llm, "probed_tokens")
        output = case.run(llm, n=3, temperature=1.0, seed=1)
        assert counter(llm, "probed_tokens") - before == 32
        while output.outputs:
            assert reference.error(output, case.spans) < 1e-3
            output.outputs.pop(0)

    @pytest.mark.parametrize(
        ("case", "long"),
        [
            (first_turn(A, text(1, 200), B, text(2, 12)), (155, 355)),
            (first_turn(A, B, text(1, 400)), (285, 655)),
        ],
        ids=["between the spans", "after them"],
    )
    def test_long_ordinary_text_is_computed_once(self, llm, reference, case, long):
        first_turn(B, A, text(9, 9)).run(llm, 0)
        with passes(llm) as seen:
            output = case.run(llm)
        probed, repaired = ({position for position, _ in step} & set(range(*long)) for step in seen[:2])
        assert len(repaired) < len(probed) / 3
        assert reference.error(output, case.spans) < 1e-3

    def test_a_probe_that_fails_in_a_later_turn_leaves_it_exact(self, llm, reference, monkeypatch):
        case = next_turn(FIRST, FIRST.run(llm).outputs[0].token_ids, text(3, 20))
        monkeypatch.setattr("vllm_patches.spans.hooks.worker.probe.Scorer.find_questions", lambda *_: None)
        assert reference.error(case.run(llm), [], 0) < 1e-3

    def test_without_turns_a_history_longer_than_the_documents_runs_exactly(self, llm, reference):
        assert reference.error(Case.of(A, B, text(1, 400)).run(llm), [], 0) < 1e-3


def test_in_small_steps_and_a_pool_with_no_block_to_spare(tiny, reference):
    options = {"max_num_batched_tokens": 24, "max_num_seqs": 2, "num_gpu_blocks_override": 36}
    with engine(tiny("llama"), max_model_len=512, **options) as llm:
        for case, output, _ in talk(chatting(llm), [text(3, 20)], [text(4, 20)]):
            assert reference.error(output, case.spans) < 1e-3


def test_an_engine_that_shares_blocks_gives_the_same(tiny, reference):
    with engine(tiny("llama"), {"VLLM_V1_SPANS_SHARE": "1"}) as llm:
        for case, output, _ in talk(chatting(llm), [text(3, 20)], [text(4, 20)]):
            assert reference.error(output, case.spans) < 1e-3
