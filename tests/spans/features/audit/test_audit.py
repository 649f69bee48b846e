"""The audit on real engines: its verdicts, and that nothing else notices it."""

import json
import re
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.spans.features.connectors.test_connectors import connected
from tests.spans.helpers import Case, counter, difference, doc, engine, passes, run_all, scheduler_of, text
from tests.spans.models.lora.test_lora import train
from vllm_patches.core.settings import SettingError
from vllm_patches.spans.features.audit import AUDIT, FEATURE
from vllm_patches.spans.features.audit import queue as audit
from vllm_patches.spans.features.audit.labels import Decoding, Drop
from vllm_patches.spans.planning.costs import MIN_SPLICED_TOKENS

ROOT = Path(__file__).parents[4]
ON = {"VLLM_V1_SPANS_AUDIT": "1"}
CASES = [Case.of(text(n, 23), doc(n, 100), doc(2, 77), text(5, 9)) for n in range(6)]
CASE, PLAIN = CASES[0], Case(text(9, 30), [])
# With a longer gap, too little of its first document is left to splice.
LONGEST_GAP = 100 - MIN_SPLICED_TOKENS


def exported():
    families = text_string_to_metric_families(generate_latest(REGISTRY).decode())
    return [sample for family in families for sample in family.samples if sample.name.startswith("vllm:")]


def audited():
    """Such as {"same:greedy": 1}, from /metrics."""
    found = Counter()
    for sample in exported():
        if name := re.fullmatch(r"vllm:span_cache_audit_(?!shape)(\w+)_total", sample.name):
            found[f"{name[1]}:{sample.labels.get('decoding') or sample.labels['reason']}"] = sample.value
    return +found


def idle(llm):
    """Step as a server's engine does between requests. Returns what /metrics gained."""
    before, core = audited(), llm.llm_engine.engine_core.engine_core
    while core.scheduler.has_requests() or core.batch_queue:
        assert llm.llm_engine.step() == []
    return audited() - before


def expected(reference, case, output, gap):
    """Spliced and exact log-probabilities at each token of the answer, and those tokens."""
    answer = list(output.outputs[0].token_ids)
    return *(reference.logprobs(case.tokens, spans, gap, answer) for spans in (case.spans, [])), answer


def divergence(spliced, exact, answer):
    total = 0.0
    for q, p, token in zip(spliced.double(), exact.double(), answer, strict=True):
        both = list({token} | set(p.topk(20).indices.tolist()) & set(q.topk(20).indices.tolist()))
        rest_p, rest_q = 1 - p[both].exp().sum(), 1 - q[both].exp().sum()
        total += ((p.exp() * (p - q))[both].sum() + rest_p * (rest_p / rest_q).log()).item()
    return total


def check_greedy(llm, reference, case, gap, **options):
    output = case.run(llm, gap, **options)
    found = idle(llm)
    spliced, exact, answer = expected(reference, case, output, gap)
    assert (found["requests:greedy"], found["tokens:greedy"]) == (1, len(answer))
    assert found["same:greedy"] == (exact.argmax(-1).tolist() == answer)
    assert found["divergence:greedy"] == pytest.approx(divergence(spliced, exact, answer), rel=0.01, abs=1e-4)
    return found["same:greedy"]


def start(llm, name, case, **options):
    params = case.params(0, marked=bool(case.spans), **options)
    llm.llm_engine.add_request(name, {"prompt_token_ids": case.tokens}, params)


