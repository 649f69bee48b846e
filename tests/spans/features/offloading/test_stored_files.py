"""What a span's file holds, now and in format 1."""

import shutil
from pathlib import Path

import pytest
import xxhash

from tests.spans.features.offloading import format_1
from tests.spans.helpers import Case, counter, doc, engine, text
from tests.spans.offloading import empty_the_pool, on_disk, run_counting, settle, span_files
from tests.spans.reference import Reference
from vllm_patches.spans.settings import TRANSIENT_SALT

BLOCK_BYTES = 16384


def test_a_folder_in_format_1_hits_and_is_sealed_as_it_is_read(real_vllm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "format-1")
    before, case = {file: file.read_bytes() for file in span_files(folder)}, format_1.CASE
    assert list(map(len, before.values())) == [BLOCK_BYTES] * 3
    # As a kill would leave it while the first file is being sealed.
    Path(f"{next(iter(before))}_1.tmp").write_bytes(b"half")
    with engine(model := format_1.build_model(), **on_disk(folder)) as llm:
        for _ in range(2):
            output, found = run_counting(llm, case, 4)
            assert (found, output.num_cached_tokens) == ({"disk": 1}, 40 - 4)
            assert Reference(model, [1]).error(output, case.spans, 4) < 1e-3
            empty_the_pool(llm, and_ram=True)
    for file, block in before.items():
        # As docs/offloading.md gives it.
        digest = xxhash.xxh3_128(f"{file.parent.name}/{file.name}".encode() + block).digest()
        assert file.read_bytes() == block + (b"vllm-patches span 2\n" + digest).ljust(4096, b"\0")


@pytest.mark.parametrize("more", [{}, {"block_size": 64}], ids=["a block in a file", "four blocks in a file"])
def test_a_files_bytes_do_not_depend_on_what_its_blocks_held_before(tiny, tmp_path, more):
    case, contents = Case.of(text(0, 5), doc(1, 70), text(5, 12)), []
    with engine(
        tiny("llama"), num_gpu_blocks_override=33, max_model_len=512, **on_disk(tmp_path, **more)
    ) as llm:
        for other_tenant in ("a", "b"):
            Case.of(text(other_tenant, 508)).run(llm, marked=False, salt=other_tenant)
            empty_the_pool(llm, and_ram=True)
            case.run(llm, 4)
            empty_the_pool(llm, and_ram=True)
            assert run_counting(llm, case, 4)[1] == {"disk": 1}
            empty_the_pool(llm, and_ram=True)
            contents.append({file: file.read_bytes() for file in span_files(tmp_path)})
            for file in span_files(tmp_path):
                file.unlink()
    assert len(contents[0]) == (2 if more else 5)
    assert contents[0] == contents[1]


def test_the_folder_keeps_to_its_limit_and_the_least_recently_used_spans_go(tiny, tmp_path):
    limit = 10 * 4 * (BLOCK_BYTES + 4096)
    (foreign := tmp_path / "notes.bin").write_bytes(bytes(limit))

    def case(number):
        return Case.of(text(f"lead {number}", 5), doc(number, 60), text(5, 3))

    with engine(tiny("llama"), {"VLLM_V1_SPANS_DISK_LIMIT": str(limit)}, **on_disk(tmp_path)) as llm:
        case(0).run(llm, 4)
        settle(llm)
        first = {file: file.stat().st_mtime_ns for file in span_files(tmp_path)}
        for number in range(1, 30):
            case(number).run(llm, 4)
            empty_the_pool(llm)
            assert run_counting(llm, case(0), 4)[1] == {"ram": 1}
            settle(llm)
            assert sum(file.stat().st_size for file in span_files(tmp_path)) <= limit
        # The span that was used only from RAM has never lost its files.
        assert all(file.stat().st_mtime_ns == written for file, written in first.items())
        empty_the_pool(llm, and_ram=True)
        found = [run_counting(llm, case(number), 4)[1] for number in (0, 29, 21, 20)]
        assert found == [{"disk": 1}] * 3 + [{"misses": 1}]
        settle(llm)
        num_files = len(list(tmp_path.rglob("*.bin")))
        Case.of(text("doctor", 40), doc("doctor", 60), text(5, 3)).run(llm, 4, salt=f"{TRANSIENT_SALT}1")
        settle(llm)
        assert (len(list(tmp_path.rglob("*.bin"))), counter(llm, "failed_writes")) == (num_files, 0)
    assert foreign.stat().st_size == limit
