"""From text to token indices, with real tokenizers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.spans.helpers import CHAT_ANCHOR
from vllm_patches.bench.samples import MODEL, REVISION
from vllm_patches.spans import Span, build_prompt
from vllm_patches.spans.planning.anchor import anchor_tokens
from vllm_patches.spans.prompt import chat, markers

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
    fences = chat.Fences(messages, chat.candidates(messages, 0))
    text, places = fences.remove(render(fences.messages))
    assert text == render(messages)
    return prompt, chat.by_place(tokenizer, prompt, text, places)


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
    assert tokenizer.decode(anchor_tokens(tokenizer, 1)) == CHAT_ANCHOR
    assert anchor_tokens(load("openai-community/gpt2"), 50256) == [50256]
    assert anchor_tokens(None, None) == []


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
    spans = chat.by_order(tokenizer, prompt, [DOCUMENT, "Text that the template has left out.", DOCUMENT])
    assert spans[0].end <= spans[1].start
    assert [[*s.head, *prompt[s.start : s.end], *s.tail] for s in spans] == [tokenizer.encode(DOCUMENT)] * 2
