"""The generated sets, and the options that choose data and policies."""

import re

import pytest

from vllm_patches import cli
from vllm_patches.bench import modes, sets
from vllm_patches.bench.data import BenchError


def corpus(examples):
    return {document for example in examples for document in example.documents}


def with_the_answer(example):
    (document,) = (one for one in example.documents if example.answers[0] in one)
    return document


@pytest.mark.parametrize("name", sets.NAMES)
def test_a_seed_fixes_a_set_and_another_changes_it(name):
    examples = sets.generate(name, 40, seed=1)
    assert examples[:10] == sets.generate(name, 10, seed=1) != sets.generate(name, 10, seed=2)
    assert len(corpus(examples)) <= 10


@pytest.mark.parametrize("name", [name for name in sets.NAMES if name != "every-document"])
def test_one_document_has_the_answer_and_others_the_wrong_ones(name):
    examples = sets.generate(name, 40)
    for example in examples:
        assert all(wrong in " ".join(example.documents) for wrong in example.wrong_answers)
        assert example.wrong_answers and example.answers[0] not in example.wrong_answers
    assert {one.documents.index(with_the_answer(one)) for one in examples} == set(
        range(len(examples[0].documents))
    )


@pytest.mark.parametrize(("documents", "length"), [(2, 1), (7, 150), (8, 500), (24, 1400)])
def test_documents_have_the_length_asked_for_and_no_sentence_twice(documents, length):
    for example in sets.generate("look-alike", 5, documents=documents, length=length):
        assert len(set(example.documents)) == documents
        for document in example.documents:
            sentences = re.split(r"(?<=\.)\s", document)
            assert len(sentences) == len(set(sentences))
            assert length == 1 or 0.75 * length < len(document) / 4.6 < 1.25 * length


def test_a_question_about_every_document_wants_each_offices_own_code():
    for example in sets.generate("every-document", 5):
        facts = re.findall(r"the (\w+) office is (\d+)", " ".join(example.documents))
        assert example.answers == (", ".join(f"{city}: {code}" for city, code in facts),)
        assert re.fullmatch(example.grammar, example.answers[0])


def test_questions_of_one_draw_differ_and_have_the_same_documents():
    examples = sets.generate("look-alike", 10, per_draw=5)
    assert len({one.documents for one in examples}) == 2
    assert len({one.question for one in examples[:5]}) == 5


@pytest.mark.parametrize(("name", "mentions"), [("look-alike", 2), ("named-at-top", 1)])
def test_the_subject_is_in_the_title_and_only_look_alikes_repeat_it(name, mentions):
    for example in sets.generate(name, 20):
        city = re.search(r"the (\w+) office", example.question)[1]
        assert with_the_answer(example).startswith(f"Notes from the {city} office.")
        assert " ".join(example.documents).count(city) == mentions


def test_two_documents_lead_from_a_person_to_a_city_to_a_code():
    for example in sets.generate("two-documents", 20):
        person = re.search(r"(\w+)'s office", example.question)[1]
        (city,) = re.findall(rf"{person}'s office is in (\w+)", " ".join(example.documents))
        assert f"{city} is {example.answers[0]}" in with_the_answer(example)
        assert person not in with_the_answer(example)
        assert city not in example.question + example.grammar


def test_the_first_of_two_turns_is_answered_rightly_from_another_document():
    for example in sets.generate("two-turns", 20):
        (turn,) = example.history
        (source,) = (document for document in example.documents if turn.answer in document)
        assert source != with_the_answer(example)
        assert re.search(r"the \w+ office", turn.question)[0] in turn.answer


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--set", "two-documents", "--documents", "1"], "takes 2 to 24 documents"),
        (["--set", "look-alike", "--documents", "25"], "takes 1 to 24 documents"),
        (["--set", "look-alike", "--length", "99999"], "has text for documents of up to"),
        (["--set", "csv-rows", "--length", "500"], "has text for documents of up to"),
        (["--length", "500"], "needs --set"),
    ],
)
def test_the_command_explains_data_that_it_cannot_generate(capsys, arguments, said):
    assert cli.main(["bench", "--model", "any", *arguments]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("nonesuch", "unknown gap policy 'nonesuch'"),
        ("span_aware=8", "expected a JSON object"),
        ("span_aware={gap_length: 8}", "expected a JSON object"),
        ('span_aware={"gap": 8}', "valid keys: gap_length"),
        ('span_aware={"gap_length": -1}', "0 or more"),
        ("json:JSONDecoder", "not a subclass of GapPolicy"),
        ("default={}", "name the policy itself"),
    ],
)
def test_a_bad_policy_is_explained(text, said):
    with pytest.raises(BenchError, match=said):
        modes.policy(text)
