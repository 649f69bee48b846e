"""VLLM_V1_SPANS_SHARE on real engines: the same results as copying, from one copy of each span."""

import contextlib
from unittest import mock

import pytest

from tests.spans.helpers import (
    Case,
    counter,
    difference,
    doc,
    engine,
    feature,
    passes,
    run_all,
    scheduler_of,
    text,
)
from tests.spans.offloading import RAM, empty_the_pool, run_counting
from tests.spans.reference import Reference
from tests.spans.test_query_aware import DEBUG, check

SHARE = {"VLLM_V1_SPANS_SHARE": "1"}
WATCHED = {"worker_extension_cls": "tests.spans.features.sharing.source_watch.SourceWatch"}
A, B, C = doc("a", 150), doc("b", 131), doc("c", 200)
CASE = Case.of(text(0, 23), A, text(1, 2), B, C, text(2, 21))
MOVED = Case.of(text(3, 9), C, B, A, text(4, 5))


@contextlib.contextmanager
def sharing_engine(model, env=None, **options):
    """It fails unless blocks were shared, and none of them changed meanwhile."""
    with engine(model, SHARE | (env or {}), **WATCHED, **options) as llm:
        llm.collective_rpc("watch_sources")
        yield llm
        for counts in llm.collective_rpc("watched_sources"):
            assert counts["checked"] > 0 == counts["written"]


def copying(llm):
    return mock.patch.object(feature(scheduler_of(llm), "sharing"), "placement", None)


def peak_blocks(llm, cases, gap):
    core, pool, fewest_free = llm.llm_engine, scheduler_of(llm).kv_cache_manager.block_pool, []
    for n, case in enumerate(cases):
        core.add_request(str(n), {"prompt_token_ids": case.tokens}, case.params(gap, max_tokens=8))
    while core.has_unfinished_requests():
        core.step()
        fewest_free.append(pool.get_num_free_blocks())
    return pool.num_gpu_blocks - 1 - min(fewest_free)


def why_it_copies(llm, log):
    assert feature(scheduler_of(llm), "sharing").placement is None
    (line,) = (line for line in log if "spans are copied although VLLM_V1_SPANS_SHARE is set" in line)
    return line


