"""Spans in a folder behind vLLM's offloading: across restarts and replicas, and when things go wrong."""

import json
import os
import shutil
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import httpx
import pytest
from packaging.version import Version

from tests.spans.drafters import build
from tests.spans.helpers import Case, difference, doc, engine, passes, scheduler_of, text
from tests.spans.offloading import empty_the_pool, on_disk, run_counting, settle, span_files, tiering
from tests.spans.reference import Reference
from tests.spans.server import serve
from vllm_patches.spans.features.offloading import fetching as offloading
from vllm_patches.spans.features.offloading import tiers

FIRST = Case.of(text(0, 5), doc(1, 100), doc(2, 79), text(5, 12))
MOVED = Case.of(text(1, 9), doc(2, 79), doc(1, 100), text(6, 12))
FILES = "vllm.v1.kv_offload.tiering.fs"


@pytest.fixture(scope="class")
def started(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tier")
    with engine(tiny("llama"), **on_disk(folder)) as llm:
        yield llm, folder


@pytest.fixture
def stored(started):
    """`FIRST`'s spans are in the folder, and nowhere else."""
    llm, folder = started
    empty_the_pool(llm, and_ram=True)
    for file in span_files(folder):
        file.rmdir() if file.is_dir() else file.unlink()
    FIRST.run(llm, 4)
    empty_the_pool(llm, and_ram=True)
    assert len(span_files(folder)) == 7 + 5
    return started


def retrain(model, change):
    from safetensors.torch import load_file, save_file

    file = Path(model) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.layers.0.self_attn.v_proj.weight"] += change
    file.unlink()
    save_file(weights, file, {"format": "pt"})


def copy_of(model, tmp_path):
    return str(shutil.copytree(model, tmp_path / "model"))


class TestOneEngine:
    """The engine has ended before any other test starts one, since a process has only one connector."""

    @pytest.mark.parametrize("damage", ["missing", "truncated", "unreadable"])
    def test_a_damaged_file_costs_a_recomputation(self, stored, reference, damage):
        llm, folder = stored
        file = span_files(folder)[3]
        os.truncate(file, 4096) if damage == "truncated" else file.unlink()
        if damage == "unreadable":
            file.mkdir()
        output, found = run_counting(llm, MOVED)
        assert found == {"disk": 1, "misses": 1}
        assert reference.error(output, MOVED.spans) < 1e-3
        empty_the_pool(llm, and_ram=True)
        assert run_counting(llm, MOVED)[1] == (found if damage == "unreadable" else {"disk": 2})

    @pytest.mark.parametrize("is_busy", [False, True])
    def test_an_engine_pauses_for_the_disks_threads_only_if_it_has_nothing_to_compute(self, stored, is_busy):
        llm, _ = stored
        cases = {"waits": MOVED} | ({"plain": Case(text(3, 10), [])} if is_busy else {})
        for name, case in cases.items():
            params = case.params(marked=bool(case.spans))
            llm.llm_engine.add_request(name, {"prompt_token_ids": case.tokens}, params)
        with mock.patch.object(tiers, "time") as clock:
            llm.llm_engine.step()
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
        assert clock.sleep.called != is_busy

    def test_a_disk_that_hangs_holds_up_no_other_request_and_its_own_only_for_a_time(self, stored, reference):
        llm, _ = stored
        from vllm.v1.kv_offload.tiering.fs.manager import batch_load_block

        answers, scheduler = threading.Event(), scheduler_of(llm)

        def hang(*args):
            answers.wait()
            batch_load_block(*args)

        with mock.patch(f"{FILES}.manager.batch_load_block", hang):
            try:
                with mock.patch.object(offloading, "MAX_WAIT_SECONDS", float("inf")):
                    for name, case in (("waits", MOVED), ("plain", Case(text(3, 10), []))):
                        params = case.params(4, marked=bool(case.spans))
                        llm.llm_engine.add_request(name, {"prompt_token_ids": case.tokens}, params)
                    ended = [
                        one.request_id for _ in range(9) for one in llm.llm_engine.step() if one.finished
                    ]
                    assert (ended, scheduler.get_request_counts()) == (["plain"], (0, 1))
                    assert scheduler.kv_cache_manager.usage == 0
                with mock.patch.object(offloading, "MAX_WAIT_SECONDS", 0):
                    (output,) = [one for _ in range(120) for one in llm.llm_engine.step() if one.finished]
            finally:
                answers.set()
            settle(llm)
        assert output.num_cached_tokens == 0
        assert reference.error(output, MOVED.spans, 4) < 1e-3

    @pytest.mark.parametrize("way", ["a worker's method", "directly, after a reset"])
    def test_a_trainers_own_way_to_change_weights_is_noticed_too(self, stored, way):
        llm, _ = stored
        (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
        weight = next(one.data for name, one in runner.get_model().named_parameters() if "o_proj" in name)
        original = weight.clone()
        assert run_counting(llm, FIRST)[1] == {"disk": 2}
        try:
            if way == "a worker's method":
                llm.collective_rpc(lambda worker: weight.add_(0.05) is None)
            else:
                empty_the_pool(llm)
                weight.add_(0.05)
            assert run_counting(llm, MOVED)[1] == {"misses": 2}
        finally:
            llm.collective_rpc(lambda worker: weight.copy_(original) is None)
        assert run_counting(llm, MOVED)[1] == {"ram": 2}


def test_the_library_loads_lists_and_removes_in_every_tier(tiny, tmp_path):
    with engine(tiny("llama"), {"VLLM_V1_SPANS_ROUTES": "1"}, **on_disk(tmp_path)) as llm:
        desk = scheduler_of(llm).span_cache.features["library"].desk

        FIRST.run(llm, 4)
        empty_the_pool(llm, and_ram=True)

        def places():
            return {span["tokens"]: span["place"] for span in desk.page(None, "").result()["data"]}

        desk.begin("call", [doc(1, 100), doc(2, 79), doc(3, 30)], None, False)
        desk.load("call")
        with passes(llm) as seen:
            settle(llm)
        removed, *_ = desk.end("call", True).result()
        assert sum(map(len, seen)) == 1 + 30
        assert places() == {length: ["gpu", "ram", "disk"] for length in (100, 79, 30)}
        assert desk.remove(removed["id"]).result() == {
            "removed_from": ["gpu", "ram", "disk"],
            "left_in": [],
            "in_use": 0,
        }
        empty_the_pool(llm)
        assert places() == {length: ["ram", "disk"] for length in (79, 30)}
        assert len(span_files(tmp_path)) == 5 + 2
        assert run_counting(llm, MOVED, 4)[1] == {"ram": 1, "misses": 1}


def test_a_drafters_weights_are_in_the_keys_since_its_kv_is_in_the_blocks(tiny, tmp_path):
    target, speculative = build("eagle", tiny, tmp_path)
    with engine(target, speculative_config=speculative, **on_disk(tmp_path / "tier")) as llm:
        cold = FIRST.run(llm)
        empty_the_pool(llm, and_ram=True)
        warm, found = run_counting(llm, FIRST)
        assert found == {"disk": 2}
        assert difference(cold, warm) < 1e-4
        llm.collective_rpc(lambda worker: worker.get_draft_model().model.fc.weight.data.add_(0.05) is None)
        assert run_counting(llm, MOVED)[1] == {"misses": 2}


@pytest.mark.matrix
def test_after_a_restart_spans_hit_unless_the_weights_or_their_settings_have_changed(tiny, tmp_path):
    model = copy_of(tiny("llama"), tmp_path)

    def first_request(**options):
        with engine(model, **on_disk(tmp_path / "tier"), **options) as llm:
            result = run_counting(llm, FIRST)
            settle(llm)
            return result

    (cold, _), (warm, found) = first_request(), first_request()
    # Older releases do not say where a load came from. A new engine's RAM is empty.
    assert found == {"disk" if Version(version("vllm")) >= Version("0.32") else "ram": 2}
    assert difference(cold, warm) < 1e-5
    other_rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    assert first_request(hf_overrides=other_rope)[1] == {"misses": 2}
    retrain(model, 0.05)
    output, found = first_request()
    assert found == {"misses": 2}
    assert Reference(model, [1]).error(output, FIRST.spans) < 1e-3


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_after_vllm_reloads_weights_nothing_old_is_spliced(tiny, tmp_path, is_offloaded):
    model = copy_of(tiny("qwen3"), tmp_path)
    with engine(model, **on_disk(tmp_path / "tier") if is_offloaded else {}) as llm:
        FIRST.run(llm, 4)
        # This one is admitted before the update, and computed after it.
        llm.llm_engine.add_request("waiting", {"prompt_token_ids": MOVED.tokens}, MOVED.params(4))
        retrain(model, 0.05)
        llm.collective_rpc("reload_weights")
        outputs = []
        while llm.llm_engine.has_unfinished_requests():
            outputs += llm.llm_engine.step()
        again, found = run_counting(llm, FIRST, 4)
    reference = Reference(model, [1])
    assert (outputs[-1].num_cached_tokens, found) == (0, {"gpu": 2})
    assert reference.error(outputs[-1], MOVED.spans, 4) < 1e-3
    assert reference.error(again, FIRST.spans, 4) < 1e-3


def test_an_adapter_is_known_by_its_content(tiny, tmp_path):
    from vllm.lora.request import LoRARequest

    from tests.spans.models.lora.test_lora import train

    model, folder = tiny("qwen3"), tmp_path / "adapter"
    folder.mkdir()
    adapter, options = LoRARequest("adapter", 1, str(folder)), {"enable_lora": True, "max_lora_rank": 8}
    old = train(model, folder, 0)
    with engine(model, **on_disk(tmp_path / "tier"), **options) as llm:
        FIRST.run(llm, lora=adapter)
        # The workers keep the old weights, whose spans must not be stored as those of the new files.
        new = train(model, folder, 1)
        empty_the_pool(llm)
        assert old.error(FIRST.run(llm, lora=adapter), FIRST.spans) < 1e-3
        settle(llm)
    with engine(model, **on_disk(tmp_path / "tier"), **options) as llm:
        output, found = run_counting(llm, MOVED, lora=adapter)
        assert found == {"misses": 2}
        assert new.error(output, MOVED.spans) < 1e-3
        train(model, folder, 0)
        llm.llm_engine.add_lora(LoRARequest("adapter", 1, str(folder), load_inplace=True))
        output, found = run_counting(llm, MOVED, lora=adapter)
        assert found == {"disk": 2}
        assert old.error(output, MOVED.spans) < 1e-3


def test_a_server_shares_spans_and_leaves_nothing_wrong_when_it_is_killed_while_writing(
    tiny, reference, tmp_path
):
    folder = tmp_path / "tier"
    many = [Case.of(text(0, 5), doc(f"killed {number}", 900), text(5, 12)) for number in range(6)]
    engine_id = uuid.uuid4().hex
    extra = tiering(folder)["kv_connector_extra_config"]
    transfer = json.dumps({"kv_connector_extra_config": extra, "engine_id": engine_id})
    arguments = ["--skip-tokenizer-init", "--block-size=16", "--max-model-len=2048", "--async-scheduling"]
    arguments += ["--kv-cache-memory-bytes=67108864", f"--kv-transfer-config={transfer}"]
    arguments += ["--kv-offloading-size=0.05"]

    def complete(case):
        body = {"prompt": case.tokens, "temperature": 0, "max_tokens": 3, "ignore_eos": True}
        body |= {"logprobs": 0, "return_tokens_as_token_ids": True, "return_token_ids": True}
        body |= {"vllm_xargs": case.markers | {"gap_length": 4}}
        return httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).json()

    def wait_for_files(count):
        deadline = time.monotonic() + 60
        while len(list(folder.rglob("*.bin*"))) < count:
            assert time.monotonic() < deadline

    with serve(tiny("llama"), tmp_path / "log", *arguments) as server:
        with engine(tiny("llama"), **on_disk(folder)) as replica:
            expected = MOVED.run(replica, 4).outputs[0]
            settle(replica)
        answer = complete(MOVED)
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 179 - 8
        (choice,) = answer["choices"]
        assert choice["token_ids"] == list(expected.token_ids)
        logprobs = [
            step[token].logprob for step, token in zip(expected.logprobs, expected.token_ids, strict=True)
        ]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-4)
        assert server.metric("span_cache_tier_hits_total", tier="disk") == 2
        # The server is idle by the time that it writes these.
        num_files = len(list(folder.rglob("*.bin")))
        complete(many[0])
        wait_for_files(num_files + 57)
        pool = ThreadPoolExecutor(len(many))
        for case in many[1:]:
            pool.submit(complete, case)
        wait_for_files(num_files + 57 + 10)
        os.killpg(server.process.pid, signal.SIGKILL)
        pool.shutdown()
    assert not list(Path("/dev/shm").glob(f"vllm_offload_{engine_id}*"))
    # Wherever the kill fell, this is what it leaves of a file that it cuts short.
    victim = span_files(folder)[-1]
    os.truncate(victim.rename(f"{victim}_1.tmp"), 4096)
    with engine(tiny("llama"), **on_disk(folder)) as restarted:
        outputs = [case.run(restarted, 4) for case in many]
    assert sum(output.num_cached_tokens for output in outputs) > 0
    assert max(reference.error(out, case.spans, 4) for out, case in zip(outputs, many, strict=True)) < 1e-3
