"""From text to token indices, with real tokenizers."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.spans.helpers import CHAT_ANCHOR
from vllm_patches.bench.samples import MODEL, REVISION
from vllm_patches.spans import Span, build_prompt
from vllm_patches.spans.fallbacks import IgnoredMarker
from vllm_patches.spans.planning.anchor import PARAGRAPH, anchor_tokens, opening_tokens
from vllm_patches.spans.prompt import chat, ignored, markers, placement
from vllm_patches.spans.prompt.fences import Fences
from vllm_patches.spans.prompt.tokenizer import count_tokens_up_to

DOCUMENT = "The lighthouse on Skerry Point was built from granite, and its lamp burned whale oil until 1887."
TRIMMING = (
    "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{{ p.text | trim }}{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def load(real_vllm):
    from transformers import AutoTokenizer

    def load(name=MODEL, **options):
        return AutoTokenizer.from_pretrained(name, revision=REVISION if name == MODEL else None, **options)

    return load


@pytest.fixture(scope="module")
def tokenizer(load):
    return load()


def place(tokenizer, content, keep=slice(None)):
    """The prompt's tokens, and the spans found in them."""

    def render(messages):
        return tokenizer.apply_chat_template(messages, chat_template=TRIMMING, tokenize=False)

    messages = [{"role": "user", "content": content}]
    prompt = tokenizer.encode(render(messages))[keep]
    fences = Fences()
    text, places = fences.remove(render(fences.around_parts(messages, chat.candidates(messages, 0))))
    assert text == render(messages)
    side = "left" if keep.start else "right" if keep.stop else None
    return prompt, placement.by_place(tokenizer, prompt, text, places, side)


def part(text, marked=True):
    return {"type": "text", "text": text, "cache_span": marked}


def test_build_prompt_adds_nothing_and_marks_each_document(tokenizer):
    parts = ["Read:", Span(DOCUMENT), Span(""), Span("灯台"), "", "Why?", Span("End")]
    prompt = build_prompt(tokenizer, parts)
    spans = markers.read(prompt.extra_args, len(prompt.token_ids)).spans
    assert tokenizer.decode(prompt.token_ids) == f"Read:{DOCUMENT}灯台Why?End"
    assert [tokenizer.decode(prompt.token_ids[span.start : span.end]) for span in spans] == [
        DOCUMENT,
        "灯台",
        "End",
    ]


@pytest.mark.parametrize("first", ["Read:", "<|endoftext|>Read:"])
def test_build_prompt_has_one_start_token_if_the_tokenizer_adds_one(load, first):
    tokenizer = load("openai-community/gpt2", add_bos_token=True)
    prompt = build_prompt(tokenizer, [first, Span(DOCUMENT)])
    assert tokenizer.decode(prompt.token_ids) == f"<|endoftext|>Read:{DOCUMENT}"


@pytest.mark.parametrize("parts", ["text", Span("text"), ["text", 3], [None]])
def test_build_prompt_refuses_other_parts(tokenizer, parts):
    with pytest.raises(TypeError, match="parts"):
        build_prompt(tokenizer, parts)


def test_anchor_is_the_chat_template_or_else_the_start_token(load, tokenizer):
    assert tokenizer.decode(opening_tokens(tokenizer, 1)) == CHAT_ANCHOR
    assert opening_tokens(load("openai-community/gpt2"), 50256) == [50256]
    assert opening_tokens(None, None) == []


def test_the_anchor_ends_with_a_paragraph_unless_the_model_is_too_short_for_it(tokenizer):
    assert tokenizer.decode(anchor_tokens(tokenizer, 1, 2048)) == CHAT_ANCHOR + PARAGRAPH
    assert tokenizer.decode(anchor_tokens(tokenizer, 1, 512)) == CHAT_ANCHOR


def test_repeated_text_is_found_by_its_place(tokenizer):
    prompt, (span,) = place(tokenizer, [part(DOCUMENT, False), part(DOCUMENT), part(DOCUMENT, False)])
    assert tokenizer.decode(prompt[: span.start]).count("granite") == 1
    assert tokenizer.decode(prompt[span.end :]).count("granite") == 1


@settings(derandomize=True, max_examples=150, database=None, deadline=None)
@given(
    st.lists(st.text("ab .\n1é灯🙂", max_size=4), min_size=4, max_size=4),
    st.sampled_from([DOCUMENT, "灯台は花崗岩でできている。" * 3, "Маяк построен из гранита в 1887 году."]),
)
def test_a_document_has_one_source_whatever_surrounds_it(tokenizer, around, document):
    content = [part(around[0], False), part(""), part(f" \n{document}\n"), part(around[1], False), part(" ")]
    prompt, (span,) = place(tokenizer, content)
    assert [*span.head, *prompt[span.start : span.end], *span.tail] == tokenizer.encode(document)
    assert len(span.head) + len(span.tail) <= 4


