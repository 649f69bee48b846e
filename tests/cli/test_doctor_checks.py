"""Each check passes on servers that differ in harmless ways, and fails on its own fault."""

import pytest

from tests.cli.mock_server import MockVllm, listen
from vllm_patches.cli import main
from vllm_patches.cli.doctor import answers, metrics
from vllm_patches.cli.doctor.distance import distance
from vllm_patches.spans.fallbacks import FallbackReason

ALL_WELL = {
    **dict.fromkeys(["reuse", "gap policy", "chat", "warm = cold", "full gap = exact", "spliced KV"], "pass"),
    "answers": "pass",
    "first token": "note",
}
NO_COUNTS = {"metrics": "hidden", "chat_template": False}
NO_CHATS, NO_SPLICE = {"chat_template": False}, dict.fromkeys(["chat", "answers", "spliced KV"], "skip")
KINDS_OF_EVIDENCE = [{}, {"usage_details": True}, {"metrics": "busy"}, {"metrics": "off"}, NO_COUNTS]


@pytest.fixture
def examine(doctor, monkeypatch):
    monkeypatch.setattr(metrics, "_LAG_SECONDS", 0.1)

    def run(**options):
        with listen(MockVllm(**options)) as url:
            return doctor(url)

    return run


@pytest.mark.parametrize(
    ("options", "differences", "evidence"),
    [
        ({}, {}, "268 of 268 moved tokens were reused, by /metrics"),
        ({"usage_details": True, "metrics": "busy"}, {}, "by the usage in /v1/completions"),
        ({"metrics": "busy"}, {"gap policy": "skip"}, "With other traffic"),
        ({"metrics": "off"}, {"gap policy": "skip"}, "by the usage in /v1/responses"),
        ({"metrics": "hidden"}, {"gap policy": "skip"}, "by the usage in /v1/responses"),
        ({"metrics": "another replica's"}, {"gap policy": "skip"}, "by the usage in /v1/responses"),
        ({"chat_template": False}, {"chat": "skip", "answers": "skip"}, "by /metrics"),
        ({"chat_template": False, "tokenizer": False}, {"chat": "skip", "answers": "skip"}, "by /metrics"),
        ({"rounding": 0.2}, {}, "by /metrics"),
        ({"max_logprobs": 5}, {}, "by /metrics"),
        ({"gap_length": 0}, {}, "by /metrics"),
        ({"gap_length": 4096}, {"gap policy": "note"}, "by /metrics"),
        ({"max_model_len": 48}, {"gap policy": "note", "answers": "skip"}, "12 of 12"),
        ({"chaotic_model": True}, {"spliced KV": "skip"}, "by /metrics"),
        ({"shortest_span": 16, "metrics": "busy"}, {"gap policy": "skip"}, "With other traffic"),
        ({"shortest_span": 170, "max_model_len": 4096}, {}, "by /metrics"),
        ({"shortest_span": 230, "max_model_len": 4096, **NO_CHATS}, NO_SPLICE, "by /metrics"),
        ({"mamba_block_size": 576}, {"spliced KV": "skip"}, "by /metrics"),
        ({"can_read": False}, {"answers": "skip"}, "by /metrics"),
    ],
    ids=str,
)
def test_a_good_server_passes(examine, options, differences, evidence):
    outcome = examine(**options)
    assert (outcome.status, outcome.states) == (0, ALL_WELL | differences)
    assert evidence in outcome.check("reuse")["detail"]


def test_answers_that_are_lost_in_some_shapes_fail_and_the_shapes_are_named(examine):
    failure = examine(fault="loses a question before the spans").only_failure()
    assert failure["name"] == "answers"
    assert "last 6 (6 without spans); question first 0 (6 without spans); tool result 0" in failure["detail"]


def test_a_policy_that_ran_exactly_is_noted_with_the_servers_reason(examine):
    check = examine(fault="attention is spread").check("gap policy")
    assert (check["state"], check["remedy"]) == ("note", "")
    assert FallbackReason.ATTENTION_TOO_SPREAD.description in check["detail"]


def test_discovery_does_not_splice_the_exact_reference(examine):
    usual, discovering = (examine(discovery=is_on, gap_length=0) for is_on in (False, True))
    assert discovering.check("full gap = exact") == usual.check("full gap = exact")


def test_with_no_count_at_all_a_clearly_sooner_first_token_shows_the_reuse(examine):
    outcome = examine(**NO_COUNTS, max_model_len=96, seconds_per_token=0.01, gap_length=3)
    assert (outcome.status, outcome.states["reuse"]) == (0, "pass")
    assert outcome.check("first token")["figures"]["speed_up"] > 1.3


def test_with_no_evidence_of_reuse_the_verdict_is_unknown(examine):
    outcome = examine(**NO_COUNTS, max_model_len=96, seconds_per_token=0.005, fault="stores nothing")
    failure = outcome.only_failure()
    assert (failure["name"], failure["state"]) == ("reuse", "unknown")
    assert "--enable-prompt-tokens-details" in failure["remedy"]