def half_audited(llm):
    """Leaves an audit that holds blocks and has chunks left."""
    Case.of(text(1, 9), doc(8, 600), text(5, 9)).run(llm, 0)
    llm.llm_engine.step()
    assert scheduler_of(llm).span_cache.features["audit"].queue.num_held_blocks


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny):
        with engine(tiny("llama"), ON, async_scheduling=True, max_num_seqs=4) as started:
            yield started

    @pytest.mark.matrix
    def test_greedy_answers_are_the_same_just_when_the_reference_says_so(self, llm, reference):
        outcomes = {check_greedy(llm, reference, case, gap) for case in CASES[:3] for gap in (0, 75)}
        assert outcomes == {0, 1}

    def test_a_sampled_answer_counts_by_its_chance_under_shared_draws(self, llm, reference):
        output = CASE.run(llm, 60, temperature=1.0, seed=1, logprobs=None)
        assert output.outputs[0].logprobs is None
        spliced, exact, answer = expected(reference, CASE, output, 60)
        chance = (exact - spliced)[range(3), answer].clamp(max=0).sum().exp().item()
        assert 0.01 < chance < 0.99
        assert idle(llm)["same:sampled"] == pytest.approx(chance, abs=1e-3)

    @pytest.mark.parametrize("options", [{"allowed_token_ids": [7, 8]}, {"repetition_penalty": 2.0}], ids=str)
    def test_an_adjusted_answer_is_judged_by_the_models_own_choice(self, llm, reference, options):
        outcomes = set()
        # A span right behind the anchor is spliced where its source was computed, so it is exact.
        for case in (CASE, Case.of([1], doc(repr(options), 100), text(5, 9))):
            spliced, exact, _ = expected(reference, case, case.run(llm, 0, **options), 0)
            found = idle(llm)
            assert found["requests:adjusted"] == 1
            assert found["same:adjusted"] == spliced.argmax(-1).equal(exact.argmax(-1))
            outcomes.add(found["same:adjusted"])
        assert outcomes == {0, 1}

    def test_requests_that_were_not_spliced_are_not_audited(self, llm):
        before = audited()
        CASE.run(llm, marked=False), CASE.run(llm, 100), CASE.run(llm, 0, prompt_logprobs=0)
        idle(llm)
        assert audited() == before

    def test_an_aborted_request_is_judged_on_what_it_had_generated(self, llm):
        start(llm, "stopped", CASE, max_tokens=50)
        while not llm.llm_engine.step():
            pass
        llm.llm_engine.abort_request(["stopped"])
        found = idle(llm)
        assert (found["requests:greedy"], found["tokens:greedy"]) == (1, 1)

    def test_an_engine_that_is_never_idle_audits_in_small_chunks_beside_unchanged_answers(self, llm):
        alone, before = PLAIN.run(llm, marked=False, max_tokens=10), audited()
        CASE.run(llm, 0)
        with passes(llm) as seen:
            beside = PLAIN.run(llm, marked=False, max_tokens=10)
        assert (audited() - before)["requests:greedy"] == 1
        assert difference(alone, beside) < 1e-4
        assert max(map(len, seen[2:])) == 1 + audit.BUSY_CHUNK
        idle(llm)

    def test_an_audit_takes_no_seat_and_is_dropped_if_none_comes_free(self, llm, monkeypatch):
        half_audited(llm)
        monkeypatch.setattr(audit, "MAX_STALLED_STEPS", 4)
        before = audited()
        with passes(llm) as seen:
            run_all(llm, [PLAIN] * 4, marked=False, max_tokens=6)
        assert [len(one) for one in seen[1:]] == [4] * 5
        idle(llm)
        assert audited() - before == {"dropped:busy": 1}

    def test_a_full_queue_drops_and_counts(self, llm, monkeypatch):
        monkeypatch.setattr(audit, "MAX_QUEUED", 1)
        before = audited()
        run_all(llm, [CASE] * 3, 0, max_tokens=1)
        idle(llm)
        found = audited() - before
        assert (found["requests:greedy"], found["dropped:queue_full"]) == (1, 2)

    @pytest.mark.parametrize("way", ["reset", "sleep"])
    def test_a_reset_or_sleep_drops_the_audit_and_frees_its_blocks(self, llm, reference, way):
        half_audited(llm)
        before, pool = audited(), scheduler_of(llm).kv_cache_manager.block_pool
        if way == "reset":
            assert llm.reset_prefix_cache()
        else:
            llm.sleep(level=0)
            assert not scheduler_of(llm).has_requests()
            llm.wake_up(["scheduling"])
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        check_greedy(llm, reference, CASE, 0)
        assert (audited() - before)["dropped:reset"] == 1

    def test_an_engine_that_is_shutting_down_takes_no_step_for_an_audit(self, llm, monkeypatch):
        half_audited(llm)
        with monkeypatch.context() as patch:
            # As an engine in its own process says once it has been sent SIGTERM.
            patch.setattr(llm.llm_engine.engine_core.engine_core, "is_running", lambda: False, raising=False)
            assert not idle(llm)
        assert idle(llm)["requests:greedy"] == 1

    def test_the_dashboard_and_the_alerts_name_only_what_is_exported(self, llm):
        folder, labels = ROOT / "examples" / "monitoring", {}
        for sample in exported():
            labels.setdefault(sample.name, set()).update(sample.labels, sample.labels.items())
        dashboard = json.loads((folder / "dashboard.json").read_text())
        groups = yaml.safe_load((folder / "alerts.yaml").read_text())["groups"]
        queries = [one["expr"] for panel in dashboard["panels"] for one in panel["targets"]]
        queries += [rule["expr"] for group in groups for rule in group["rules"]]
        for query in queries:
            sums = re.findall(r"sum(?: by \((\w+)\))? \(increase\(([\w:]+)(?:\{(.+?)\})?\[", query)
            assert len(sums) == query.count("increase(")
            for by, name, selector in sums:
                pairs = re.findall(r'(\w+)="(.+?)"', selector)
                used = {by, *(label if value.startswith("$") else (label, value) for label, value in pairs)}
                assert used - {""} <= labels.get(name, {"model_name", "reason"})
        named = {name for file in folder.iterdir() for name in re.findall(r"vllm:\w+", file.read_text())}
        assert {f"vllm:span_cache_{one.name}_total" for one in FEATURE.metrics} <= named
        # A fallback has no series until it happens.
        assert named - labels.keys() <= {"vllm:span_cache_fallbacks_total"}