def test_a_prompt_cut_at_the_front_keeps_its_later_spans(tokenizer):
    prompt, spans = place(
        tokenizer, [part("Gone. " * 9), part("Kept.\n", False), part(DOCUMENT)], slice(-30, None)
    )
    assert "granite" in tokenizer.decode(prompt[spans[-1].start : spans[-1].end])


def test_without_offsets_documents_are_found_in_order(tokenizer):
    prompt = tokenizer.encode(f"Read {DOCUMENT} and {DOCUMENT}")
    spans = placement.by_order(
        tokenizer, prompt, [DOCUMENT, "Text that the template has left out.", DOCUMENT]
    )
    assert spans[0].end <= spans[1].start
    assert [[*s.head, *prompt[s.start : s.end], *s.tail] for s in spans] == [tokenizer.encode(DOCUMENT)] * 2


def test_a_start_token_does_not_displace_the_spans_of_a_prompt_cut_at_the_end(tokenizer):
    fences = Fences()
    text, places = fences.remove(f"Read:\n{fences.around(DOCUMENT)}\n{'More. ' * 50}")
    prompt = [0, *tokenizer.encode(text)][:60]
    (span,) = placement.by_place(tokenizer, prompt, text, places, "right")
    assert tokenizer.decode(prompt[span.start : span.end]) == DOCUMENT


@pytest.mark.parametrize(("side", "keep"), [("left", slice(-70, None)), ("right", slice(70))])
def test_without_offsets_the_documents_that_truncation_left_whole_are_found(tokenizer, side, keep):
    texts = ["Gone. " * 900, DOCUMENT] if side == "left" else [DOCUMENT, "Gone. " * 900]
    prompt = tokenizer.encode("\n".join(texts))[keep]
    (span,) = placement.by_order(tokenizer, prompt, texts, side)
    assert [*span.head, *prompt[span.start : span.end], *span.tail] == tokenizer.encode(DOCUMENT)


@pytest.mark.parametrize("text", ["", DOCUMENT, DOCUMENT * 40, "information " * 300, "灯" * 300])
@pytest.mark.parametrize("limit", [1, 23, 299, 300, 301])
def test_counting_stops_at_the_limit_and_is_exact_below_it(tokenizer, text, limit):
    assert count_tokens_up_to(tokenizer, text, limit) == min(len(tokenizer.encode(text)), limit)


def test_a_marker_on_a_message_holds_for_its_text_unless_a_part_has_its_own():
    content = [{"type": "text", "text": "one"}, part("two", False), {"type": "image_url"}, " three"]
    messages = [
        {"role": "system", "content": "all", "cache_span": True},
        {"role": "user", "content": content, "cache_span": True},
        {"role": "tool", "content": "long enough", "cache_span": False},
    ]
    assert [found.text for found in chat.candidates(messages, 1)] == ["all", "one", "three"]


@pytest.mark.parametrize(
    "key", ["cache_spans", "cacheSpan", "cache-span", "cahce_span", "span_cache", "span_start"]
)
def test_a_near_miss_of_a_key_is_noticed(key):
    (found,) = ignored.in_keys(["type", "text", key], "a part", ["cache_span"])
    assert repr(key) in found.detail


def test_the_keys_of_vllm_and_of_other_add_ons_are_left_alone():
    keys = ["cache_salt", "cache_control", "max_length", "span_id", "cache_span", "kv_transfer_params", 3]
    assert not list(ignored.in_keys(keys, "a part", ["cache_span"]))


@pytest.mark.parametrize("value", [False, 0])
def test_reading_markers_honours_the_off_switch(value):
    assert markers.read({"span_starts": [2], "span_cache": value}, 9) == markers.Markers()
    assert markers.read({"span_starts": [2], "span_cache": not value}, 9).spans == [markers.Marked(2, 9)]


@pytest.mark.parametrize("value", ["false", "", 2, -1, 0.0, [0]], ids=repr)
def test_the_off_switch_takes_only_booleans_0_and_1(value):
    with pytest.raises(ValueError, match="span_cache must be"):
        markers.read({"span_cache": value}, 9)


def test_the_docs_list_every_kind_of_ignored_marker():
    page = (Path(__file__).parents[3] / "docs" / "marking-spans.md").read_text()
    assert all(f"| `{kind.label}` | {kind.description} |" in page for kind in IgnoredMarker)
