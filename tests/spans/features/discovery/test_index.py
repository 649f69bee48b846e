"""The index's guarantees, on seeded random traffic and at its limits."""

import random
import tracemalloc

import pytest

from tests.spans.features.discovery.traffic import Traffic, prose, question
from tests.spans.helpers import text
from vllm_patches.spans.features.discovery.boundaries import Vocabulary
from vllm_patches.spans.features.discovery.index import Index, Prompt
from vllm_patches.spans.planning.policies import QueryAware
from vllm_patches.spans.prompt.markers import Marked

# Token 2 is special, and 3 to 5 break lines.
VOCABULARY = Vocabulary(["", "", "", "\n", "\n\n", ".\n", ".", ">", *[" word", "ing"] * 250], {2})


def spans_of(index, tokens, tenant=b"", effort=None, is_spliced=True, **options):
    sighting = index.see(Prompt(tenant, tokens, **options), effort and QueryAware(effort))
    index.record(sighting, is_spliced)
    return sighting.spans


def as_text(tokens):
    return "".join(map(chr, tokens))


def random_prompt(generator, documents, earlier):
    tokens = list(generator.choice(earlier)) if earlier and generator.random() < 0.3 else []
    for _ in range(generator.randint(0 if tokens else 1, 6)):
        piece = generator.choice(
            [generator.choice(documents), text(generator.random(), generator.randint(1, 90))]
        )
        if generator.random() < 0.2:
            piece = piece[generator.randrange(len(piece)) :][: generator.randint(1, 200)]
        tokens += [*piece, *generator.choices(range(2, 8), k=generator.randint(0, 2))]
    return tokens[-1500:]


@pytest.mark.parametrize("seed", range(12))
def test_a_source_is_the_requests_own_tokens_and_its_own_tenant_has_sent_them_before(seed):
    generator, num_spans = random.Random(seed), 0
    # The ring is small, so that it wraps many times and tenants overwrite each other.
    index, effort = (
        Index(VOCABULARY, generator.choice([1 << 10, 1 << 13, 1 << 15])),
        generator.choice([None, 1.0]),
    )
    documents = [text((seed, number), generator.randint(40, 300)) for number in range(8)]
    documents += [[9] * 200, [10, 3] * 80, [*documents[0], 4, *documents[1]], [2] * 60]
    sent = {b"one": [], b"other": [], b"": []}
    for _ in range(150):
        tenant = generator.choice(list(sent))
        tokens = random_prompt(generator, documents, generator.choice(list(sent.values())))
        earlier, reached = list(map(as_text, sent[tenant])), 0
        hit = generator.choice([0, 0, generator.randrange(len(tokens))])
        for span in spans_of(index, tokens, tenant, effort, generator.random() < 0.9, prefix_hit=hit):
            assert reached <= span.start < span.end <= len(tokens)
            source = [*span.head, *tokens[span.start : span.end], *span.tail]
            assert source == tokens[span.start - len(span.head) : span.end]
            assert any(as_text(source) in prompt for prompt in earlier)
            reached, num_spans = span.end, num_spans + 1
        sent[tenant].append(tokens)
    assert num_spans > 5


def test_a_tenant_finds_nothing_of_anothers_even_if_every_fingerprint_collides(monkeypatch):
    monkeypatch.setattr("vllm_patches.spans.features.discovery.fingerprints._seed", lambda tenant: 0)
    index, seen, taught = Index(VOCABULARY, 1 << 14), text(0, 200), text(1, 200)
    spans_of(index, seen, b"one")
    index.teach(b"one", taught)
    for tenant, expected in ((b"one", 2), (b"other", 0)):
        assert (
            len(spans_of(index, [*text(tenant, 20), *seen, *taught, *text(tenant, 70)], tenant)) == expected
        )