def test_clients_statistics_kv_events_and_later_requests_are_as_without_an_audit(tiny, log):
    from vllm.config import KVEventsConfig

    def observe(share):
        config, events = KVEventsConfig(enable_kv_cache_events=True, publisher="null"), []
        with engine(tiny("llama"), {"VLLM_V1_SPANS_AUDIT": share}, kv_events_config=config) as llm:
            scheduler_of(llm).kv_event_publisher.publish = lambda batch: events.extend(batch.events)
            outputs = [CASE.run(llm, 0, logprobs=2), PLAIN.run(llm, marked=False, max_tokens=2)]
            start(llm, "gauges", PLAIN, max_tokens=4)
            llm.llm_engine.step(), llm.llm_engine.step()
            midway = statistics()
            llm.llm_engine.abort_request(["gauges"])
            idle(llm)
            outputs += [CASES[1].run(llm, 0, salt="other"), CASE.run(llm, marked=False)]
            idle(llm)
            answers = [
                (one.num_cached_tokens, one.outputs[0].token_ids, list(map(list, one.outputs[0].logprobs)))
                for one in outputs
            ]
            stored = [getattr(event, "token_ids", None) for event in events]
            return audited()["requests:greedy"], (midway, statistics(), answers, stored)

    def statistics():
        timed = re.compile(r"_created|_seconds_(sum|bucket|total)|_info$|span_cache_audit")
        # The audit's own setting is a label of the settings' gauge.
        found = (one for one in exported() if "VLLM_V1_SPANS_AUDIT" not in str(one.labels))
        return {(one.name, str(one.labels)): one.value for one in found if not timed.search(one.name)}

    (num_off, without), (num_on, beside) = observe("0"), observe("1")
    assert (num_off, num_on) == (0, 2)
    for one, other in zip(without, beside, strict=True):
        assert one == pytest.approx(other) if isinstance(one, dict) else one == other


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_request_that_needs_an_audits_blocks_gets_them_at_once(tiny, reference, tmp_path, policy):
    options = {"num_gpu_blocks_override": 90, "max_model_len": 1024, "scheduling_policy": policy}
    with connected(tiny("llama"), tmp_path, env=ON, **options) as llm:
        half_audited(llm)
        assert not list(tmp_path.iterdir())
        large = Case(text(3, 900), [])
        with passes(llm) as seen:
            output = large.run(llm, marked=False)
        assert len(seen[0]) == 900
        assert reference.error(output, [], 0) < 1e-3
        assert idle(llm)["requests:greedy"] == 1
        assert len(list(tmp_path.iterdir())) == 1


def test_chunked_answers_sliding_windows_and_the_longest_request(tiny):
    from tests.spans.reference import Reference

    reference = Reference(tiny("gemma3"), [1])
    with engine(tiny("gemma3"), ON, max_num_batched_tokens=16, max_model_len=240) as llm:
        check_greedy(llm, reference, CASE, 8, max_tokens=20)
        assert len(CASE.run(llm, 8, max_tokens=99).outputs[0].token_ids) == 31
        assert idle(llm)["tokens:greedy"] == 30


def test_an_audit_uses_the_requests_adapter_and_never_loads_a_removed_one(tiny, tmp_path):
    from vllm.lora.request import LoRARequest

    reference, adapter = train(tiny("qwen3"), tmp_path, 0), LoRARequest("adapter", 1, str(tmp_path))
    with engine(tiny("qwen3"), ON, enable_lora=True, max_lora_rank=8) as llm:
        check_greedy(llm, reference, CASE, 4, lora=adapter, salt="tenant")
        CASE.run(llm, 4, lora=adapter)
        llm.llm_engine.remove_lora(1)
        shutil.rmtree(tmp_path)
        assert idle(llm) == {"dropped:adapter": 1}
        assert not llm.llm_engine.list_loras()


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_workers_give_the_references_verdict(tiny, reference, kind):
    with engine(tiny("llama"), ON | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}, **{kind: 2}) as llm:
        check_greedy(llm, reference, CASE, 0)
        CASES[1].run(llm, 0)
        assert reference.error(PLAIN.run(llm, marked=False, max_tokens=10), [], 0) < 1e-3
        idle(llm)
        assert audited()["requests:greedy"] == 2


