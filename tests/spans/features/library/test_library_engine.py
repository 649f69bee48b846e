"""The routes in front of real engines in this process, which are stepped while a call waits."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tests.spans.helpers import Case, counter, difference, doc, engine, text

ROUTES = {"VLLM_V1_SPANS_ROUTES": "1"}
FIRST, SECOND = doc(1, 100), doc(2, 300)
CASE = Case.of(text(0, 23), FIRST, SECOND, text(5, 9))


def as_text(tokens):
    return " ".join(map(str, tokens))


def http(*llms):
    """A client of the routes, with each engine as a data-parallel rank. Words are tokens, in digits."""
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    from vllm_patches.spans.features.library import routes

    async def call(method, *arguments, engine):
        result = getattr(engine.llm_engine.engine_core.engine_core, method)(*arguments)
        rest(engine)
        return result.result(timeout=60) if isinstance(result, Future) else result

    tokenizer = SimpleNamespace(encode=lambda words, add_special_tokens: list(map(int, words.split())))
    app = FastAPI()
    app.state.engine_client = SimpleNamespace(
        engine_core=SimpleNamespace(
            _call_utility_async=call, core_engines=llms, engine_ranks_managed=range(len(llms))
        ),
        renderer=SimpleNamespace(tokenizer=tokenizer, _executor=None),
        model_config=llms[0].llm_engine.model_config,
        errored=False,
    )
    routes.add_to(app)
    return TestClient(app)


def rest(llm):
    core = llm.llm_engine.engine_core.engine_core
    while core.scheduler.has_requests() or core.batch_queue:
        llm.llm_engine.step()


def pin(client, *documents):
    return client.post("/v1/spans", json={"documents": list(map(as_text, documents)), "pin": True})


class TestOneEngine:
    """In a class, since the end of another engine in this process would end this one too."""

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny):
        options = {"async_scheduling": True, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 129}
        with engine(tiny("llama"), ROUTES | {"VLLM_V1_SPANS_AUDIT": "1"}, **options) as running:
            yield running

    @pytest.fixture
    def client(self, llm):
        connected = http(llm)
        yield connected
        for span in connected.get("/v1/spans").json()["data"]:
            connected.delete(f"/v1/spans/{span['id']}")
        assert llm.reset_prefix_cache()

    def test_loaded_kv_is_what_a_request_would_have_stored(self, llm, client, reference):
        assert [span["tokens"] for span in pin(client, FIRST, SECOND).json()["data"]] == [100, 300]
        output = CASE.run(llm, 4)
        assert output.num_cached_tokens == 400 - 2 * 4
        assert reference.error(output, CASE.spans, 4) < 1e-3

    def test_the_gauges_follow_an_engine_that_has_no_requests(self, llm, client):
        def gauges():
            names = ("stored_spans", "stored_blocks", "pinned_spans", "pinned_blocks")
            return [counter(llm, name) for name in names]

        first, _ = pin(client, FIRST, SECOND).json()["data"]
        assert gauges() == [2, 7 + 19, 2, 7 + 19]
        client.delete(f"/v1/spans/{first['id']}")
        assert gauges() == [1, 19, 1, 19]
        assert llm.reset_prefix_cache()
        rest(llm)
        assert gauges() == [0, 0, 1, 19]

    @pytest.mark.parametrize("way", ["pause", "reset first"])
    def test_after_a_weight_update_the_pins_hold_the_new_weights_kv(self, llm, client, way):
        def scale_values(factor):
            def scale(worker):
                for name, weight in worker.model_runner.get_model().named_parameters():
                    if "qkv_proj" in name:
                        weight.data *= factor

            llm.collective_rpc(scale)

        core = llm.llm_engine.engine_core.engine_core
        pin(client, FIRST, SECOND)
        old = CASE.run(llm, 4)
        rest(llm)
        if way == "pause":
            core.pause_scheduler()
            scale_values(2)
            core.resume_scheduler()
        else:
            assert llm.reset_prefix_cache()
            rest(llm)
            scale_values(2)
        try:
            Case.of(text(9, 5)).run(llm, marked=False)
            rest(llm)
            new, cold = CASE.run(llm, 4), CASE.run(llm, 4, salt="cold")
        finally:
            scale_values(0.5)
        assert new.num_cached_tokens == 400 - 2 * 4
        assert difference(new, cold) < 1e-3 < difference(new, old)


@pytest.mark.parametrize("kind", ["two block sizes", "M-RoPE", "draft model"])
def test_documents_are_loaded_and_removed_on_other_kinds_of_engine(tiny, tmp_path, kind):
    from tests import tiny_vision_models
    from tests.spans import drafters

    options = {"max_num_batched_tokens": 128, "max_model_len": 512}
    if kind == "draft model":
        model, options["speculative_config"] = drafters.build("draft_model", tiny, tmp_path)
    elif kind == "M-RoPE":
        model = tiny_vision_models.build("qwen3-vl", tmp_path)
        options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    else:
        model = tiny("gemma4")
    with engine(model, ROUTES, **options) as other:
        client = http(other)
        first, _ = pin(client, FIRST, SECOND).json()["data"]
        loaded, cold = CASE.run(other, 4), CASE.run(other, 4, salt="cold")
        assert (loaded.num_cached_tokens, first["place"]) == (400 - 2 * 4, ["gpu"])
        assert difference(loaded, cold) < 1e-3
        client.delete(f"/v1/spans/{first['id']}")
        # The prefix hit ends before the first document, and only the second is still stored.
        assert CASE.run(other, 4).num_cached_tokens <= 16 + 300 - 4


def test_if_one_rank_refuses_a_call_no_rank_stores_or_pins_anything(tiny):
    with engine(tiny("llama"), ROUTES, num_gpu_blocks_override=129) as full:
        assert pin(http(full), doc(7, 1000)).status_code == 200
        with engine(tiny("llama"), ROUTES) as roomy:
            refused = pin(http(roomy, full), FIRST)
            assert (refused.status_code, http(roomy).get("/v1/spans").json()["data"]) == (409, [])
            assert (counter(roomy, "pinned_blocks"), counter(roomy, "stored_tokens")) == (0, 0)
    assert refused.json()["error"]["message"].startswith("Data-parallel rank 1: Pins may take 64 blocks")


@pytest.mark.parametrize(
    ("variables", "options", "said"),
    [
        (ROUTES, {"enable_prefix_caching": False}, "(no_prefix_caching). Prefix caching is off."),
        ({"VLLM_V1_SPANS_ROUTES": "0"}, {}, "Set VLLM_V1_SPANS_ROUTES=1 where the engine runs"),
        (ROUTES | {"VLLM_PATCHES_SPAN_CACHE": "0"}, {}, "(engine_unpatched)"),
    ],
    ids=["steps aside", "routes off", "unpatched"],
)
def test_an_engine_that_stores_nothing_answers_with_the_reason(tiny, variables, options, said):
    with engine(tiny("llama"), variables, **options) as exact:
        client = http(exact)
        answers = [pin(client, FIRST), client.get("/v1/spans"), client.delete("/v1/spans/span-0")]
    assert [answer.status_code for answer in answers] == [501] * 3
    assert all(said in answer.json()["error"]["message"] for answer in answers)


@pytest.mark.parametrize(("value", "is_there"), [("", False), ("1", True)])
def test_vllms_server_has_the_routes_only_if_they_are_turned_on(real_vllm, monkeypatch, value, is_there):
    from fastapi import FastAPI
    from vllm.entrypoints import serve

    monkeypatch.setenv("VLLM_V1_SPANS_ROUTES", value)
    app = FastAPI()
    app.state.args = SimpleNamespace()
    serve.register_vllm_serve_api_routers(app)
    assert ("/v1/spans" in [getattr(route, "path", "") for route in app.routes]) == is_there
