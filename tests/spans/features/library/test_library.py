"""Loading, pinning, listing and removing documents, on vLLM's real scheduler with no model."""

import itertools
from collections import Counter
from unittest import mock

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

from tests.spans.engine import test_state_machine as requests_alone
from tests.spans.helpers import Case, Doc, doc, engine, environment, scheduler_of, text
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.features.library import preloader, updater
from vllm_patches.spans.features.library import service as library
from vllm_patches.spans.features.library.calls import Refusal

# With the 4 tokens of the anchor that are not shared, each takes 4 blocks.
A, B, C = (doc(name, 60) for name in "ABC")
GAP = 4


@pytest.fixture(scope="module")
def configs(tiny):
    with engine(tiny("llama"), max_model_len=1024) as llm:
        found = scheduler_of(llm).vllm_config, scheduler_of(llm).kv_cache_config
    with environment(VLLM_V1_SPANS_ROUTES="1"):
        yield found


class Rig:
    """The simulation checks every token that a request gives against the KV that it should have read."""

    def __init__(self, configs, blocks=41, **options):
        from tests.spans.simulation import Simulation, make_scheduler

        self.scheduler = make_scheduler(*configs, blocks, **options)
        self.simulation, self.cache = Simulation(self.scheduler), self.scheduler.span_cache
        self.simulation.salts[None] = None
        self.library = self.cache.features["library"].library
        self._names = map(str, itertools.count())

    @property
    def num_free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def step(self):
        self.simulation.schedule()
        output = self.simulation.in_flight[0][0]
        self.simulation.deliver()
        return output

    def run(self):
        steps = []
        while self.scheduler.has_requests():
            assert len(steps) < 2000, "the engine never comes to rest"
            steps.append(self.step())
        return steps

    def begin(self, *documents, pin=False):
        self.library.begin(name := next(self._names), documents, None, pin)
        return name, self.library.load(name)

    def store(self, *documents, pin=False):
        name, loaded = self.begin(*documents, pin=pin)
        self.run()
        assert loaded.done()
        return [span["id"] for span in self.library.end(name, True)]

    def listed(self, salt=None):
        return {span["id"]: span for span in self.library.page(salt, "")["data"]}

    def submit(self, *parts, max_tokens=1, salt=None):
        from tests.spans.simulation import make_request

        case = Case.of(*parts)
        extra = case.markers | {"gap_length": GAP} if case.spans else None
        request = make_request(next(self._names), case.tokens, extra, max_tokens, cache_salt=salt)
        self.simulation.expect(request, case.spans, GAP)
        self.scheduler.add_request(request)
        return request

    def ask(self, *parts, **options):
        """How many tokens the engine computed."""
        request = self.submit(*parts, **options)
        steps = self.run()
        assert request.num_output_tokens == request.max_tokens
        return sum(step.total_num_scheduled_tokens for step in steps)

    def is_hit(self, document):
        return self.ask(text(next(self._names), 5), document, text(0, 3)) == 5 + GAP + 3

    def fill_the_pool(self):
        for _ in range(12):
            self.ask(text(next(self._names), 100))

    def count(self, name):
        return (self.simulation.counts + self.cache.stats.counts)[name]


def test_the_first_request_for_a_loaded_document_is_a_hit(configs):
    rig = Rig(configs)
    first, second, again = rig.store(A, B, A)
    assert first == again != second
    assert rig.count("stored_tokens") == 16 + 2 * 64
    assert [rig.is_hit(one) for one in (A, A, B, C)] == [True, True, True, False]
    span = rig.listed()[first]
    assert span == span | {"id": first, "tokens": 60, "place": ["gpu"], "pinned": False, "hits": 2}
    assert rig.listed()[second]["last_used"] > span["last_used"] > 0


def test_documents_that_requests_stored_are_listed_under_their_salt_only(configs):
    rig = Rig(configs)
    for salt in (None, "ours", "theirs"):
        rig.ask(text(0, 5), A, text(1, 3), salt=salt)
    found = [list(rig.listed(salt)) for salt in (None, "ours", "theirs", "nobody's")]
    assert list(map(len, found)) == [1, 1, 1, 0]
    assert len({ids[0] for ids in found[:3]}) == 3
    assert rig.store(A) == found[0]


def test_an_evicted_document_is_counted_and_no_longer_listed_but_a_pinned_one_stays(configs):
    rig = Rig(configs)
    (pinned,) = rig.store(A, pin=True)
    rig.store(B, C)
    assert (len(rig.listed()), rig.count("evictions")) == (3, 0)
    rig.fill_the_pool()
    assert (list(rig.listed()), rig.count("evictions")) == ([pinned], 2)
    assert [rig.is_hit(one) for one in (A, B)] == [True, False]


