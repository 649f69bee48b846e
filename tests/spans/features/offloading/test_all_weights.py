"""Stored keys name the weights that kernels keep and those of other ranks, and not today's date."""

import datetime
import json
import re
from types import SimpleNamespace
from unittest import mock

import torch

from tests.spans.offloading import tiering
from tests.spans.server import SMALL_POOL, serve
from vllm_patches.bench.samples import MODEL, REVISION
from vllm_patches.spans.features.offloading.all_weights import kept_by_kernels, name_in
from vllm_patches.spans.planning.anchor import anchor_tokens


def test_weights_that_a_kernel_keeps_are_found_and_its_scratch_space_is_not():
    layer = torch.nn.Linear(2, 2)
    wrapped = SimpleNamespace(storage=SimpleNamespace(data=torch.ones(3)))
    layer.quant_method = SimpleNamespace(
        w13_weight=wrapped, workspace=torch.ones(3), weight=layer.weight.data
    )
    found = [name for name, _ in kept_by_kernels(torch.nn.Sequential(layer))]
    assert found == ["0.quant_method.w13_weight.storage.data"]


def test_files_of_format_1_go_to_the_first_weights_that_meet_them_and_to_no_others(tmp_path):
    folder = SimpleNamespace(path=tmp_path / "model", is_writable=True, block_bytes=10)
    folder.path.mkdir()
    assert name_in(folder, b"part", b"first") == b"first"
    (file := tmp_path / "model_r0/000/00_g0" / f"{'0' * 48}{b'spanblck'.hex()}.bin").parent.mkdir(
        parents=True
    )
    file.write_bytes(bytes(10))
    assert [name_in(folder, b"part", whole) for whole in (b"first", b"other", b"first")] == [
        b"part",
        b"other",
        b"part",
    ]


def test_the_anchor_is_the_same_on_every_day():
    from transformers import AutoTokenizer

    tokenizer, anchors = AutoTokenizer.from_pretrained(MODEL, revision=REVISION), []
    tokenizer.chat_template = "Today is {{ strftime_now('%d %B %Y') }}. User: {{ messages[-1].content }}"
    for day in (1, 2):
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime.datetime(2030, 1, day)
            anchors.append(anchor_tokens(tokenizer, None, 2048))
    assert anchors[0] == anchors[1]
    assert tokenizer.decode(anchors[0]).startswith("Today is 26 July 2024. User:")


def test_data_parallel_ranks_that_share_their_experts_share_one_fingerprint(tiny, tmp_path):
    arguments = [*SMALL_POOL, "--data-parallel-size=2", "--enable-expert-parallel", "--api-server-count=1"]
    arguments += ["--skip-tokenizer-init", f"--kv-transfer-config={json.dumps(tiering(tmp_path / 'kv'))}"]
    with serve(tiny("mixtral"), tmp_path / "log", *arguments) as server:
        first, second = re.findall(r"under the fingerprint (\w+)", server.log.read_text())
    # Each rank has other experts, so their own fingerprints differ.
    assert first == second
