"""The promises and field reports that one ordinary engine can show."""

import pytest

import vllm_patches
from tests.spans.helpers import (
    Case,
    Doc,
    counter,
    difference,
    doc,
    engine,
    last_plan,
    passes,
    run_all,
    scheduler_of,
    text,
)

pytestmark = pytest.mark.matrix

A, B, C, D = doc("a", 100), doc("b", 77), doc("c", 90), doc("d", 64)
INTRO, QUESTION = text("intro", 23), text("question", 9)
CASE = Case.of(INTRO, A, B, text("between", 5), C, QUESTION)
EXACT = 1e-4


@pytest.fixture(scope="module")
def shared(tiny):
    with engine(tiny("llama"), env={"VLLM_V1_SPANS_DEBUG": "1"}, enable_prompt_embeds=True) as llm:
        yield llm


@pytest.fixture
def llm(shared):
    assert shared.reset_prefix_cache(), "a block is still held"
    return shared


def source_contents(llm, document):
    """The stored KV of a document, read from the pool."""
    import torch

    from vllm_patches.spans.planning.keys import Document

    pool = scheduler_of(llm).kv_cache_manager.block_pool
    hashes = Document([1, *document], b"None", 16).hashes
    ids = [pool.get_cached_block(block_hash, [0])[0].block_id for block_hash in hashes]
    (caches,) = llm.collective_rpc(lambda worker: worker.model_runner.kv_caches)
    return torch.stack([cache[ids].transpose(1, 2).flatten(0, 1)[: 1 + len(document)] for cache in caches])


@pytest.mark.parametrize("gap", [0, 32])
def test_matches_the_reference_past_several_block_boundaries(llm, reference, gap):
    output = CASE.run(llm, gap, max_tokens=50)
    assert reference.error(output, CASE.spans, gap) < 1e-3
    assert reference.error(output, [], 0) > 0.1, "exact output would pass too"


@pytest.mark.parametrize(
    "case",
    [Case.of(A), Case.of(A, B), Case.of(INTRO, A, A, A), Case.of(*(Doc([token]) for token in INTRO))],
    ids=["one span alone", "no other text", "one document three times", "spans of one token"],
)
def test_odd_layouts_match_the_reference(llm, reference, case):
    assert reference.error(case.run(llm, 0), case.spans, 0) < 1e-3


def test_promise_1_cold_warm_and_evicted_agree(llm):
    cold = CASE.run(llm)
    llm.reset_prefix_cache()
    Case.of(QUESTION, C, A, B, INTRO).run(llm)
    warm = CASE.run(llm)
    manager = scheduler_of(llm).kv_cache_manager
    manager.evict_blocks({block.block_id for block in manager.block_pool.blocks[1::3]})
    evicted = CASE.run(llm)
    assert cold.num_cached_tokens == 0 < warm.num_cached_tokens
    assert evicted.num_cached_tokens < len(CASE.tokens) - 32
    assert max(difference(cold, warm), difference(cold, evicted)) < EXACT


def test_promise_2_other_requests_stay_exact(llm, reference):
    approximate = CASE.run(llm, 0, max_tokens=40)
    follow_up = Case([*CASE.tokens, *approximate.outputs[0].token_ids], [])
    ordinary = follow_up.run(llm, marked=False)
    assert ordinary.num_cached_tokens == 16
    assert reference.error(ordinary, [], 0) < 1e-3
    assert reference.error(CASE.run(llm, 8), CASE.spans, 8) < 1e-3
    other_layout = Case(CASE.tokens, [(23, 200), (205, 295)])
    assert reference.error(other_layout.run(llm, 0), other_layout.spans, 0) < 1e-3


@pytest.mark.parametrize(("gap", "spliced"), [(None, 136), (32, 58 + 68)])
def test_promise_3_salts_keep_tenants_apart(llm, gap, spliced):
    CASE.run(llm, salt="one")
    shuffled = Case.of(QUESTION, C, A, INTRO)
    hits = [shuffled.run(llm, gap, salt=salt).num_cached_tokens for salt in ("two", None, "one")]
    assert hits == [0, 0, spliced]