def test_a_call_beyond_the_cap_stores_and_pins_nothing(configs):
    rig = Rig(configs)
    pinned = rig.store(*(doc(n, 60) for n in range(4)), pin=True)
    with pytest.raises(Refusal, match=r"may take 20 blocks.*take 16.*need 8 more") as refusal:
        rig.store(A, B, pin=True)
    assert refusal.value.status == 409
    assert (rig.run(), sorted(rig.listed()), rig.num_free_blocks) == ([], sorted(pinned), 40 - 16)
    # What is pinned already does not count twice.
    rig.store(A, A, doc(0, 60), pin=True)
    assert rig.num_free_blocks == 20


def test_a_call_that_fails_undoes_its_own_pins_and_no_others(configs):
    rig = Rig(configs)
    (kept,) = rig.store(A, pin=True)
    (failing, _), (other, _) = rig.begin(A, B, C, pin=True), rig.begin(B, pin=True)
    rig.run()
    rig.library.end(failing, False)
    (shared,) = rig.library.end(other, True)
    assert {key for key, span in rig.listed().items() if span["pinned"]} == {kept, shared["id"]}
    assert rig.num_free_blocks == 40 - 8


def test_a_document_that_no_request_could_splice_is_refused(configs):
    with pytest.raises(Refusal, match=r"documents\[1\] has 330 tokens.*cannot hold"):
        Rig(configs).store(A, doc(0, 330))


@pytest.mark.parametrize(
    ("parts", "max_tokens"),
    [([text(0, 640)], 1), ([text(0, 100)], 540), ([text(0, 30), doc(0, 280), text(1, 9)], 1)],
    ids=["long prompt", "long answer", "long span"],
)
def test_promise_7_a_request_that_needs_the_pinned_blocks_is_served_and_the_pins_come_back(
    configs, parts, max_tokens
):
    rig = Rig(configs)
    documents = [doc(n, 60) for n in range(1, 6)]
    rig.store(*documents, pin=True)
    rig.ask(*parts, max_tokens=max_tokens)
    assert rig.count("evictions") >= 5
    assert rig.num_free_blocks == 20
    assert all(map(rig.is_hit, documents))


def test_requests_that_fit_beside_the_pins_wait_for_each_other_and_leave_the_pins_alone(configs):
    rig = Rig(configs)
    rig.store(*(doc(n, 60) for n in range(5)), pin=True)
    requests = [rig.submit(text(f"long {n}", 200), max_tokens=40) for n in range(4)]
    rig.run()
    assert ([one.num_output_tokens for one in requests], rig.count("evictions")) == ([40] * 4, 0)


def test_pins_do_not_stop_a_reset_and_are_computed_again_once_a_request_comes(configs):
    rig = Rig(configs)
    (pinned,) = rig.store(A, pin=True)
    rig.store(B)
    assert rig.scheduler.reset_prefix_cache()
    assert not any(step.total_num_scheduled_tokens for step in rig.run())
    assert [(key, span["place"]) for key, span in rig.listed().items()] == [(pinned, [])]
    rig.ask(text(0, 5))
    assert (rig.listed()[pinned]["place"], rig.num_free_blocks, rig.count("evictions")) == (["gpu"], 36, 0)
    assert rig.is_hit(A)


def test_a_reset_that_running_requests_stop_leaves_the_pins_in_place(configs):
    rig = Rig(configs)
    rig.store(A, pin=True)
    rig.submit(text(0, 5), max_tokens=5)
    rig.step()
    assert not rig.scheduler.reset_prefix_cache()
    rig.fill_the_pool()
    assert (rig.count("stored_tokens"), rig.num_free_blocks) == (16 + 64, 36)


def test_an_engine_that_steps_aside_lets_its_pins_go_and_answers_a_waiting_call_with_the_reason(configs):
    rig = Rig(configs, max_num_batched_tokens=32)
    rig.store(A, pin=True)
    _, loaded = rig.begin(B, pin=True)
    rig.step()
    rig.cache.step_aside(FallbackReason.WRAPPER_LOST)
    rig.run()
    status, message = loaded.result(timeout=0)["refusal"]
    assert (status, "(wrapper_lost)" in message, rig.num_free_blocks) == (501, True, 40)


