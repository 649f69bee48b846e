"""Markers on their way from `LLM` to the engine: truncation, the off switch, and markers that are ignored."""

from unittest import mock

import pytest

from tests.spans.helpers import CHAT_ANCHOR, Case, counter, difference, doc, engine, passes, text

GAP = 8
CASE = Case.of(text(0, 100), doc(1, 50), text(2, 10), doc(3, 40), text(4, 20))
SENTENCE = "The lamp burned whale oil until the winter of the storm. "


@pytest.fixture(scope="module")
def llm(tiny):
    # At this length the anchor is the chat template alone.
    with engine(
        tiny("llama", chat=True), gap_policy_config={"gap_length": GAP}, max_model_len=768
    ) as running:
        yield running


@pytest.fixture(autouse=True)
def empty_cache(llm):
    assert llm.reset_prefix_cache()


@pytest.fixture(scope="module")
def reference(tiny, llm):
    from tests.spans.reference import Reference

    return Reference(tiny("llama", chat=True), llm.get_tokenizer().encode(CHAT_ANCHOR))


def truncated(limit, side):
    return {"tokenization_kwargs": {"truncate_prompt_tokens": limit, "truncation_side": side}}


def generate(llm, params, **options):
    return llm.generate({"prompt_token_ids": CASE.tokens}, params, use_tqdm=False, **options)[0]


def with_keys(**keys):
    params = CASE.params(marked=False)
    params.extra_args = keys
    return params


def chat(llm, *content, params=None, **options):
    messages = [{"role": "user", "content": list(content)}]
    return llm.chat(messages, params or with_keys(), use_tqdm=False, **options)[0]


def part(words, **keys):
    return {"type": "text", "text": words, **keys}


@pytest.mark.parametrize(
    ("limit", "side", "spans"),
    [
        (160, None, [(40, 90), (100, 140)]),
        (100, "left", [(0, 30), (40, 80)]),
        (65, "left", [(5, 45)]),
        (190, "right", [(100, 150), (160, 190)]),
        (155, "right", [(100, 150)]),
        (220, "left", CASE.spans),
        (500, "left", CASE.spans),
    ],
    ids=str,
)
def test_indices_follow_the_text_through_truncation(llm, reference, limit, side, spans):
    assert reference.error(generate(llm, CASE.params(), **truncated(limit, side)), spans, GAP) < 1e-3


def test_indices_follow_the_text_of_a_raw_prompt_given_to_the_engine(llm, reference):
    prompt = {"prompt_token_ids": CASE.tokens}
    llm.llm_engine.add_request("raw", prompt, CASE.params(), **truncated(160, "left"))
    while llm.llm_engine.has_unfinished_requests():
        outputs = llm.llm_engine.step()
    assert reference.error(outputs[0], [(40, 90), (100, 140)], GAP) < 1e-3


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_index_outside_the_prompt_as_sent_is_still_refused(llm, side):
    with pytest.raises(ValueError, match="span_starts has 220, outside the prompt's 220 tokens"):
        generate(llm, with_keys(span_starts=[220]), **truncated(100, side))


def test_a_request_whose_spans_are_all_cut_away_runs_exactly_and_is_counted(llm, reference):
    before = counter(llm, "fallbacks", reason="part_not_found")
    assert reference.error(generate(llm, CASE.params(), **truncated(90, "right")), [], 0) < 1e-3
    assert counter(llm, "fallbacks", reason="part_not_found") == before + 1


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_marked_document_that_is_cut_costs_what_is_kept(llm, side):
    from transformers import PreTrainedTokenizerFast as Tokenizer

    encode = Tokenizer._encode_plus

    def run(**keys):
        """The output, the tokens that the model computed, and the characters that were tokenised."""
        assert llm.reset_prefix_cache()
        with (
            passes(llm) as seen,
            mock.patch.object(Tokenizer, "_encode_plus", autospec=True, side_effect=encode) as spy,
        ):
            output = chat(llm, part(SENTENCE * 100_000, **keys), **truncated(200, side))
        texts = [
            call.kwargs["text"] if "text" in call.kwargs else call.args[1] for call in spy.call_args_list
        ]
        return output, sum(map(len, seen)), sum(map(len, texts))

    stock, _, stock_characters = run()
    stored_before = counter(llm, "stored_tokens")
    marked, computed, characters = run(cache_span=True)
    assert marked.prompt_token_ids == stock.prompt_token_ids
    assert counter(llm, "stored_tokens") - stored_before > 150
    assert computed < 300
    assert 0 < characters - stock_characters < 5000


@pytest.mark.parametrize("value", [False, 0])
def test_the_off_switch_runs_a_request_exactly_whatever_marks_it(llm, reference, value):
    assert reference.error(generate(llm, with_keys(**CASE.markers, span_cache=value)), [], 0) < 1e-3
    content = part("Read:"), part(SENTENCE * 5, cache_span=True), part("Why?")
    spliced = chat(llm, *content)
    exact = chat(llm, *content, params=with_keys(span_cache=value, span_starts=[3]))
    assert reference.error(exact, [], 0) < 1e-3 < difference(spliced, exact)


def test_a_marked_tool_and_a_typo_are_counted(llm):
    tool = {"type": "function", "function": {"name": "search"}, "cache_span": True}
    before = [counter(llm, "ignored_markers", reason=kind) for kind in ("tool", "unknown_key")]
    chat(llm, part("Hello", cache_spans=True), tools=[tool])
    after = [counter(llm, "ignored_markers", reason=kind) for kind in ("tool", "unknown_key")]
    assert after == [count + 1 for count in before]
