"""Each target is taken away in turn, as a new release of vLLM would. Only what needs it may step aside."""

import contextlib
import importlib
from unittest import mock

import pytest
import wrapt

import vllm_patches
from tests.spans.helpers import EFFORT, counter, engine, scheduler_of
from tests.spans.offloading import RAM
from tests.spans.test_query_aware import CASE, chosen_by
from vllm_patches.core import guards
from vllm_patches.core.install import layers_of
from vllm_patches.core.registry import registry
from vllm_patches.spans.hooks import targets

TARGETS = [target for target in targets.ALL if guards.is_declared_for(target, guards.vllm_version())]
PARTS = {target.part for target in TARGETS} - {""}


@pytest.fixture(scope="module", autouse=True)
def every_module(real_vllm):
    for target in TARGETS:
        importlib.import_module(target.module)


@contextlib.contextmanager
def renamed(*gone):
    """The patches cannot find these, although vLLM itself goes on using them."""
    resolve, names = wrapt.resolve_path, {str(target) for target in gone}

    def resolve_others(module, attribute):
        if f"{module.__name__}.{attribute}" in names:
            raise AttributeError(attribute)
        return resolve(module, attribute)

    vllm_patches.revert_all()
    try:
        with mock.patch.object(wrapt, "resolve_path", resolve_others):
            vllm_patches.apply_all()
            yield
    finally:
        vllm_patches.revert_all()
        vllm_patches.apply_all()


def status():
    return next(record for record in vllm_patches.status() if record.name == "span_cache")


def named(attribute):
    return next(target for target in TARGETS if target.attribute == attribute)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.part or 'core'}-{target.attribute}")
def test_only_the_parts_that_declare_it_step_aside_and_the_status_says_which(target):
    users = {other.part for other in TARGETS if str(other) == str(target)}
    with renamed(target):
        if not target.part:
            assert status().state == "unsupported"
            assert str(target) in status().reason
            assert layers_of("span_cache") == []
            return
        assert status().state == "applied"
        assert f"without {target.part}: {target} does not exist" in status().reason
        assert {part for part in PARTS if registry.why_without("span_cache", part)} == users
        in_place = [layer.target for layer in layers_of("span_cache")]
        others = [one for one in TARGETS if one.part not in users and not one.on_objects]
        assert sorted(map(str, in_place)) == sorted(map(str, others))


def test_without_every_target_but_the_cores_documents_are_still_reused(tiny, reference):
    # The token indices of these tests are one of the APIs, and its part has to stay.
    gone = [target for target in TARGETS if target.part not in ("", "completions")]
    # The policy's arguments are gone too, so it is given as they would pass it on.
    policy = {"span_cache_gap_policy": {"config": {"effort": EFFORT}}}
    with renamed(*gone), engine(tiny("llama"), additional_config=policy) as llm:
        assert set(scheduler_of(llm).span_cache.features) == {"rollout"}
        CASE.run(llm, salt="stored")
        moved = type(CASE)([9, *CASE.tokens[1:]], CASE.spans)
        output = moved.run(llm, salt="stored")
    assert output.num_cached_tokens == 267 - len(chosen_by(reference, moved)) > 150
    assert reference.error(output, moved.spans, chosen_by(reference, moved)) < 1e-3


def test_token_indices_that_nothing_follows_through_truncation_run_exactly(tiny, reference):
    with renamed(named("BaseRenderer.render_cmpl")), engine(tiny("llama")) as llm:
        assert reference.error(CASE.run(llm), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="incompatible_vllm") == 1


def test_an_engine_that_needs_the_part_runs_exactly_and_says_why(tiny, reference, log):
    with renamed(named("Scheduler._connector_finished")), engine(tiny("llama"), **RAM) as llm:
        assert reference.error(CASE.run(llm), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="configuration") == 1
    assert any(
        "a KV connector is not supported here" in line and "_connector_finished" in line for line in log
    )


def test_a_feature_that_was_asked_for_says_that_it_has_no_effect(tiny, log):
    with renamed(named("Scheduler.has_requests")), engine(tiny("llama"), {"VLLM_V1_SPANS_AUDIT": "1"}) as llm:
        CASE.run(llm)
        assert (counter(llm, "misses"), counter(llm, "fallbacks")) == (3, 0)
    assert any("VLLM_V1_SPANS_AUDIT has no effect, since it needs background_jobs" in line for line in log)


def test_wraps_on_live_objects_are_undone_and_put_back(tiny):
    with engine(tiny("llama"), {"VLLM_V1_SPANS_AUDIT": "1"}, **RAM) as llm:
        scheduler, (runner,) = scheduler_of(llm), llm.collective_rpc(lambda worker: worker.model_runner)
        holders = [scheduler, scheduler.connector, scheduler.kv_cache_manager.block_pool, runner]
        methods = {target.attribute.rpartition(".")[2] for target in TARGETS if target.on_objects}

        def wrapped():
            return [methods & vars(holder).keys() for holder in holders]

        before = wrapped()
        assert all(before)
        vllm_patches.revert_all()
        assert not any(wrapped())
        vllm_patches.apply_all()
        assert wrapped() == before