def test_an_engine_in_its_own_process_audits_while_idle(tiny):
    with engine(tiny("llama"), ON | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as llm:
        CASE.run(llm, 0)
        deadline = time.monotonic() + 60
        while not audited() and time.monotonic() < deadline:
            if not llm.llm_engine.engine_core.outputs_queue.empty():
                llm.llm_engine.step()
            time.sleep(0.01)
        assert audited()["requests:greedy"] == 1


def test_structured_output_is_compared_among_the_tokens_that_its_grammar_allows(tiny):
    import torch
    from vllm.sampling_params import StructuredOutputsParams

    from tests.spans.reference import Reference

    reference, outcomes = Reference(tiny("llama", chat=True), []), set()
    grammars = [{"choice": ["yes", "no"]}, {"regex": "[a-z ]+"}]
    with engine(tiny("llama", chat=True), ON) as llm:
        for gap, grammar in ((gap, grammar) for gap in (0, LONGEST_GAP) for grammar in grammars):
            options = {"structured_outputs": StructuredOutputsParams(**grammar), "ignore_eos": False}
            answer = CASE.run(llm, gap, max_tokens=8, logprobs=20, **options).outputs[0]
            found, same, total = idle(llm), True, 0.0
            rows = reference.logprobs(CASE.tokens, [], 0, list(answer.token_ids))
            for token, live, exact in zip(answer.token_ids, answer.logprobs, rows, strict=True):
                listed = {token, *exact.topk(20).indices.tolist()}
                allowed = [one for one in live if one in listed and live[one].logprob > -9999]
                p = exact[allowed].log_softmax(0)
                q = torch.tensor([live[one].logprob for one in allowed]).log_softmax(0)
                same, total = same and allowed[p.argmax()] == token, total + (p.exp() * (p - q)).sum().item()
            assert (found["requests:structured"], found["same:structured"]) == (1, same)
            assert found["divergence:structured"] == pytest.approx(total, abs=1e-3)
            outcomes.add(same)
    assert outcomes == {False, True}


def test_about_the_given_share_is_audited(tiny):
    with engine(tiny("llama"), {"VLLM_V1_SPANS_AUDIT": "0.2"}) as llm:
        run_all(llm, [Case.of(text(0, 3), doc(1, 20), text(5, 2))] * 100, 0, max_tokens=1)
        idle(llm)
        found = audited()
    # Chance puts it outside this range less than once in a million runs.
    assert 3 <= found["requests:greedy"] + found["dropped:queue_full"] <= 43


def test_an_engine_that_cannot_audit_says_why(tiny, log):
    with engine(tiny("llama"), ON, logprobs_mode="raw_logits") as llm:
        CASE.run(llm, 0)
        assert not idle(llm)
    assert any("VLLM_V1_SPANS_AUDIT has no effect" in line and "raw_logprobs" in line for line in log)


@pytest.mark.parametrize("value", ["1.5", "-0.1", "nan", "1%"])
def test_a_share_outside_0_to_1_is_refused(monkeypatch, value):
    monkeypatch.setenv("VLLM_V1_SPANS_AUDIT", value)
    with pytest.raises(SettingError, match=r"VLLM_V1_SPANS_AUDIT.*from 0 to 1"):
        AUDIT.read()


def test_the_docs_name_every_counter_and_label():
    page = (ROOT / "docs" / "monitoring.md").read_text()
    labels = [one.value for one in (*Decoding, *Drop)]
    assert [
        name for name in (*(one.name for one in FEATURE.metrics), *labels) if f"| `{name}` |" not in page
    ] == []


def test_answers_are_also_counted_by_the_shape_of_their_prompt(tiny, reference):
    shapes = {
        "question_last": CASE,
        "question_first": Case.of(text(0, 23), doc(1, 100), doc(2, 77), text(5, 2)),
        "one_span": Case.of(text(0, 23), doc(1, 200), text(5, 9)),
    }
    with engine(tiny("llama"), ON) as llm:
        for shape, case in shapes.items():
            case.run(llm, max_tokens=1)
            same = idle(llm)["same:greedy"]
            found = [counter(llm, f"audit_shape_{name}", shape=shape) for name in ("requests", "same")]
            assert found == [1, same]