def test_loading_delays_no_request_by_a_step_and_is_not_counted_as_one(configs):
    def serve(is_loading):
        rig = Rig(configs, max_num_batched_tokens=256)
        if is_loading:
            rig.begin(*(doc(n, 250) for n in range(5)))
            rig.step()
        for n in range(3):
            rig.submit(text(n, 190), max_tokens=12)
        given, extra = [], []
        while rig.scheduler.requests:
            tokens = rig.step().num_scheduled_tokens
            given.append([count for name, count in tokens.items() if name.isdigit()])
            extra.append(sum(tokens.values()) - sum(given[-1]))
            assert rig.scheduler.get_request_counts()[0] <= 3
        return given, max(extra), rig

    alone, _, _ = serve(is_loading=False)
    beside_loads, most_extra_tokens, rig = serve(is_loading=True)
    assert beside_loads == alone
    assert most_extra_tokens <= preloader.BUSY_CHUNK
    assert rig.library.preloader, "the loads ended before the requests came"
    rig.run()
    assert not rig.library.preloader


def test_a_load_uses_what_a_running_request_leaves_of_a_step(configs):
    rig = Rig(configs)
    rig.submit(text(0, 5), max_tokens=30)
    rig.step()
    _, loaded = rig.begin(doc(0, 280))
    assert [rig.step().total_num_scheduled_tokens for _ in range(4)] == [129, 129, 45, 1]
    assert loaded.done()


@pytest.mark.parametrize("options", [{}, {"max_num_seqs": 2}], ids=["no blocks", "no rows"])
def test_a_load_gets_its_turn_on_an_engine_that_is_always_full(configs, options):
    rig = Rig(configs, **options)
    requests = [rig.submit(text(n, 130), max_tokens=9 + n % 5) for n in range(80)]
    rig.step()
    _, loaded = rig.begin(doc(0, 200))
    for _ in range(preloader.MAX_STALLED_STEPS):
        rig.step()
    assert not rig.count("stored_tokens")
    for _ in range(20):
        rig.step()
    assert loaded.done()
    assert rig.scheduler.get_request_counts()[1] > 10
    assert not any(one.num_preemptions for one in requests)


def test_blocks_that_a_job_frees_in_a_step_without_work_come_back(configs):
    rig, held = Rig(configs, connector=True, async_scheduling=True), [[]]
    assert rig.scheduler.defer_block_free
    pool = rig.cache.admission.pool
    pool.extend(held, 3)
    rig.cache.background.add(mock.Mock(wakes_other_ranks=False, work=lambda *_: pool.free(held)))
    rig.step()
    assert rig.num_free_blocks == 40


def test_removal_drops_the_source_and_the_blocks_that_requests_made_of_it(configs):
    rig = Rig(configs)
    first, second = rig.store(A, B, pin=True)
    parts = text(0, 12), A, text(1, 8), B, text(2, 21)
    rig.ask(*parts)
    assert rig.ask(*parts) == 1
    assert rig.library.remove(second) == {"removed_from": ["gpu"], "left_in": [], "in_use": 0}
    assert (list(rig.listed()), rig.num_free_blocks, rig.count("evictions")) == ([first], 36, 0)
    assert rig.library.remove(second) is None
    # What comes before the document is still a prefix hit.
    assert rig.ask(*parts) == 64 + GAP + 21


def test_removal_keeps_the_blocks_of_a_document_that_begins_alike(configs):
    rig = Rig(configs)
    revised = Doc(A[:40] + B[:20])
    (old,), (new,) = rig.store(A), rig.store(revised)
    rig.library.remove(old)
    assert list(rig.listed()) == [new]
    assert [rig.is_hit(one) for one in (revised, A)] == [True, False]


def test_a_document_in_use_is_removed_when_its_requests_have_ended_as_they_should(configs):
    rig = Rig(configs, max_num_batched_tokens=32)
    (span_id,) = rig.store(A, pin=True)
    parts = text(0, 40), A, text(1, 12)
    request = rig.submit(*parts, max_tokens=20)
    rig.step()
    assert rig.library.remove(span_id) == {"removed_from": [], "left_in": ["gpu"], "in_use": 1}
    assert rig.listed() == {}
    rig.run()
    assert (request.num_output_tokens, rig.listed(), rig.num_free_blocks) == (20, {}, 40)
    assert rig.ask(*parts) == (40 - 32) + 64 + GAP + 12


def test_a_removal_waits_for_a_lease_that_no_request_owns_as_of_a_copy_from_ram(configs):
    rig = Rig(configs)
    (span_id,) = rig.store(A)
    sources, found = rig.cache.planner.sources, rig.cache.features["library"].updater
    document = found.catalogue.entries[span_id].document
    source = sources.lease(document)
    assert rig.library.remove(span_id) == {"removed_from": [], "left_in": ["gpu"], "in_use": 0}
    rig.step()
    assert (rig.listed(), bool(found.cached.find(document.own_hashes))) == ({}, True)
    sources.release(source)
    rig.step()
    assert (found.catalogue.entries, found.cached.find(document.own_hashes)) == ({}, [])


