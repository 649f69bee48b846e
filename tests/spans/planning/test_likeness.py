"""Which spans are too like the rest of their prompt."""

import pytest

from tests.spans.helpers import Case, Doc, doc, text
from tests.spans.planning.test_question import load
from vllm_patches.bench import sets
from vllm_patches.spans.planning import likeness


def distinct(*parts):
    case = Case.of(*parts)
    return likeness.are_distinct(case.tokens, case.spans)


@pytest.mark.parametrize(
    ("name", "is_distinct"),
    [
        *((name, True) for name in ("look-alike", "look-alike-german", "look-alike-french")),
        *((name, False) for name in ("json-records", "csv-rows", "source-files", "tool-definitions")),
    ],
)
def test_prose_is_distinct_and_records_are_not(name, is_distinct):
    for example in sets.generate(name, 5):
        assert distinct(*(Doc(load().encode(one)) for one in example.documents)) == [is_distinct] * 6


def test_two_versions_of_a_document_leave_the_others_alone():
    edited = Doc([*text("a", 100)[:40], *text("edit", 30), *text("a", 100)[60:]])
    assert distinct(doc("a", 100), doc("b", 100), edited, text(0, 9)) == [False, True, False]


def test_unmarked_text_counts_and_a_spans_own_repeats_do_not():
    assert distinct(text("a", 100), doc("a", 100), Doc(text("b", 10) * 10)) == [False, True]


def test_what_repeats_by_chance_in_a_long_prompt_does_not_count():
    assert all(distinct(*(Doc(token % 50 for token in text(seed, 1000)) for seed in range(100))))