def test_promise_4_stored_kv_never_changes_and_depends_on_nothing_else(llm):
    import torch

    CASE.run(llm)
    first = source_contents(llm, B)
    Case.of(QUESTION, D, B, INTRO).run(llm, 5, max_tokens=20)
    assert torch.equal(source_contents(llm, B), first)
    llm.reset_prefix_cache()
    Case.of(D, B, INTRO).run(llm)
    torch.testing.assert_close(source_contents(llm, B), first, rtol=0, atol=1e-4)


def test_promise_5_the_prompt_is_not_altered(llm):
    Case.of(C, B, A, INTRO).run(llm)
    with passes(llm) as seen:
        output = CASE.run(llm, 0, max_tokens=1)
    assert output.prompt_token_ids == CASE.tokens
    computed = [*range(23), *range(200, 205), *range(295, 304)]
    assert seen == [[(position, CASE.tokens[position]) for position in computed]]


def test_promise_6_a_full_gap_gives_stock_vllms_result(llm):
    full = CASE.run(llm, 100, max_tokens=40, salt="another")
    vllm_patches.revert_all()
    try:
        stock = CASE.run(llm, marked=False, max_tokens=40)
    finally:
        vllm_patches.apply_all()
    assert difference(full, stock) < EXACT


def test_promise_7_prompt_logprobs_are_exact_and_counted(llm, reference):
    before = counter(llm, "fallbacks", reason="prompt_logprobs")
    output = CASE.run(llm, 0, prompt_logprobs=1)
    assert len(output.prompt_logprobs) == len(CASE.tokens)
    assert reference.error(output, [], 0) < 1e-3
    assert counter(llm, "fallbacks", reason="prompt_logprobs") == before + 1


def test_promise_7_prompt_embeddings_are_exact_and_counted(llm):
    import torch

    (embeds,) = llm.apply_model(lambda model: model.embed_input_ids(torch.tensor(CASE.tokens)).detach())
    (output,) = llm.generate({"prompt_embeds": embeds}, CASE.params(0), use_tqdm=False)
    assert difference(output, CASE.run(llm, marked=False)) < EXACT
    assert counter(llm, "fallbacks", reason="prompt_embeds") == 1


def test_all_gaps_take_one_pass_and_all_missing_sources_one_more(llm):
    with passes(llm) as cold:
        CASE.run(llm, 32, max_tokens=1)
    with passes(llm) as warm:
        Case.of(QUESTION, C, B, A, INTRO).run(llm, 32, max_tokens=1)
    assert (len(cold), [len(tokens) for tokens in warm]) == (2, [9 + 3 * 32 + 23])


def test_requests_that_want_one_source_share_it(llm):
    before = counter(llm, "stored_tokens")
    run_all(llm, [Case.of(text(n, 10), A, QUESTION) for n in range(5)])
    assert counter(llm, "stored_tokens") - before == 1 + len(A)


@pytest.mark.parametrize(
    ("key", "value"),
    [("span_starts", [9, 3]), ("span_starts", [304]), ("cross_span_starts", [1.5]), ("gap_length", -1)],
)
def test_bad_markers_name_their_key_and_the_engine_lives_on(llm, key, value):
    params = CASE.params()
    params.extra_args[key] = value
    with pytest.raises(ValueError, match=f"^{key} "):
        llm.generate([{"prompt_token_ids": CASE.tokens}] * 2, [CASE.params(), params], use_tqdm=False)
    assert len(CASE.run(llm).outputs[0].token_ids) == 3


def test_a_client_cannot_set_the_chat_front_ends_keys(llm, reference):
    params = CASE.params(0)
    params.extra_args["_span_edges"] = [([10**6], [])] * 3
    (output,) = llm.generate({"prompt_token_ids": CASE.tokens}, params, use_tqdm=False)
    assert reference.error(output, CASE.spans, 0) < 1e-3


