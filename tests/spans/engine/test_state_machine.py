"""Arrivals, aborts, preemptions and evictions in small pools, on vLLM's real scheduler."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.spans.helpers import Case, doc, engine, scheduler_of, text
from tests.spans.passes import first_turn, next_turn
from vllm_patches.spans.engine.cached_runs import CachedRuns
from vllm_patches.spans.engine.probes import Probes
from vllm_patches.spans.engine.revision import Revision
from vllm_patches.spans.features.eviction.expendable import is_copy
from vllm_patches.spans.models.recurrent.states import States

EXAMPLES = int(os.environ.get("STATE_MACHINE_EXAMPLES", "120"))
PARTS = [doc(n, length) for n, length in enumerate((1, 12, 28, 33, 44))] + [
    text(9, 3),
    text(8, 16),
    text(7, 21),
]
# One document that begins another, so that sources share blocks.
PARTS.append(doc(4, 28))
REFUSALS = ("fallbacks:no_room", "fallbacks:spans_too_short", "fallbacks:spans_too_alike")


class Machine(RuleBasedStateMachine):
    def __init__(self, configs, connector, seen, simulation=None):
        super().__init__()
        self.configs, self.connector, self.seen = configs, connector, seen
        self.open, self.approximate, self.sim = {}, set(), None
        self.cases, self.turns, self.simulation = [], [], simulation

    @initialize(
        blocks=st.sampled_from([12, 14, 18, 40]),
        seqs=st.sampled_from([1, 2, 4, 16]),
        budget=st.sampled_from([7, 32, 256]),
        threshold=st.sampled_from([0, 0, 20]),
        policy=st.sampled_from(["fcfs", "priority"]),
        is_async=st.booleans(),
        reserve=st.booleans(),
    )
    def start(self, blocks, seqs, budget, threshold, policy, is_async, reserve):
        from tests.spans.models.speculation.simulation import DraftingSimulation
        from tests.spans.simulation import Simulation, make_scheduler

        self.is_drafting = self.configs[0].speculative_config is not None
        # The longest request must fit by itself, and so must its drafts.
        blocks += self.is_drafting
        self.depth = 2 if is_async else 1
        self.scheduler = make_scheduler(
            *self.configs,
            blocks * len(self.configs[1].kv_cache_groups),
            self.connector,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            long_prefill_token_threshold=threshold,
            policy=policy,
            async_scheduling=is_async,
            scheduler_reserve_full_isl=reserve,
        )
        self.sim = (self.simulation or (DraftingSimulation if self.is_drafting else Simulation))(
            self.scheduler
        )

    @rule(
        parts=st.lists(st.integers(0, len(PARTS) - 1), min_size=1, max_size=5),
        gap=st.sampled_from([0, 0, 5, 20, None, "probed", "probed", "probed"]),
        max_tokens=st.sampled_from([1, 4, 24]),
        salt=st.sampled_from([None, None, "tenant"]),
        priority=st.integers(0, 2),
        loaded=st.integers(0, 9),
        edges=st.lists(st.integers(0, 150), unique=True, max_size=7).map(sorted),
        load_async=st.booleans(),
        copies=st.integers(1, 2),
    )
    def arrive(self, parts, gap, max_tokens, salt, priority, loaded, edges, load_async, copies):
        self.cases.append((parts, gap, max_tokens, salt, priority, loaded, edges, load_async, copies))
        case = Case.of(*(PARTS[number] for number in parts))
        if gap == "probed":
            case = Case.of(*(PARTS[number] for number in parts[:2]), PARTS[2], PARTS[3], text(loaded % 2, 11))
        case = Case(case.tokens[:150], [(start, min(end, 150)) for start, end in case.spans if start < 150])
        self.send(case, gap, max_tokens, salt, priority, loaded, edges, load_async, copies)

    @rule(
        after=st.integers(0, 20),
        question=st.sampled_from([text(1, 2), text(2, 9), text(3, 20), text(4, 100), PARTS[3]]),
        steps=st.sampled_from([0, 3, 30, 30]),
        copies=st.integers(1, 2),
    )
    def talk(self, after, question, steps, copies):
        """One of the last turns goes on, so conversations branch too. They begin where none fits."""
        turns = [next_turn(case, answer, question) for case, answer in self.turns[-2:]]
        turns = [case for case in turns if len(case.tokens) <= 170]
        opening = [PARTS[4], text(5, 50 * (after % 3 == 0)), PARTS[2], text(after % 2, 8)]
        case = turns[after % len(turns)] if turns else first_turn(*opening)
        name = self.send(case, "probed", 4, None, 0, 0, [], False, copies)
        self.turns.append((case, [one % 500 for one in self.sim.expected[name][len(case.tokens) - 1 : -2]]))
        self.step(steps)

    @rule(questions=st.lists(st.integers(0, 9), min_size=2, max_size=4), loses_copies=st.booleans())
    def converse(self, questions, loses_copies):
        for question in questions:
            self.talk(question, text(question, 12), 30, 1)
            if loses_copies:
                self.evict_copies()

    def send(self, case, gap, max_tokens, salt, priority, loaded, edges, load_async, copies):
        from tests.spans.simulation import make_request

        for _ in range(copies):
            name = str(len(self.sim.expected))
            length = None if gap == "probed" else gap
            extra = None if gap is None else case.markers | {"gap_length": length}
            request = make_request(
                name,
                case.tokens,
                extra,
                max_tokens,
                cache_salt=salt,
                priority=priority,
                arrival_time=float(name),
            )
            if self.is_drafting:
                self.sim.adopt(request)
            edges = [edge for edge in edges if edge <= len(case.tokens)]
            holes = list(zip(edges[::2], edges[1::2], strict=False))
            request.load = (min(loaded, (len(case.tokens) - 1) // 16) * 16, holes, load_async)
            counts = self.scheduler.span_cache.stats.counts
            before = sum(counts[reason] for reason in REFUSALS)
            self.scheduler.add_request(request)
            exact = gap is None or sum(counts[reason] for reason in REFUSALS) > before
            self.sim.expect(request, [] if exact else case.spans, length)
            if name in self.scheduler.span_cache.planner.states:
                self.approximate.add(name)
            self.open[name] = request
        return name

    @rule(count=st.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            if len(self.sim.in_flight) < self.depth:
                self.sim.schedule()
            if len(self.sim.in_flight) == self.depth:
                self.sim.deliver()

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def abort(self, data):
        from vllm.v1.request import RequestStatus

        name = data.draw(st.sampled_from(sorted(self.open)))
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        del self.open[name]

    @rule(blocks=st.sets(st.integers(1, 11)))
    def evict(self, blocks):
        self.scheduler.kv_cache_manager.evict_blocks(blocks)

    @rule()
    def evict_copies(self):
        manager = self.scheduler.kv_cache_manager
        manager.evict_blocks({block.block_id for block in filter(is_copy, manager.block_pool.blocks)})

    @precondition(lambda self: self.cases)
    @rule(data=st.data())
    def follow_up(self, data):
        """An earlier prompt again, once its copies are gone."""
        self.evict_copies()
        self.arrive(*data.draw(st.sampled_from(self.cases)))

    @precondition(lambda self: len(self.cases) < 3)
    @rule(gap=st.sampled_from([0, 5]), salt=st.sampled_from([None, "tenant"]))
    def two_turns(self, gap, salt):
        """With time between them for the first to end, and with computed blocks behind its copies."""
        for _ in range(2):
            self.evict_copies()
            self.arrive([4, 7, 6], gap, 1, salt, 0, 0, [], False, 1)
            self.step(12)
        # In the small pools, this one leaves no room for a source.
        self.arrive([4, 3, 4, 2], gap, 1, salt, 0, 0, [], False, 1)

    @rule()
    def preempt(self):
        """Since a request starts with all its room, the pool seldom does this in the middle of a prompt."""
        self.step(1)
        while self.sim.in_flight:
            self.sim.deliver()
        if self.scheduler.running:
            self.scheduler._preempt_request(self.scheduler.running.pop(), 0.0)

    @precondition(lambda self: not self.connector)
    @rule()
    def preempt_all_and_reset(self):
        while self.sim.in_flight:
            self.sim.deliver()
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)

    def run_to_the_end(self):
        for _ in range(20000):
            if not self.scheduler.has_requests():
                break
            self.step(1)
        while self.sim.in_flight:
            self.sim.deliver()

    def teardown(self):
        if self.sim is None:
            return
        self.run_to_the_end()
        for name, request in self.open.items():
            signatures = self.sim.expected[name][request.num_prompt_tokens - 1 : -1]
            assert list(request.output_token_ids) == [signature % 500 for signature in signatures]
        cache, pool = self.scheduler.span_cache, self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        assert not (cache.planner.states or cache.planner.sources.leased or self.scheduler.requests)
        assert not cache.planner.probes._probing
        if self.connector:
            assert self.approximate.isdisjoint(self.scheduler.connector.heard_of)
        self.seen.update(cache.stats.counts + self.sim.counts)
        self.seen["preempted"] += sum(
            self.open[name].num_preemptions for name in self.approximate & set(self.open)
        )


@pytest.mark.parametrize(
    ("model", "connector"),
    [pytest.param("llama", False, marks=pytest.mark.matrix), ("llama", True), ("gemma3", False)],
    ids=["plain", "connector", "sliding-window"],
)
def test_every_read_is_right_budgets_hold_and_everything_ends(monkeypatch, tiny, model, connector):
    with engine(tiny(model), max_model_len=256) as llm:
        configs = (scheduler_of(llm).vllm_config, scheduler_of(llm).kv_cache_config)
    in_conversations = ("revisions", "steps back") if model == "llama" else ()
    explore(monkeypatch, configs, connector, "cached runs", "fallbacks:no_room", *in_conversations)


@pytest.mark.parametrize(("method", "connector"), [("draft_model", True), ("eagle", False)])
def test_with_a_drafter_no_lookahead_slot_is_missing_or_read(
    monkeypatch, drafting_configs, method, connector
):
    explore(monkeypatch, drafting_configs(method), connector, "drafts")


@pytest.mark.parametrize("connector", [False, True])
def test_with_shared_blocks_every_read_is_right_and_no_source_is_written(monkeypatch, tiny, connector):
    from tests.spans.features.sharing.simulation import EVENTS, SharingSimulation

    with engine(tiny("llama"), max_model_len=256) as llm:
        configs = (scheduler_of(llm).vllm_config, scheduler_of(llm).kv_cache_config)
    explore(monkeypatch, configs, connector, "cached runs", *EVENTS, simulation=SharingSimulation)


@pytest.mark.parametrize(("model", "retention"), [("lfm2", None), ("qwen3.5", 0)])
def test_on_a_hybrid_model_every_state_is_right_and_none_leaks(monkeypatch, tiny, model, retention):
    """vLLM keeps a state for every block that a step ends on, or with 0 only for a few."""
    from tests.spans.models.recurrent import simulation

    monkeypatch.setenv("VLLM_V1_SPANS_RECURRENT", "force")
    monkeypatch.setattr("vllm_patches.spans.models.recurrent.listener.LEAD_IN", simulation.LEAD_IN)
    with engine(tiny(model), max_model_len=256, prefix_cache_retention_interval=retention) as llm:
        configs = (scheduler_of(llm).vllm_config, scheduler_of(llm).kv_cache_config)
    explore(monkeypatch, configs, False, "published states", simulation=simulation.ChainSimulation)


def explore(monkeypatch, configs, connector, *events, simulation=None):
    """The run must meet these events, beside the usual ones."""
    seen = Counter()

    def watch(owner, name, event):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: seen.update([event]) or original(*args))

    watch(CachedRuns, "copy", "cached runs")
    watch(Revision, "publish", "revisions")
    watch(Probes, "step_back", "steps back")
    watch(States, "publish", "published states")
    # So that the made-up scores of a follow-up often choose something.
    for name in ("_EDGE", "_CLEARLY"):
        monkeypatch.setattr(f"vllm_patches.spans.planning.repair.{name}", 1)
    events = ("hits", "misses", "preempted", "probed_tokens", *events)
    run_until_seen(lambda: Machine(configs, connector, seen, simulation), seen, events, EXAMPLES, 20)
    assert seen["failed_probes"] == 0


def run_until_seen(machine, seen, events, examples, steps):
    """Hypothesis also draws on the constants of whatever has been imported, so one seed can miss an event."""
    options = settings(
        max_examples=examples,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        # Shrinking can take minutes. The unshrunk example is printed, and is short.
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    for number in range(5):
        run_state_machine_as_test(seed(number)(machine), settings=options)
        if all(seen[event] for event in events):
            return
    pytest.fail(f"not all of {events} were met: {seen}")
