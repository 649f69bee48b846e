"""The decisions of the server's patches, without a server."""

from collections import Counter
from types import SimpleNamespace

import pytest

import vllm_patches
from tests.patches.isolation import only_on, patched
from vllm_patches.patches import BUILT_IN, service_links, strict_roles
from vllm_patches.patches.rank_affinity import client
from vllm_patches.patches.rank_affinity.choice import Ranks, describe
from vllm_patches.spans.planning import question

USER, TOOL = {"role": "user", "content": "A"}, {"role": "tool", "content": "B"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}
IMAGE = [{"type": "image"}]


def test_calls_results_and_named_messages_are_never_joined():
    messages = [USER, USER | {"name": "other"}, CALL, CALL, TOOL, TOOL]
    assert strict_roles.joined(messages) == messages


def test_parts_keep_their_order_and_a_system_message_with_an_image_stays():
    (message,) = strict_roles.joined([USER, USER | {"content": IMAGE}])
    assert [part.get("text") for part in message["content"]] == ["A", "\n\n", None]
    messages = [USER, {"role": "system", "content": IMAGE}]
    assert strict_roles.system_first(messages) == messages


def test_if_no_order_helps_the_first_error_is_raised():
    def refuse(config, tokenizer, messages):
        raise ValueError(len(messages))

    with pytest.raises(ValueError, match="2"):
        strict_roles.render(refuse, None, None, [USER, USER])


def test_a_port_that_is_no_services_address_is_still_vllms_to_judge(monkeypatch):
    readers = {"VLLM_PORT": (original := lambda: "vLLM's")}
    undo = service_links.ignore_a_uri(readers)
    monkeypatch.setenv("VLLM_PORT", "abc")
    assert readers["VLLM_PORT"]() == "vLLM's"
    undo()
    assert readers["VLLM_PORT"] is original


def send(ranks, tokens, spans=(), key=b"", loads=(0, 0)):
    ranks.sent(prompt := describe(b"", tokens, spans, key), rank := ranks.choose(prompt, loads))
    return rank


def test_a_request_follows_its_spans_and_yields_to_load():
    ranks, document = Ranks(2), list(range(1000))
    rank = send(ranks, [7, *document], [(1, 1001)])
    assert {send(ranks, [n, n, *document], [(2, 1002)], bytes([n])) for n in range(5)} == {rank}
    assert send(ranks, document, [(0, 1000)], loads=(9, 0) if rank == 0 else (0, 9)) == 1 - rank


def test_api_servers_agree_on_a_home_and_a_hot_conversation_is_shared_out():
    homes = [[send(Ranks(2), [1] * 300, key=bytes([n])) for n in range(20)] for _ in range(2)]
    assert (homes[0] == homes[1], set(homes[0])) == (True, {0, 1})
    ranks = Ranks(2)
    assert max(Counter(send(ranks, [1] * 900) for _ in range(300)).values()) <= 0.65 * 300
    ranks = Ranks(2)
    for number in range(500):
        send(ranks, [number] * 300, key=str(number).encode())
    assert max(Counter(send(ranks, [1] * 900) for _ in range(200)).values()) <= 0.65 * 200


def states():
    __import__("vllm.engine.arg_utils")
    vllm_patches.core.registry.registry.enforce_strict()
    return {one.name: (one.state, "Rust front end" in one.reason) for one in vllm_patches.status()}


@only_on(">=0.36")
def test_behind_the_rust_front_end_the_status_says_what_has_no_effect():
    rust = {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_PATCHES_SPAN_CACHE": "1"}
    in_front = [patch for patch in BUILT_IN if patch.check]
    found = patched(states, **rust, **{patch.toggle: "1" for patch in in_front}).value
    assert [found[patch.name] for patch in in_front] == [("unsupported", True)] * 6
    assert found["span_cache"] == ("applied", True)
    # Those that are only on by default do not stop a strict server.
    assert patched(states, **rust, VLLM_PATCHES_STRICT="1").value["strict_roles"] == ("unsupported", True)


def test_requests_that_have_ended_are_no_load_while_the_coordinator_is_silent(monkeypatch):
    monkeypatch.setattr(client, "_turns", lambda config: question.Turns())
    balancer = SimpleNamespace(core_engines=["a", "b"], lb_engines=[[0, 0], [0, 0]], client_count=1)
    balancer.engine_inflight, balancer.reqs_in_flight = Counter(a=0, b=0), {}
    balancer.vllm_config = SimpleNamespace(model_config=None)
    request = SimpleNamespace(request_id="1", data_parallel_rank=None, prompt_token_ids=list(range(300)))
    request.sampling_params = SimpleNamespace(extra_args=None)
    request.cache_salt = request.lora_request = None

    def as_told(self, request):
        return self.core_engines[request.data_parallel_rank]

    assert len({client.choose_engine(as_told, balancer, request) for _ in range(10)}) == 1