def test_a_new_document_first_does_not_stop_the_hits_after_it(llm):
    Case.of(INTRO, A, B, C, QUESTION).run(llm, 32)
    before = [counter(llm, name) for name in ("hits", "misses")]
    output = Case.of(QUESTION, D, C, B, A, INTRO).run(llm, 32)
    assert [counter(llm, name) for name in ("hits", "misses")] == [before[0] + 3, before[1] + 1]
    assert output.num_cached_tokens == 90 + 77 + 100 - 3 * 32
    assert Case.of(text("new", 3), D, QUESTION).run(llm, 32).num_cached_tokens == 64 - 32


def test_the_same_prompt_twice_is_a_prefix_hit(llm):
    first = CASE.run(llm, 32)
    with passes(llm) as seen:
        second = CASE.run(llm, 32)
    assert second.num_cached_tokens == 288 + 7
    assert len(seen[0]) == 9
    assert difference(first, second) < EXACT


def test_a_later_turn_hits_the_earlier_turns_answer(llm, reference):
    answer = CASE.run(llm, 32, max_tokens=40).outputs[0].token_ids
    output = Case([*CASE.tokens, *answer, *QUESTION], CASE.spans).run(llm, 32)
    assert output.num_cached_tokens == (304 + 39) // 16 * 16
    assert reference.error(output, CASE.spans, 32) < 1e-3


def test_a_later_turn_whose_copies_are_evicted_computes_only_what_is_new(llm, reference, log):
    from vllm_patches.spans.features.eviction.expendable import is_copy

    answer = CASE.run(llm, 32, max_tokens=40).outputs[0].token_ids
    manager = scheduler_of(llm).kv_cache_manager
    manager.evict_blocks({block.block_id for block in filter(is_copy, manager.block_pool.blocks)})
    output = Case([*CASE.tokens, *answer, *QUESTION], CASE.spans).run(llm, 32)
    assert last_plan(log).endswith(
        "prefix hit 64, spliced 64-123 155-200 237-295, cached 123-155 200-237 295-336, recomputed 336-353"
    )
    assert output.num_cached_tokens == 336
    assert reference.error(output, CASE.spans, 32) < 1e-3


def test_prefix_cache_and_span_cache_work_together(llm):
    system = text("system", 70)
    Case.of(system, A, B, QUESTION).run(llm, 32)
    assert Case.of(system, B, A, QUESTION).run(llm, 32).num_cached_tokens == 64 + (77 - 32) + (100 - 32)


def test_a_query_straight_after_its_warm_up_hits(llm):
    Case.of(A).run(llm, max_tokens=1)
    assert Case.of(INTRO, A, QUESTION).run(llm).num_cached_tokens == 100 - 8


def test_many_requests_each_equal_their_run_on_an_empty_engine(llm):
    documents = [A, B, C, D]
    cases = [Case.of(text(n, n), documents[n % 4], documents[n // 2 % 4], text(n, 1 + n)) for n in range(6)]
    together = run_all(llm, cases, 4, max_tokens=36)
    for case, output in zip(cases, together, strict=True):
        assert llm.reset_prefix_cache()
        assert difference(output, case.run(llm, 4, max_tokens=36)) < EXACT


def test_n_greater_than_one_splices_once(llm, reference):
    before = counter(llm, "stored_tokens")
    output = CASE.run(llm, n=3, temperature=1.0, seed=1)
    assert counter(llm, "stored_tokens") - before == 3 + 100 + 77 + 90
    assert len({tuple(completion.token_ids) for completion in output.outputs}) == 3
    while output.outputs:
        assert reference.error(output, CASE.spans) < 1e-3
        output.outputs.pop(0)


def test_the_log_maps_each_request(llm, log):
    CASE.run(llm, 32)
    assert last_plan(log).endswith(
        "prefix hit 0, spliced 55-123 155-200 237-295, recomputed 0-55 123-155 200-237 295-304"
    )
