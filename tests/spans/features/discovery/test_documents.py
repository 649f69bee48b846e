"""What runs settle on, in the prompts of retrieval applications."""

import json
import random
import statistics

import pytest

from tests.spans.features.discovery import traffic
from tests.spans.features.discovery.traffic import WORDS, Traffic, joined, prose, question, tool, user
from vllm_patches.bench import sets
from vllm_patches.bench.samples import MODEL

PLAIN = [prose(number, 120 + 10 * number) for number in range(10)]
CORPORA = {
    "plain": PLAIN,
    "paragraphs": ["\n\n".join(prose((number, part), 60) for part in range(3)) for number in range(10)],
    "a long header": [f"{prose('header', 70)}\n{text}" for text in PLAIN],
    "a shared passage": [f"{prose((text, 0), 60)} {prose('shared', 70)} {text}" for text in PLAIN],
    "forms": [
        f"Ticket {1000 + 37 * number}\n{prose('a', 60)}\nOwner: {WORDS[7 * number]}\n{prose('b', 60)}"
        for number in range(10)
    ],
    "look-alike": sorted(
        {text for one in sets.generate("look-alike", 9, 7, 6, 500) for text in one.documents}
    ),
}
LAYOUTS = [joined, traffic.with_metadata, traffic.numbered, traffic.scored, traffic.plain_text]
# No two documents are neighbours twice, and none comes first or last twice.
ORDERS = [0, 1, 2, 3, 4], [2, 0, 4, 3, 1], [4, 1, 3, 0, 2]


def send(to, order, seed, layout=joined, documents=PLAIN):
    return to.send(**layout([documents[number] for number in order], question(seed)))


def is_whole(source, document):
    """But for a few characters at either end, such as a closing tag or a full stop."""
    return document[12:-12] in source and len(source) < len(document) + 60


def numbers(sources, documents=PLAIN):
    """Which document each source is, or None."""
    return [next((n for n, text in enumerate(documents) if is_whole(one, text)), None) for one in sources]


@pytest.mark.parametrize("model", [traffic.GRANITE, MODEL])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_is_a_span_at_first_sight_and_each_document_is_one_from_the_second(model, layout):
    to = Traffic(model)
    first, second, third = (send(to, order, seed, layout) for seed, order in enumerate(ORDERS))
    assert first == []
    assert (numbers(second), numbers(third)) == ORDERS[1:]
    # The stored copy of a document that has lost a token at its end still serves.
    assert all(any(stored.startswith(source[:-12]) for stored in second) for source in third)


@pytest.mark.parametrize("layout", [joined, traffic.with_metadata, traffic.numbered])
@pytest.mark.parametrize("corpus", CORPORA)
def test_spans_neither_splinter_nor_multiply_as_neighbours_change(corpus, layout):
    to, generator, documents = Traffic(), random.Random(11), CORPORA[corpus]
    sent = [send(to, generator.sample(range(10), 4), seed, layout, documents) for seed in range(50)]
    late = [source for sources in sent[25:] for source in sources]
    # Of 100 documents, a few are prefix hits.
    assert 85 <= len(late) <= 105
    assert sum(map(len, late)) > 0.85 * 100 * statistics.mean(map(len, documents))
    assert len(set(late)) <= 14


@pytest.mark.parametrize("layout", [joined, traffic.with_metadata])
def test_two_documents_that_were_neighbours_twice_are_told_apart_by_the_separator(layout):
    to = Traffic()
    send(to, [0, 1, 2, 3, 4], 0, layout)
    assert numbers(send(to, [4, 1, 2, 0, 3], 1, layout)) == [4, 1, 2, 0, 3]


def test_neighbours_with_paragraphs_part_once_they_have_been_seen_apart_and_stay_parted():
    to, documents = Traffic(), CORPORA["paragraphs"]
    orders = [0, 1, 2, 3, 4], [4, 1, 2, 0, 3], [2, 4, 3, 1, 0], [3, 1, 2, 4, 0], [1, 2, 4, 0, 3]
    found = [
        numbers(send(to, order, seed, joined, documents), documents) for seed, order in enumerate(orders)
    ]
    assert found[1] == [4, None, 0, 3]
    assert found[2:] == list(orders[2:])


def test_a_changing_number_or_score_stays_out_of_the_spans():
    for layout, changing in (
        (traffic.numbered, "id="),
        (traffic.scored, "score 0"),
        (traffic.documents_field, "doc_id"),
    ):
        to = Traffic()
        send(to, [0, 1, 2, 3, 4], 0, layout)
        sources = send(to, [4, 3, 1, 2, 0], 1, layout)
        assert len(sources) >= 5
        assert not any(changing in source for source in sources)


def test_reordered_subset_and_added_tools_are_spans_whole():
    to = Traffic()

    def found(*order):
        sources = to.send(messages=[user(question(order))], tools=list(map(tool, order)))
        whole = numbers(sources, [json.dumps(tool(number)) for number in range(7)])
        return [number for number in whole if number is not None]

    assert found(0, 1, 2, 3, 4) == []
    assert found(2, 0, 4, 3, 1) == [2, 0, 4, 3, 1]
    assert found(3, 2) == [3, 2]
    assert found(4, 6, 1, 0) == [4, 1, 0]


@pytest.mark.parametrize("asked", [question(0), prose("a long question", 80)], ids=["short", "long"])
@pytest.mark.parametrize("layout", [joined, traffic.plain_text])
def test_a_question_that_has_been_asked_before_stays_out_of_the_spans(layout, asked):
    to = Traffic()
    # In the second order the same document comes before the question again.
    for order in [0, 1, 2, 3, 4], [3, 2, 1, 0, 4], *ORDERS[1:]:
        sources = to.send(**layout([PLAIN[number] for number in order], asked))
        assert None not in numbers(sources)
    assert numbers(sources) == order


def test_fixed_instructions_behind_the_question_are_no_span():
    to = Traffic()
    for seed, order in enumerate(ORDERS):
        sources = to.send(
            **joined([PLAIN[n] for n in order], f"{question(seed)}\n\n{prose('instructions', 90)}")
        )
    assert numbers(sources) == order


def test_spans_that_stock_would_hit_are_computed_exactly_once_if_they_need_a_probe():
    for effort, expected in ((None, [2, 1, 3]), (1.0, [])):
        to = Traffic(probe_effort=effort)
        send(to, [3, 0, 1, 2], 0)
        assert numbers(send(to, [2, 1, 3], 1)) == [2, 1, 3]
        assert numbers(send(to, [2, 1, 3], 2)) == expected
