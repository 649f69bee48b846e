"""Spans under speculative decoding, on real engines with vLLM's own speculators."""

import contextlib
import functools
from unittest import mock

import pytest

from tests.spans.engine.test_scheduling import CROWD, preemptions
from tests.spans.features.audit.test_audit import ON as AUDIT
from tests.spans.features.audit.test_audit import audited, check_greedy, idle
from tests.spans.helpers import (
    Case,
    counter,
    difference,
    doc,
    engine,
    run_all,
    scheduler_of,
    text,
)
from vllm_patches.core.guards import release_of, vllm_version

METHODS = ("ngram", "suffix", "draft_model", "eagle", "eagle3", "mtp")
# With the anchor's one token, the source of B ends where a block does.
A, B, C = doc("a", 70), doc("b", 47), doc("c", 60)
CASE = Case.of(text(0, 23), A, text(1, 2), B, C, text(2, 21))
MOVED = Case.of(text(3, 9), C, B, A, text(4, 5))
SMALL = {"num_gpu_blocks_override": 200, "max_model_len": 256}


def usual_requests(llm):
    """Cold, warm and moved, probed, and a next turn that hits the blocks of generated tokens."""
    outputs = [case.run(llm, gap, max_tokens=6) for case, gap in ((CASE, 4), (MOVED, 0), (CASE, None))]
    turn = Case([*CASE.tokens, *outputs[0].outputs[0].token_ids, *text(5, 3)], CASE.spans)
    return [*outputs, turn.run(llm, 4)]


def preempted_requests(llm):
    """They run together, and are preempted once in their prompts and once after their first tokens."""
    core, latest = llm.llm_engine, {}
    for name, case in (("0", CASE), ("1", MOVED)):
        core.add_request(name, {"prompt_token_ids": case.tokens}, case.params(4, max_tokens=12))
    for is_far_enough in (lambda: True, lambda: latest):
        while not (latest.update((output.request_id, output) for output in core.step()) or is_far_enough()):
            pass
        assert llm.reset_prefix_cache(reset_running_requests=True)
    while core.has_unfinished_requests():
        latest.update((output.request_id, output) for output in core.step())
    return [latest["0"], latest["1"]]


@pytest.fixture(scope="module")
def without_speculation():
    @functools.cache
    def outputs(target):
        with engine(target, **SMALL) as llm:
            return usual_requests(llm), run_all(llm, [CASE, MOVED], 4, max_tokens=12)

    return outputs


def check_usual_requests(llm, expected):
    for found, wanted in zip(usual_requests(llm), expected, strict=True):
        assert difference(found, wanted) < 1e-4
        assert found.num_cached_tokens == wanted.num_cached_tokens
    assert total(llm, "draft_tokens") > 0 < counter(llm, "probed_tokens")
    assert counter(llm, "fallbacks") == counter(llm, "failed_probes") == 0


