"""Discovery on an engine, under the default policy."""

from unittest import mock

import pytest

from tests.spans.helpers import (
    Case,
    counter,
    difference,
    doc,
    engine,
    passes,
    scheduler_of,
    text,
)
from tests.spans.models.lora.test_lora import train

DOCUMENTS = [doc(number, 150 + number) for number in range(4)]
DISCOVER = {"VLLM_V1_SPANS_DISCOVER": "1"}


def case(seed, *order):
    """Its tokens differ from every other's beside each document, so that the documents' edges are plain."""
    parts = [part for place, number in enumerate(order) for part in ([500 + seed], DOCUMENTS[number])]
    return Case.of(text(seed, 20), *parts, [500 + seed], text(seed, 12))


FIRST, SECOND, THIRD = case(0, 0, 1, 2, 3), case(1, 2, 0, 3, 1), case(2, 3, 2, 1, 0)


@pytest.fixture(scope="module")
def llm(tiny):
    with engine(tiny("qwen3"), DISCOVER, enable_lora=True, max_lora_rank=8) as started:
        yield started


@pytest.fixture(scope="module")
def reference(tiny):
    from tests.spans.reference import Reference

    return Reference(tiny("qwen3"), [1])


@pytest.fixture(autouse=True)
def empty_cache(llm):
    assert llm.reset_prefix_cache()


def unmarked(llm, one, **options):
    return one.run(llm, marked=False, **options)


def with_keys(llm, one, **keys):
    params = one.params(marked=False)
    params.extra_args = keys
    return llm.generate({"prompt_token_ids": one.tokens}, params, use_tqdm=False)[0]


def is_exact(reference, output):
    return reference.error(output, [], 0) < 1e-3


def test_the_first_sight_is_exact_the_second_stores_and_the_third_reuses_as_markers_would(llm, reference):
    with passes(llm) as seen:
        assert is_exact(reference, unmarked(llm, FIRST))
    assert seen[0] == list(enumerate(FIRST.tokens))
    stored = counter(llm, "stored_tokens")
    second, third = unmarked(llm, SECOND), unmarked(llm, THIRD)
    assert counter(llm, "stored_tokens") - stored == sum(1 + len(one) for one in DOCUMENTS)
    assert difference(second, SECOND.run(llm, salt="marked")) < 1e-3
    marked = THIRD.run(llm, salt="marked")
    assert difference(third, marked) < 1e-3
    assert third.num_cached_tokens == marked.num_cached_tokens > 450


def test_samples_and_retries_of_one_prompt_agree_whether_it_is_new_or_spliced(llm, reference):
    for one in (FIRST, SECOND):
        prompts = [{"prompt_token_ids": one.tokens}] * 2
        outputs = [*llm.generate(prompts, one.params(marked=False), use_tqdm=False), unmarked(llm, one)]
        assert max(difference(outputs[0], other) for other in outputs) < 1e-3
        assert is_exact(reference, outputs[0]) == (one is FIRST)
        assert outputs[-1].num_cached_tokens >= len(one.tokens) - 16
    samples = unmarked(llm, THIRD, n=3, temperature=1, max_tokens=1).outputs
    likeliest = [max(entry.logprob for entry in sample.logprobs[0].values()) for sample in samples]
    assert max(likeliest) - min(likeliest) < 1e-3


def test_a_conversation_that_only_grows_is_exact_and_a_prefix_hit(llm, reference):
    tokens = []
    for new in (FIRST.tokens, text(5, 80), DOCUMENTS[1] + text(6, 9)):
        output = unmarked(llm, Case(tokens + new, []))
        assert is_exact(reference, output)
        assert output.num_cached_tokens >= len(tokens) - 16
        tokens += [*new, *output.outputs[0].token_ids]


def test_the_follow_up_of_a_spliced_turn_is_computed_as_with_markers(llm):
    unmarked(llm, FIRST)
    follow_up = Case(
        [*SECOND.tokens, *unmarked(llm, SECOND).outputs[0].token_ids, *text(7, 60)], SECOND.spans
    )
    output = unmarked(llm, follow_up)
    assert output.num_cached_tokens > 450
    assert difference(output, follow_up.run(llm, salt="marked")) < 1e-3


def test_a_prefix_hit_wins_also_on_blocks_that_the_index_never_saw(llm, reference):
    unmarked(llm, FIRST)
    with_keys(llm, SECOND, span_cache=False)
    assert is_exact(reference, unmarked(llm, SECOND))


def test_markers_the_off_switch_and_a_gap_length_win(llm, reference):
    unmarked(llm, FIRST)
    assert is_exact(reference, with_keys(llm, SECOND, span_cache=False))
    assert reference.error(Case(THIRD.tokens, THIRD.spans[:1]).run(llm, gap=8), THIRD.spans[:1], 8) < 1e-3
    fourth = case(3, 1, 3, 0, 2)
    assert reference.error(with_keys(llm, fourth, gap_length=8), fourth.spans, 8) < 1e-3


def test_a_request_with_the_off_switch_is_not_remembered(llm, reference):
    with_keys(llm, FIRST, span_cache=False)
    assert is_exact(reference, unmarked(llm, SECOND))


def test_salts_and_adapters_find_only_their_own_text(llm, tiny, reference, tmp_path):
    from vllm.lora.request import LoRARequest

    adapted, lora = train(tiny("qwen3"), tmp_path, 0), LoRARequest("one", 1, str(tmp_path))
    unmarked(llm, FIRST)
    for tenant, expected in (({"salt": "other"}, reference), ({"lora": lora}, adapted)):
        assert is_exact(expected, unmarked(llm, SECOND, **tenant))
        assert not is_exact(expected, unmarked(llm, THIRD, **tenant))


def test_a_request_that_cannot_be_spliced_runs_exactly_and_is_no_fallback(llm, reference):
    before = counter(llm, "fallbacks")
    unmarked(llm, FIRST)
    assert is_exact(reference, unmarked(llm, THIRD, prompt_logprobs=1))
    unmarked(llm, SECOND)
    # So long a history is not worth computing twice.
    assert is_exact(reference, unmarked(llm, Case(SECOND.tokens + text(8, 700), [])))
    assert counter(llm, "fallbacks") == before


def test_documents_beside_images_are_discovered_and_the_images_computed(tiny, tmp_path):
    from tests.spans.models.media import test_vision as vision
    from tests.tiny_vision_models import build

    first, second, picture = DOCUMENTS[0], DOCUMENTS[1], vision.picture(1)
    fixed_gaps = DISCOVER | {"VLLM_V1_SPANS_GAP_LENGTH": "32"}
    with engine(build("qwen2.5-vl", tmp_path), fixed_gaps, **vision.OPTIONS) as llm:
        planner = scheduler_of(llm).span_cache.planner
        with mock.patch.object(planner, "add", wraps=planner.add) as add:
            for seed in range(20, 23):
                parts = text(seed, 20), first, [seed], picture, [seed], second, text(seed, 9)
                output = vision.WithImages.of(*parts).run(llm, marked=False)
        spans = add.call_args.args[1].spans
        assert len(spans) == 2
        assert output.num_cached_tokens > 100
        assert vision.reference_for(llm).seeing([picture]).error(output, spans, 32) < 1e-3