def test_storing_a_document_again_calls_off_its_pending_removal(configs):
    rig = Rig(configs)
    (span_id,) = rig.store(A)
    rig.submit(text(0, 5), A, text(1, 3), max_tokens=9)
    rig.step()
    rig.library.remove(span_id)
    rig.store(A)
    assert list(rig.listed()) == [span_id]
    assert rig.is_hit(A)


def test_what_has_left_the_pool_is_remembered_only_up_to_a_bound(configs, monkeypatch):
    monkeypatch.setattr(updater, "MAX_ABSENT_TOKENS", 5 * 80)
    rig = Rig(configs)
    for n in range(40):
        rig.ask(text(0, 5), doc(n, 60), text(1, 3))
    catalogue = rig.cache.features["library"].updater.catalogue
    assert len(catalogue.entries) == len(catalogue.by_key) == len(rig.listed()) + 5
    assert len(rig.listed()) + rig.count("evictions") == 40


def test_pages_together_hold_every_document_once(configs, monkeypatch):
    monkeypatch.setattr(library, "PAGE", 3)
    rig = Rig(configs)
    ids, found, page = rig.store(*(doc(n, 28) for n in range(9))), [], {"last": ""}
    while (page := rig.library.page(None, page["last"]))["data"]:
        found += [span["id"] for span in page["data"]]
    assert (found, page["last"]) == (sorted(ids), "")


def test_without_the_routes_only_what_is_in_the_pool_is_kept_for_the_gauges(configs):
    with environment(VLLM_V1_SPANS_ROUTES="0"):
        rig = Rig(configs)
    rig.ask(text(0, 5), A, B, text(1, 3))
    assert (rig.library, rig.count("stored_spans"), rig.count("stored_blocks")) == (None, 2, 8)
    rig.fill_the_pool()
    assert (rig.cache.features["library"].updater.catalogue.entries, rig.count("evictions")) == ({}, 2)


class Machine(requests_alone.Machine):
    """Calls of the library, among that machine's arrivals, aborts, preemptions and resets."""

    # Its evictions bypass the pool's own way of reusing a block.
    evict = None

    @property
    def library(self):
        return self.scheduler.span_cache.features["library"].library

    @rule(parts=st.lists(st.sampled_from(requests_alone.PARTS), min_size=1, max_size=3), pin=st.booleans())
    def store(self, parts, pin):
        self.sim.salts[None] = None
        self.seen["calls"] += 1
        try:
            self.library.begin(name := str(self.seen["calls"]), parts, None, pin)
        except Refusal:
            self.seen["refused"] += 1
        else:
            self.library.load(name)

    @precondition(lambda self: self.library.calls)
    @rule(data=st.data())
    def end_call(self, data):
        name = data.draw(st.sampled_from(list(self.library.calls)))
        self.library.end(name, succeeded=self.library.calls[name].preloaded.done())

    @precondition(lambda self: self.scheduler.span_cache.features["library"].updater.catalogue.entries)
    @rule(data=st.data())
    def remove(self, data):
        ids = sorted(self.scheduler.span_cache.features["library"].updater.catalogue.entries)
        self.seen["in_use"] += self.library.remove(data.draw(st.sampled_from(ids)))["in_use"]

    @invariant()
    def what_is_listed_is_in_the_pool_and_pins_keep_to_their_cap(self):
        found = self.scheduler.span_cache.features["library"].updater
        found.catalogue.refresh()
        for entry in found.catalogue.entries.values():
            assert not entry.block_ids or found.cached.find(entry.document.own_hashes)
        assert self.library.pins.num_blocks <= self.library.pins.max_blocks

    def teardown(self):
        if self.sim is None:
            return
        self.run_to_the_end()
        assert not self.scheduler.requests
        for name, call in list(self.library.calls.items()):
            assert call.preloaded.done()
            self.library.end(name, succeeded=True)
        catalogue = self.scheduler.span_cache.features["library"].updater.catalogue
        self.seen["pins"] += len(self.library.pins.by_id)
        for span_id in list(catalogue.entries):
            self.library.remove(span_id)
        assert not (catalogue.entries or catalogue.by_key or catalogue.by_block or self.library.pins.by_id)
        super().teardown()


@pytest.mark.parametrize("connector", [False, True], ids=["plain", "connector"])
def test_among_calls_every_read_is_right_everything_ends_and_nothing_leaks(configs, connector, monkeypatch):
    monkeypatch.setattr(preloader, "MAX_STALLED_STEPS", 3)
    seen = Counter()
    events, examples = ("hits", "evictions", "pins", "refused", "in_use"), requests_alone.EXAMPLES // 2
    requests_alone.run_until_seen(lambda: Machine(configs, connector, seen), seen, events, examples, 30)