def test_a_prefix_hit_wins_and_a_document_that_it_ends_in_keeps_its_source():
    index, first, second = Index(VOCABULARY, 1 << 14), text(0, 200), text(1, 200)
    spans_of(index, [*second, 4, *first, 4, *text(2, 20)])
    tokens = [*text(3, 20), 4, *first, 4, *second, 4, *text(4, 20)]
    assert spans_of(index, tokens, prefix_hit=240) == [Marked(240, 422, tuple(second[:18]))]


def test_a_prompt_that_ran_exactly_does_so_again_although_the_prefix_cache_has_lost_it():
    index, document = Index(VOCABULARY, 1 << 14), text(0, 200)
    spans_of(index, document)
    tokens = [*text(1, 20), *document, *text(2, 20)]
    assert spans_of(index, tokens, is_spliced=False)
    assert spans_of(index, tokens) == spans_of(index, tokens + text(3, 50)) == []


def test_no_span_holds_an_images_tokens_and_text_behind_another_image_is_no_prefix():
    index, tokens = Index(VOCABULARY, 1 << 14), [*text(0, 200), *[11] * 100, *text(1, 200)]
    spans_of(index, tokens + text(2, 20), media=[(200, 300, "cat")])
    spans = spans_of(index, [*text(3, 20), *tokens, *text(4, 20)], media=[(220, 320, "cat")])
    assert [(span.end <= 220, span.start >= 320) for span in spans] == [(True, False), (False, True)]
    assert spans_of(index, tokens + text(5, 20), media=[(200, 300, "cat")]) == []
    assert [
        span.start >= 300 for span in spans_of(index, tokens + text(6, 20), media=[(200, 300, "dog")])
    ] == [True]


def test_old_text_is_forgotten_and_memory_does_not_grow():
    index, sizes = Index(VOCABULARY, 1 << 13), []
    tracemalloc.start()
    for number in range(600):
        spans_of(index, text(number, 100), b"tenant %d" % number)
        index.teach(b"tenant %d" % number, text(number, 50))
        if number in (200, 599):
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000
    for number, is_found in ((599, True), (0, False)):
        tokens = [*text("a", 20), *text(number, 100), *text("b", 20)]
        assert bool(spans_of(index, tokens, b"tenant %d" % number)) == is_found


@pytest.mark.parametrize("length", [1, 4, 31, 32, 33, 63, 64, 1023, 1024, 5000])
def test_prompts_of_any_length_are_taken_also_beyond_the_ring(length):
    index = Index(Vocabulary(), 1 << 10)
    assert [spans_of(index, text(0, length)) for _ in range(2)] == [[], []]


def test_a_taught_document_is_found_at_first_sight_under_its_own_tokens_until_it_is_forgotten():
    to, document = Traffic(), f"Harbour {prose(0)}"
    to.index.teach(b"", to.encode(document))
    # Here its first word merges with a space, and its full stop with the line breaks.
    for before, after in (("Read this: ", "\n\n"), ("", " ")):
        assert to.send(prompt=f"{before}{document}{after}{question(before)}") == [document]
    to.index.forget_prompts()
    assert to.send(prompt=f"Again:\n{document} Why?") == [document]
    to.index.forget(b"", to.encode(document))
    to.index.forget_prompts()
    assert to.send(prompt=f"Once more:\n{document} Why?") == []


def test_a_taught_document_lends_no_word_to_a_prompt_that_has_another():
    to = Traffic()
    to.index.teach(b"", to.encode(f"Alice {prose(0)}"))
    assert to.send(prompt=f"Read:\nBob {prose(0)} Why?") == []


def test_taught_documents_that_begin_alike_or_hold_each_other_are_told_apart():
    to = Traffic()
    documents = [f"{prose('header')} {prose(number, 20)}" for number in range(40)]
    for document in (prose("header"), *documents):
        to.index.teach(b"", to.encode(document))
    chosen = [documents[31], prose("header"), documents[4]]
    assert to.send(prompt="\n".join([*chosen, "Why?"])) == chosen