def total(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:spec_decode_num_{name}")


def acceptance(llm, case, **options):
    before = [total(llm, name) for name in ("accepted_tokens", "draft_tokens")]
    case.run(llm, 4, max_tokens=17, logprobs=None, **options)
    return (total(llm, "accepted_tokens") - before[0]) / (total(llm, "draft_tokens") - before[1])


def runner_of(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


def draft_caches(runner):
    """Each as [blocks, block size, heads, width]."""
    layers = runner.compilation_config.static_forward_context
    return [
        layers[name].kv_cache.transpose(1, 2) for name in sorted(runner.speculator.draft_attn_layer_names)
    ]


@contextlib.contextmanager
def stray_writes(llm):
    """Collects the (block, offset) pairs that the drafter changes, other than those of its batch's tokens and
    of the blocks that requests past their prompts hold."""
    runner, scheduler, found = runner_of(llm), scheduler_of(llm), set()
    propose, caches = runner.speculator.propose, draft_caches(runner)

    def watch(batch, attn_metadata, slot_mappings, hidden, aux_hidden, num_sampled, *args, **kwargs):
        name = min(runner.speculator.draft_attn_layer_names)
        allowed = {divmod(slot, 16) for slot in slot_mappings[name].tolist()}
        for row, start, count in zip(
            batch.req_ids, batch.seq_lens.tolist(), num_sampled.tolist(), strict=False
        ):
            if count and row in scheduler.requests:
                (table,) = scheduler.kv_cache_manager.get_block_ids(row)
                allowed |= {(table[p // 16], p % 16) for p in range(start, 16 * len(table))}
        before = [cache.clone() for cache in caches]
        drafts = propose(
            batch, attn_metadata, slot_mappings, hidden, aux_hidden, num_sampled, *args, **kwargs
        )
        for old, new in zip(before, caches, strict=True):
            found.update(set(map(tuple, (old != new).any(-1).any(-1).nonzero().tolist())) - allowed)
        return drafts

    with mock.patch.object(runner.speculator, "propose", watch):
        yield found


def draft_kv(llm, case, gap, **options):
    """The drafter's KV at each position of the prompt, as [layers, tokens, heads, width]."""
    import torch

    core = llm.llm_engine
    core.add_request("kept", {"prompt_token_ids": case.tokens, **options}, case.params(gap, max_tokens=30))
    while not core.step():
        pass
    scheduler = scheduler_of(llm)
    ((table,),) = map(scheduler.kv_cache_manager.get_block_ids, scheduler.requests)
    found = torch.stack([cache[table].flatten(0, 1) for cache in draft_caches(runner_of(llm))])
    core.abort_request(["kept"])
    idle(llm)
    return found[:, : len(case.tokens)]


class TestEachMethod:
    """With chunked prefill and asynchronous scheduling."""

    @pytest.fixture(scope="class", params=METHODS)
    @classmethod
    def started(cls, request, drafting, without_speculation):
        target, config = drafting(request.param)
        expected = without_speculation(target)
        options = SMALL | {"max_num_batched_tokens": 100, "async_scheduling": True}
        with engine(target, AUDIT, speculative_config=config, **options) as llm:
            yield llm, target, expected

    @pytest.fixture
    def llm(self, started):
        llm = started[0]
        idle(llm)
        assert llm.reset_prefix_cache(), "a block is still held"
        return llm

    def test_greedy_output_is_that_without_speculation(self, llm, started):
        check_usual_requests(llm, started[2][0])

    def test_so_is_that_of_preempted_requests(self, llm, started):
        before = preemptions(llm)
        assert max(map(difference, preempted_requests(llm), started[2][1])) < 1e-4
        assert preemptions(llm) >= before + 2

    def test_the_audit_judges_every_token_of_the_answer(self, llm, started):
        from tests.spans.reference import Reference

        check_greedy(llm, Reference(started[1], anchor=[1]), MOVED, 0, max_tokens=6)


class TestDraftersWithKV:
    """With synchronous scheduling."""

    @pytest.fixture(scope="class", params=["draft_model", "eagle"])
    @classmethod
    def llm(cls, request, drafting):
        target, config = drafting(request.param)
        options = SMALL | {"max_num_batched_tokens": 100, "async_scheduling": False}
        with engine(target, AUDIT, speculative_config=config, **options) as started:
            yield started

    def test_no_write_past_a_rows_end_reaches_a_source_a_spliced_slot_or_another_request(self, llm):
        before = audited()
        with stray_writes(llm) as found:
            # The first decodes beside the others, so that the drafter goes all the way in their steps.
            cases = [Case(text(6, 20), []), CASE, MOVED]
            params = [
                cases[0].params(max_tokens=14),
                CASE.params(max_tokens=2),
                MOVED.params(max_tokens=2),
            ]
            llm.generate([{"prompt_token_ids": case.tokens} for case in cases], params, use_tqdm=False)
            idle(llm)
        assert found == set()
        assert (audited() - before)["requests:greedy"] == 2

    def test_its_kv_is_stocks_where_the_prompt_is_exact_and_does_not_depend_on_chunks(self, llm):
        # A span right behind the anchor is spliced where its source was computed, so it is exact.
        case = Case.of([1], doc("d", 150), text(7, 9))
        stock = draft_kv(llm, Case(case.tokens, []), 0, cache_salt="stock")
        spliced = draft_kv(llm, case, 0, cache_salt="spliced")
        wrong = ((stock - spliced).abs().amax((0, 2, 3)) > 1e-3).nonzero().flatten().tolist()
        # EAGLE reads the next token, and a source cannot know the one after its last.
        assert wrong == ([150] if runner_of(llm).speculator.method == "eagle" else [])


def test_a_draft_model_equal_to_the_target_is_accepted_since_its_kv_is_spliced(drafting):
    from vllm_patches.spans.kv.layout import Layer

    target, config = drafting("draft_model")
    write = Layer.write
    with engine(target, speculative_config=config, async_scheduling=True, max_model_len=256) as llm:
        assert min(acceptance(llm, CASE), acceptance(llm, MOVED)) >= 0.9
        assert counter(llm, "hits") == 3
        with mock.patch.object(
            Layer, "write", lambda layer, *args: layer.name.startswith("draft_model") or write(layer, *args)
        ):
            assert acceptance(llm, CASE, salt="unspliced") < 0.5


@pytest.mark.matrix
def test_every_release_splices_or_names_the_method(drafting, log):
    from tests.spans.reference import Reference

    target, config = drafting("eagle")
    with engine(target, speculative_config=config, **SMALL) as llm:
        output, is_new_enough = CASE.run(llm, 4), release_of(vllm_version()) >= (0, 33)
        assert counter(llm, "fallbacks", reason="speculative_decoding") == (not is_new_enough)
    assert Reference(target, anchor=[1]).error(output, CASE.spans if is_new_enough else [], 4) < 1e-3
    assert is_new_enough or any("the method eagle needs vLLM 0.33" in line for line in log)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "deepseek-v3"])
def test_drafters_beside_sliding_windows_mixed_block_sizes_and_mla(tiny, tmp_path, name):
    from tests.spans.drafters import build_pair
    from tests.spans.reference import Reference

    target, config = build_pair(name, tiny, tmp_path)
    with engine(target, speculative_config=config, max_model_len=256) as llm:
        outputs = [case.run(llm, max_tokens=4) for case in (CASE, MOVED)]
        assert total(llm, "draft_tokens") > 0 == counter(llm, "fallbacks")
    for case, output in zip([CASE, MOVED], outputs, strict=True):
        assert Reference(target, anchor=[1]).error(output, case.spans) < 1e-3


def test_a_draft_models_kv_comes_back_from_ram_too(drafting):
    import torch

    from tests.spans.offloading import RAM, empty_the_pool

    target, config = drafting("draft_model")
    with engine(target, speculative_config=config, **SMALL, **RAM) as llm:
        CASE.run(llm, max_tokens=1)
        empty_the_pool(llm)
        with torch.inference_mode():
            for cache in draft_caches(runner_of(llm)):
                cache.zero_()
        assert acceptance(llm, MOVED) >= 0.9
        assert counter(llm, "tier_hits", tier="ram") == 3


def test_an_unsupported_method_runs_exactly_and_is_named(real_vllm, tmp_path, log):
    from tests.spans.drafters import build_with_mtp

    config = {"method": "mtp", "num_speculative_tokens": 2}
    with engine(build_with_mtp(tmp_path, num_modules=2), speculative_config=config) as llm:
        assert difference(CROWD[0].run(llm, 0, salt="marked"), CROWD[0].run(llm, marked=False)) < 1e-4
        assert counter(llm, "fallbacks", reason="speculative_decoding") == 1
    assert any("the method mtp is not supported with several MTP modules" in line for line in log)
