"""Requests that wait, and what vLLM's scheduler makes of them. It is the real one, with no model."""

from unittest import mock

import pytest

from tests.spans.features.library import test_library
from tests.spans.features.library.test_library import GAP, Rig
from tests.spans.helpers import Case, doc, text
from vllm_patches.spans.engine.sources import Sources
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.hooks import support

configs = test_library.configs
DOCUMENTS = [doc(number, 40) for number in range(8)]


def test_a_request_without_room_is_not_planned_again_in_each_step_and_keeps_its_place(configs):
    rig = Rig(configs, blocks=61)
    first = rig.submit(text("long", 700), max_tokens=30)
    rig.step()
    waiting, behind = rig.submit(text(0, 5), *DOCUMENTS, text(1, 3)), rig.submit(text("short", 5))
    rig.step()
    with mock.patch.object(Sources, "lease", autospec=True, side_effect=Sources.lease) as lease:
        while not first.is_finished():
            assert list(rig.step().num_scheduled_tokens) == [first.request_id]
        assert lease.call_count == 0
        assert waiting.request_id in rig.step().num_scheduled_tokens
    rig.run()
    assert waiting.num_output_tokens == behind.num_output_tokens == 1


def test_a_page_of_the_listing_looks_at_its_own_documents_alone(configs, monkeypatch):
    class Unscanned(dict):
        __iter__ = items = keys = values = None

    monkeypatch.setattr("vllm_patches.spans.features.library.service.PAGE", 3)
    rig = Rig(configs)
    ids = sorted(rig.store(*DOCUMENTS))
    catalogue = rig.cache.features["library"].updater.catalogue
    catalogue.entries = Unscanned(catalogue.entries)
    assert [span["id"] for span in rig.library.page(None, ids[1])["data"]] == ids[2:5]


def test_vllms_estimate_of_the_waiting_prefill_leaves_out_stored_spans(configs):
    rig = Rig(configs)
    if not hasattr(rig.scheduler, "prefill_estimator"):
        pytest.skip("this release has no such estimate")
    rig.store(DOCUMENTS[0])
    request = rig.submit(text(0, 5), *DOCUMENTS[:2], text(1, 3))
    assert rig.scheduler.prefill_estimator.num_prefill_tokens(request) == 5 + GAP + 40 + 3


def test_a_request_with_kv_hints_runs_exactly_so_that_the_connector_sees_them(configs):
    from tests.spans.simulation import make_request

    hints = pytest.importorskip("vllm.v1.kv_hints")
    rig, case = Rig(configs, connector=True), Case.of(text(0, 5), *DOCUMENTS[:2], text(1, 3))
    request = make_request("hinted", case.tokens, case.markers)
    request.kv_hints, request.load = mock.create_autospec(hints.KvHintsEnvelope), (0, [], False)
    rig.simulation.expect(request, [], 0)
    rig.scheduler.add_request(request)
    rig.run()
    assert rig.simulation.counts["fallbacks:kv_hints"] == 1
    assert "hinted" in rig.scheduler.connector.heard_of


def test_layers_that_cannot_read_a_steps_own_kv_rule_splicing_out(configs):
    scheduler = Rig(configs).scheduler
    assert not list(support.in_scheduler(scheduler))
    scheduler.kv_cache_manager.coordinator.single_type_managers[0].same_step_hits = False
    assert [obstacle.reason for obstacle in support.in_scheduler(scheduler)] == [FallbackReason.MODEL]
