"""The folder's limit, with several writers and whatever happens to the folder."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.spans.offloading import span_files
from vllm_patches.spans.features.offloading import ledger
from vllm_patches.spans.features.offloading.ledger import FILE_NAME, Ledger

SIZE = 1000


def path_of(root, seed):
    key = random.Random(seed).randbytes(24).hex()
    return str(root / "model_r0" / key[:3] / f"{key[3:5]}_g0" / f"{key}{b'spanblck'.hex()}.bin")


def put(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(bytes(SIZE))


def write(writer, root, seed):
    with writer.room_for([path := path_of(root, seed)], SIZE):
        put(path)


def test_several_writers_keep_to_one_limit(tmp_path):
    def run(name):
        writer = Ledger(str(tmp_path), 20 * SIZE)
        for number in range(60):
            write(writer, tmp_path, f"{name} {number}")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, "abcd"))
    assert len(span_files(tmp_path)) == 20


@pytest.mark.parametrize("fault", ["deleted", "damaged"])
def test_the_table_is_made_again_from_the_files_and_others_files_stay(tmp_path, fault):
    for number in range(30):
        write(Ledger(str(tmp_path), 100 * SIZE), tmp_path, number)
    ours = path_of(tmp_path, 0)
    foreign = [ours.replace(b"spanblck".hex(), "0" * 16), f"{ours}.backup", str(tmp_path / Path(ours).name)]
    for path in (*foreign, abandoned := f"{ours}_1.tmp"):
        put(path)
        os.utime(path, (0, 0))
    (tmp_path / FILE_NAME).unlink() if fault == "deleted" else (tmp_path / FILE_NAME).write_bytes(b"x" * 9000)
    Ledger(str(tmp_path), 10 * SIZE).upkeep()
    assert len(span_files(tmp_path / "model_r0")) == 10
    assert list(map(os.path.exists, (*foreign, abandoned))) == [True, True, True, False]


def test_the_default_leaves_a_fifth_of_the_disk(tmp_path, monkeypatch):
    def disk_usage(root):
        return SimpleNamespace(free=50 * SIZE - SIZE * len(span_files(tmp_path)))

    monkeypatch.setattr(ledger.shutil, "disk_usage", disk_usage)
    writer = Ledger(str(tmp_path), 0)
    for number in range(80):
        write(writer, tmp_path, number)
    assert len(span_files(tmp_path)) == 40


def test_a_folder_that_was_emptied_fills_again(tmp_path):
    writer = Ledger(str(root := tmp_path / "kv"), 5 * SIZE)
    write(writer, root, "first")
    shutil.rmtree(root)
    for number in range(9):
        write(writer, root, number)
    assert len(span_files(root)) == 5