@pytest.mark.parametrize("evidence", KINDS_OF_EVIDENCE, ids=str)
def test_a_server_without_the_span_cache_is_told_how_to_turn_it_on(examine, evidence):
    outcome = examine(span_cache=False, rounding=0.05, **evidence)
    assert "The span cache is not on" in outcome.only_failure()["detail"]
    assert "VLLM_PATCHES_SPAN_CACHE=1" in outcome.only_failure()["remedy"]
    assert list(outcome.states) == ["reuse"]


@pytest.mark.parametrize("evidence", KINDS_OF_EVIDENCE, ids=str)
def test_an_engine_that_runs_exactly_fails_with_its_reason_or_with_where_to_find_it(examine, evidence):
    failure = examine(fallback="speculative_decoding", **evidence).only_failure()
    if evidence.get("metrics") in ("off", "hidden"):
        assert "is on, but has no effect" in failure["detail"]
        assert "server's log" in failure["remedy"]
    else:
        assert FallbackReason.SPECULATIVE_DECODING.description in failure["detail"]
        assert "multimodal" not in failure["detail"]


@pytest.mark.parametrize(
    ("options", "name", "said"),
    [
        ({"fallback": "no_room"}, "reuse", FallbackReason.NO_ROOM.description),
        ({"fallback": "from_the_future"}, "reuse", "`from_the_future`: This version of doctor does not know"),
        ({"fault": "stores nothing"}, "reuse", "0 of 268"),
        ({"fault": "gap policy raises"}, "gap policy", FallbackReason.GAP_POLICY.description),
        ({"fault": "ignores cache_span"}, "chat", "0 tokens"),
        ({"fault": "ignores cache_span", "usage_details": True}, "chat", "0 tokens"),
        ({"fault": "ignores cache_span", "metrics": "busy"}, "chat", "0 tokens"),
        ({"fault": "stored KV decays"}, "warm = cold", "whether the documents were stored"),
        ({"fault": "stored KV decays", "rounding": 0.2}, "warm = cold", "whether the documents were stored"),
        ({"fault": "gap falls short"}, "full gap = exact", "does not give the exact answer"),
        ({"fault": "wrong KV"}, "spliced KV", "reads wrong KV"),
        ({"fault": "wrong KV", "rounding": 0.2}, "spliced KV", "reads wrong KV"),
        ({"fault": "ignores the prompt"}, "server", "answers cannot be compared"),
        ({"fault": "not a number"}, "server", "not numbers"),
        ({"fault": "engine dies"}, "server", "HTTP 500: EngineCore encountered an issue."),
        ({"max_model_len": 47}, "server", "`max_model_len` is too short"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_fault_fails_its_own_check_alone(examine, options, name, said):
    failure = examine(**options).only_failure()
    assert failure["name"] == name
    assert said in failure["detail"]


def test_other_clients_reuse_on_one_rank_does_not_pass_for_anothers(examine):
    timed = {"max_model_len": 96, "seconds_per_token": 0.005}
    failure = examine(metrics="busy", ranks=2, faulty_rank=1, fault="stores nothing", **timed).only_failure()
    assert (failure["name"], failure["state"], failure["rank"]) == ("reuse", "unknown", 1)


def test_every_data_parallel_rank_is_checked(examine):
    good = examine(ranks=3)
    assert good.status == 0
    assert [check["rank"] for check in good.report["checks"] if check["name"] == "spliced KV"] == [0, 1, 2]
    assert examine(ranks=3, faulty_rank=2, fallback="engine_unpatched").only_failure()["rank"] == 2


def test_it_generates_few_tokens_under_salts_that_it_never_uses_again(doctor):
    server, salts = MockVllm(), []
    with listen(server) as url:
        for _ in range(2):
            server.received.clear()
            doctor(url)
            posts = [(path, body) for path, _, body in server.received if body]
            assert len(posts) <= 30 + 2 * len(answers.SHAPES) * answers.QUESTIONS
            assert {(path, body["max_tokens"]) for path, body in posts} == {
                ("/v1/completions", 1),
                ("/v1/chat/completions", 1),
                ("/v1/chat/completions", 24),
            }
            salts.append({body["cache_salt"] for _, body in posts})
    assert salts[0].isdisjoint(salts[1])


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("", ["\npass     spliced KV ", "\nSpans work on this server.\n"]),
        ("wrong KV", ["\nFAIL     spliced KV ", " What to do: Report", "\nSpans do not work as they should"]),
    ],
)
def test_the_table_has_the_versions_the_model_and_the_verdict(capsys, fault, said):
    with listen(MockVllm(fault=fault)) as url:
        assert main(["doctor", "--url", url]) == bool(fault)
    table = capsys.readouterr().out
    assert table.startswith("Client: vllm-patches 0.")
    assert f"Server: {url}, vLLM 0.35.0\nModel:  base, max_model_len 1024, kv_cache_dtype fp8\n" in table
    assert [text for text in said if text not in table] == []


def test_rounding_that_swaps_the_last_listed_token_is_a_small_distance():
    assert distance([{"a": -1.0, "b": -5.0}], [{"a": -1.0, "c": -5.03}]) == pytest.approx(0.02)
    assert distance([{"a": -1.0, "b": -5.0}], [{"c": -1.0, "d": -5.0}]) == pytest.approx(2.0)
