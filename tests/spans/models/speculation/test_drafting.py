"""Corners of speculative decoding, on vLLM's real scheduler without a model."""

import copy

import pytest

from tests.spans.engine.test_simulated import run
from tests.spans.helpers import Case, Doc, doc, text
from vllm_patches.spans.hooks import support


def start(configs, blocks, **options):
    from tests.spans.models.speculation.simulation import DraftingSimulation
    from tests.spans.simulation import make_scheduler

    return DraftingSimulation(make_scheduler(*configs, blocks, **options))


def request_for(simulation, name, case, max_tokens=3):
    from tests.spans.simulation import make_request

    extra_args = case.markers | {"gap_length": 0} if case.spans else None
    return simulation.adopt(make_request(name, case.tokens, extra_args, max_tokens))


@pytest.mark.parametrize(("question", "num_fallbacks"), [(12, 0), (14, 1)])
def test_the_room_for_a_prompt_includes_its_lookahead_slots(drafting_configs, question, num_fallbacks):
    # 6 blocks for a prompt of up to 93 tokens and 3 drafts, 5 for the source, and vLLM's null block.
    simulation = start(drafting_configs("draft_model"), 12)
    case = Case.of(text(0, 20), doc(1, 60), text(2, question))
    request = request_for(simulation, "tight", case)
    simulation.expect(request, [] if num_fallbacks else case.spans, 0)
    run(simulation, request)
    assert simulation.counts["fallbacks:no_room"] == num_fallbacks


# Prompts that depend on `seed` from the first token of a block on: of their source, or of their own.
FORKS = {
    "source": lambda seed: Case.of(text(0, 5), Doc(text(1, 28) + text(seed, 30)), text(2, 4)),
    "request": lambda seed: Case.of(text(0, 5), doc(1, 47), text(2, 12), text(seed, 9)),
}


@pytest.mark.parametrize("fork", FORKS)
def test_under_eagle_a_block_is_shared_only_if_the_token_after_it_is_the_same_too(drafting_configs, fork):
    simulation = start(drafting_configs("eagle"), 60)
    for name in ("one", "other"):
        case = FORKS[fork](name)
        request = request_for(simulation, name, case)
        simulation.expect(request, case.spans, 0)
        run(simulation, request)
    assert simulation.counts["misses"] == (2 if fork == "source" else 1)


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("fails_at", [None, 100])
def test_a_load_with_holes_that_leaves_one_token(drafting_configs, is_async, fails_at):
    simulation = start(drafting_configs("draft_model"), 40, connector=True)
    request = request_for(simulation, "loaded", Case(text(0, 193), []), max_tokens=8)
    request.load, request.fails_at = (192, [(20, 37), (90, 96)], is_async), fails_at
    simulation.expect(request, [], None)
    run(simulation, request)
    assert simulation.counts["recomputed_tokens"] > 0


@pytest.mark.parametrize(
    ("change", "explanation"),
    [
        ({"method": "dflash"}, "the method dflash is not supported; use one of ngram"),
        ({"custom_method": "vendors"}, "the method vendors is not supported"),
        ({"parallel_drafting": True}, "the method eagle is not supported with parallel drafting"),
    ],
)
def test_a_method_that_is_not_supported_is_named(drafting_configs, change, explanation):
    config = copy.copy(drafting_configs("eagle")[0])
    assert not list(support.in_config(config))
    config.speculative_config = copy.copy(config.speculative_config)
    vars(config.speculative_config).update(change)
    (obstacle,) = support.in_config(config)
    assert obstacle.reason.label == "speculative_decoding"
    assert explanation in obstacle.explanation