class TestOneEngine:
    pytestmark = pytest.mark.matrix

    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, tiny):
        with sharing_engine(tiny("llama"), DEBUG) as llm:
            yield llm

    @pytest.fixture
    def llm(self, started):
        assert started.reset_prefix_cache(), "a block is still held"
        return started

    @pytest.mark.parametrize("gap", [0, 5, 32])
    def test_at_every_alignment_it_equals_copying_and_the_reference(self, llm, reference, gap):
        cases = [Case.of(text(n, 1 + n), A, B, text(2, 4)) for n in range(16)]
        shared = run_all(llm, cases, gap)
        with copying(llm):
            copied = run_all(llm, cases, gap)
        assert max(map(difference, shared, copied)) < 1e-3
        assert max(reference.error(shared[n], cases[n].spans, gap) for n in (0, 7, 15)) < 1e-3

    def test_after_a_failed_probe_the_request_is_exact(self, llm, reference, monkeypatch):
        monkeypatch.setattr("vllm_patches.spans.hooks.worker.probe.Scorer.find_questions", lambda *_: None)
        assert reference.error(CASE.run(llm), [], 0) < 1e-3

    def test_the_same_span_twice_in_a_prompt_is_read_at_both_places(self, llm, reference):
        case = Case.of(text(0, 7), C, text(1, 3), C, text(2, 9))
        assert reference.error(case.run(llm, 32, max_tokens=20), case.spans, 32) < 1e-3

    def test_a_probe_repairs_what_the_reference_attends_to_and_then_equals_it_and_copying(
        self, llm, reference, log
    ):
        shared = check(llm, reference, log, CASE, max_tokens=20)
        assert difference(shared, CASE.run(llm, max_tokens=20)) < 1e-3, "with the remembered gaps"
        with copying(llm):
            copied = CASE.run(llm, salt="copies", max_tokens=20)
        assert difference(shared, copied) < 1e-3

    def test_a_later_rotate_computes_only_what_is_new(self, llm, reference):
        answer = CASE.run(llm, 32, max_tokens=20).outputs[0].token_ids
        later = Case([*CASE.tokens, *answer, *text(5, 10)], CASE.spans)
        with passes(llm) as seen:
            output = later.run(llm, 32, max_tokens=1)
        assert reference.error(output, later.spans, 32) < 1e-3
        assert sum(map(len, seen)) <= 10 + 16

    def test_prompts_that_end_a_span_at_different_places_do_not_read_each_others_leftovers(
        self, llm, reference
    ):
        for length in range(1, 17):
            # The last token of a prompt is computed, so the first has one spliced token fewer.
            Case.of(text(0, length), A).run(llm, 0, max_tokens=1)
            case = Case.of(text(0, length), A, text(1, 3))
            assert reference.error(case.run(llm, 0, max_tokens=1), case.spans, 0) < 1e-3

    def test_requests_without_spans_beside_them_stay_exact(self, llm, reference):
        params = [CASE.params(), CASE.params(marked=False), MOVED.params()]
        prompts = [{"prompt_token_ids": case.tokens} for case in (CASE, CASE, MOVED)]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert max(map(reference.error, outputs, (CASE.spans, [], MOVED.spans), (None, 0, None))) < 1e-3

    def test_it_takes_far_fewer_blocks_and_counts_as_copying_does(self, llm):
        cases, found = [Case.of(text(n, 5), A, B, C, text(n, 3)) for n in range(12)], []
        for mode in (contextlib.nullcontext(), copying(llm)):
            llm.reset_prefix_cache()
            before = counter(llm, "hits"), counter(llm, "reused_tokens")
            with mode:
                blocks = peak_blocks(llm, cases, 0)
            found.append(
                (blocks, counter(llm, "hits") - before[0], counter(llm, "reused_tokens") - before[1])
            )
        assert found[0][0] < found[1][0] / 3
        assert found[0][1:] == found[1][1:]


def test_in_a_small_pool_preempted_and_outgrown_requests_get_the_same_results(tiny, reference, log):
    options = {"num_gpu_blocks_override": 48, "max_model_len": 740, "max_num_batched_tokens": 200}
    with sharing_engine(tiny("llama"), DEBUG, async_scheduling=True, **options) as llm:
        cases = [Case.of(text(n, 3 + n), A, B, text(n, 9)) for n in range(4)]
        for output, case in zip(run_all(llm, cases, 4, max_tokens=70), cases, strict=True):
            assert reference.error(output, case.spans, 4) < 1e-3
        assert sum(one.value for one in llm.get_metrics() if one.name == "vllm:num_preemptions") > 0
        check(llm, reference, log, cases[0])

        # Its prompt and a stored copy of its span would not fit together.
        large = Case.of(text(0, 5), doc("large", 600), text(1, 9))
        assert reference.error(large.run(llm, 4), large.spans, 4) < 1e-3
        assert counter(llm, "fallbacks") == 0
        assert not any("copies its spans" in line for line in log)

        # With gaps this long, its own blocks and all its sources fit at first, but not to the end.
        growing = Case.of(text(0, 5), A, B, C, text(1, 9))
        assert reference.error(growing.run(llm, 40, max_tokens=120), growing.spans, 40) < 1e-3
        assert sum("copies its spans, since the KV cache cannot hold" in line for line in log) == 1
        assert llm.reset_prefix_cache(), "a block is still held"


@pytest.mark.parametrize("name", ["glm4", "smollm3"], ids=["interleaved and partial", "a layer without RoPE"])
def test_other_rotary_styles_equal_the_reference(tiny, name):
    with sharing_engine(tiny(name)) as llm:
        output = CASE.run(llm)
    assert Reference(tiny(name), anchor=[1]).error(output, CASE.spans) < 1e-3


