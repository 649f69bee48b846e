"""The engine's configuration on vLLM's CUDA platform, with CUDA graphs on, with the patches off and on."""

import json
import os
import subprocess
import sys

import pytest

from tests.cuda_platform import cases
from vllm_patches.core.guards import release_of, vllm_version
from vllm_patches.spans.hooks.config.spare_rows import NUM_SPARE_ROWS

pytestmark = pytest.mark.matrix

RELEASE = release_of(vllm_version()) or (sys.maxsize,)
HAS_ACTIVE_LIMIT = RELEASE >= (0, 32)
# Before these releases stock vLLM refuses the feature, or needs another package for it.
STOCK_SINCE = {"8_active": (0, 32), "suffix": (0, 35)}
# Before these the span cache steps aside for the method, and leaves the configuration alone.
SPLICED_SINCE = dict.fromkeys(cases.METHODS, (0, 33)) | {"plain": (0,)}
NAMES = [name for name in cases.NAMES if all(STOCK_SINCE.get(one, ()) <= RELEASE for one in name.split("+"))]


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("cuda")
    (folder / "cases.json").write_text(json.dumps({name: cases.build(name, folder) for name in NAMES}))
    env = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "CUDA_"))}
    env |= {"HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CACHE_ROOT": str(folder / "cache")}
    command = [sys.executable, "-m", "tests.cuda_platform.configure", folder]
    done = subprocess.run(
        command, env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return [json.loads((folder / f"{run}.json").read_text()) for run in ("stock", "patched")]


def both(results, name):
    stock, patched = (run[name] for run in results)
    assert "error" not in stock, f"with the patches off: {stock['error']}"
    assert "error" not in patched, f"with the patches on: {patched['error']}"
    return stock, patched


def is_spliced(name):
    return SPLICED_SINCE[name.partition("+")[0]] <= RELEASE


@pytest.mark.parametrize("name", NAMES)
def test_what_stock_vllm_accepts_starts_with_the_users_limits_and_graphs(results, name):
    stock, patched = both(results, name)
    assert (stock["wrapped"], patched["wrapped"]) == (False, True)
    assert stock["platform"] == patched["platform"] == "NvmlCudaPlatform"
    assert patched["front_end"] == patched["engine"] == patched["built_again"]

    before, after = stock["engine"], patched["engine"]
    assert before["graph_mode"].startswith("FULL")
    assert before["cudagraph_capture_sizes"]
    # A drafter's one-token graphs go up to the number of rows, and vLLM's list of all sizes includes them.
    may_differ = {
        "rows",
        *(("drafter_graphs", "cudagraph_capture_sizes") if before["drafter_graphs"] else ()),
    }
    for key in before.keys() - may_differ:
        assert after[key] == before[key], key
    assert max(after["drafter_graphs"], default=0) >= max(before["drafter_graphs"], default=0)


@pytest.mark.parametrize("name", NAMES)
def test_the_spare_rows_are_added_once_and_as_far_as_a_step_has_room(results, name):
    before, after = (run["engine"] for run in both(results, name))
    room = before["tokens"] // (1 + cases.NUM_DRAFTS if "lora" in name else 1)
    with_spare_rows = min(before["seats"] + NUM_SPARE_ROWS, room)
    assert after["rows"] == (with_spare_rows if HAS_ACTIVE_LIMIT and is_spliced(name) else before["rows"])


@pytest.mark.parametrize("name", [name for name in NAMES if "share" in name])
def test_sharing_takes_the_attention_backend_only_where_it_can_serve(results, name):
    stock, patched = both(results, name)
    can_share = name.startswith(("plain", "ngram", "suffix")) and "per_head" not in name and is_spliced(name)
    assert stock["backend"] == "FlashAttentionBackend"
    assert patched["backend"] == ("SharedAttentionBackend" if can_share else stock["backend"])