def test_with_bfloat16_and_an_fp8_cache_it_is_about_as_near_the_reference_as_copying(tiny, reference):
    with sharing_engine(tiny("llama"), dtype="bfloat16", kv_cache_dtype="fp8") as llm:
        cases = [Case.of(text(n, 3 + n), A, B, text(n, 9)) for n in range(6)]
        errors = []
        for mode in (contextlib.nullcontext(), copying(llm)):
            with mode:
                outputs = run_all(llm, cases)
            errors.append(sum(map(reference.error, outputs, (case.spans for case in cases), [4] * 6)))
    assert errors[0] < 1.5 * errors[1]


def test_drafts_from_ngrams_are_verified_over_shared_blocks(tiny, reference):
    speculation = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_max": 2,
        "prompt_lookup_min": 1,
    }
    with sharing_engine(tiny("llama"), speculative_config=speculation) as llm:
        assert reference.error(CASE.run(llm, max_tokens=12), CASE.spans) < 1e-3
        assert sum(one.value for one in llm.get_metrics() if one.name == "vllm:spec_decode_num_drafts") > 0


def test_spans_that_come_back_from_ram_are_shared(tiny, reference, log):
    with sharing_engine(tiny("llama"), DEBUG, async_scheduling=True, **RAM) as llm:
        CASE.run(llm)
        empty_the_pool(llm)
        output, places = run_counting(llm, MOVED)
        assert places == {"ram": 3}
        assert reference.error(output, MOVED.spans) < 1e-3
        empty_the_pool(llm)
        check(llm, reference, log, CASE)


def test_under_mrope_text_is_shared_and_a_request_with_an_image_is_copied(real_vllm, tmp_path, log):
    from tests.spans.models.media import test_vision
    from tests.tiny_vision_models import build, picture

    with sharing_engine(build("qwen2.5-vl", tmp_path), **test_vision.OPTIONS) as llm:
        reference = test_vision.reference_for(llm)
        assert reference.seeing().error(CASE.run(llm, 8), CASE.spans, 8) < 1e-3
        case = test_vision.WithImages.of(picture(1), A, picture(2, 32, 64), B, text(2, 9))
        output = case.run(llm, 8)
        assert case.error(reference, output, 8) < 1e-3
        assert output.num_cached_tokens > 200
    assert sum("copies its spans, since it has images" in line for line in log) == 1


def test_the_watch_on_sources_sees_a_write(tiny, monkeypatch):
    from vllm_patches.spans.features.sharing.layout import Arrangement
    from vllm_patches.spans.messages import Copy

    def into_a_shared_block(self, source, position=0):
        return [Copy(self.shared.first * 16, self.shared.first * 16 + 1, 2, source)]

    with engine(tiny("llama"), SHARE, **WATCHED) as llm:
        llm.collective_rpc("watch_sources")
        monkeypatch.setattr(Arrangement, "copies", into_a_shared_block)
        CASE.run(llm)
        assert llm.collective_rpc("watched_sources")[0]["written"] > 0


def test_two_workers_share(tiny, reference, log):
    with sharing_engine(tiny("llama"), DEBUG, tensor_parallel_size=2, async_scheduling=True) as llm:
        assert reference.error(MOVED.run(llm, 32), MOVED.spans, 32) < 1e-3
        check(llm, reference, log, CASE)


def test_the_gpu_backend_runs_a_model_under_the_interpreter(tiny, reference, monkeypatch):
    """Its kernel is ours, and the one that the self-check compares it with is vLLM's."""
    from vllm_patches.spans.features.sharing.attention import SharedAttention
    from vllm_patches.spans.features.sharing.attention_cpu import SharedTorchAttentionBackend

    monkeypatch.setattr(SharedTorchAttentionBackend, "get_impl_cls", staticmethod(lambda: SharedAttention))
    monkeypatch.setattr("vllm_patches.spans.features.sharing.triton_attention._NUM_SPLITS", 2)
    # vLLM asks before it writes the cache.
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (9, 0))
    case = Case.of(text(0, 7), doc(1, 50), text(1, 3))
    with sharing_engine(tiny("llama")) as llm:
        assert reference.error(case.run(llm, 2, max_tokens=2), case.spans, 2) < 1e-3


def test_if_the_self_check_fails_spans_are_copied_and_the_log_says_why(tiny, reference, log, monkeypatch):
    monkeypatch.setattr("vllm_patches.spans.features.sharing.shifts.Rotation.set", lambda self, rope: None)
    with engine(tiny("llama"), SHARE) as llm:
        assert "differs from attention over a copy" in why_it_copies(llm, log)
        assert reference.error(CASE.run(llm), CASE.spans) < 1e-3


def test_if_the_kernel_fails_before_graphs_are_captured_it_is_never_called_again(
    tiny, reference, log, monkeypatch
):
    broken = mock.Mock(side_effect=RuntimeError("out of registers"))
    monkeypatch.setattr("vllm_patches.spans.features.sharing.attention_cpu.rotate_shared_keys", broken)
    with engine(tiny("llama"), SHARE) as llm:
        assert "out of registers" in why_it_copies(llm, log)
        assert reference.error(CASE.run(llm), CASE.spans) < 1e-3
    assert broken.call_count == 1


def test_with_sliding_windows_spans_are_copied_on_the_usual_backend(tiny, log):
    with engine(tiny("gemma3"), SHARE) as llm:
        assert "sliding windows" in why_it_copies(llm, log)
        assert llm.llm_engine.vllm_config.attention_config.backend is None
        CASE.run(llm)
        assert MOVED.run(llm).num_cached_tokens > 300


@pytest.mark.parametrize(
    ("name", "options", "env", "problem"),
    [
        ("llama", {}, SHARE, None),
        ("llama", {}, {}, None),
        ("deepseek-v3", {}, SHARE, "latent attention"),
        ("llama4", {}, SHARE, "sliding windows"),
        ("llama", {"attention_backend": "TRITON_ATTN"}, SHARE, "has been chosen"),
    ],
)
def test_the_backend_is_replaced_only_if_asked_for_and_of_use(tiny, monkeypatch, name, options, env, problem):
    from vllm import EngineArgs

    from vllm_patches.spans.features.sharing import backend as shared_backend

    for variable, value in env.items():
        monkeypatch.setenv(variable, value)
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()):
        config = EngineArgs(
            tiny(name), skip_tokenizer_init=True, enforce_eager=True, **options
        ).create_engine_config()
    backend, problems = config.attention_config.backend, list(shared_backend.problems_in_config(config))
    assert (backend is not None and backend.name == "CUSTOM") == bool(env and not problem)
    assert [problem in one for one in problems] == [True] * bool(problem)


def test_after_a_weight_update_new_requests_get_a_fresh_engines_result(tiny, tmp_path):
    from tests.spans.features.offloading.test_files import copy_of, retrain

    model = copy_of(tiny("qwen3"), tmp_path)
    with engine(model, SHARE | DEBUG) as llm:
        core = llm.llm_engine
        # One request holds the old spans, and another has yet to compute the rest of its own.
        core.add_request("old", {"prompt_token_ids": CASE.tokens}, CASE.params(max_tokens=40))
        for _ in range(4):
            core.step()
        longer = Case.of(text(5, 7), doc("d", 900), A, doc("e", 900), text(6, 5))
        core.add_request("begun", {"prompt_token_ids": longer.tokens}, longer.params())
        core.step()
        retrain(model, 0.05)
        llm.collective_rpc("reload_weights")
        core.add_request("new", {"prompt_token_ids": MOVED.tokens}, MOVED.params())
        ended = {}
        while core.has_unfinished_requests():
            ended |= {output.request_id: output for output in core.step() if output.finished}
        later = Case.of(text(7, 5), B, A, C, text(8, 5))
        outputs = [ended["new"], later.run(llm), ended["begun"]]
        assert llm.reset_prefix_cache(), "a block is still held"
    reference = Reference(model, [1])
    assert reference.error(outputs[0], MOVED.spans) < 1e-3
    assert reference.error(outputs[1], later.spans) < 1e-3
    assert len(outputs[2].outputs[0].token_ids) == 3
