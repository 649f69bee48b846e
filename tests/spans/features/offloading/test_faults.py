"""Seeded faults in a folder behind real engines. No answer may change, and each span must be stored again."""

import contextlib
import errno
import json
import os
import random
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest

from tests.spans.helpers import Case, counter, difference, doc, engine, text
from tests.spans.offloading import empty_the_pool, on_disk, run_counting, settle, span_files, tiering
from tests.spans.server import SMALL_POOL, serve
from vllm_patches.spans.features.offloading import files

DOCUMENTS = [doc(number, 33 + number) for number in range(12)]
CASE = Case.of(text(0, 5), *DOCUMENTS, text(1, 3))
SMALL = {"max_model_len": 768}


def zeros(file, rng, other):
    overwrite(file, 0, bytes(file.stat().st_size))


def a_page_of_zeros(file, rng, other):
    overwrite(file, 0, bytes(4096))


def a_flipped_bit(file, rng, other):
    content = file.read_bytes()
    place = rng.randrange(len(content))
    overwrite(file, place, bytes([content[place] ^ 1 << rng.randrange(8)]))


def truncation(file, rng, other):
    os.truncate(file, rng.choice([0, 4096, rng.randrange(file.stat().st_size) | 1]) % file.stat().st_size)


def a_wrong_name(file, rng, other):
    file.write_bytes(other)


def deletion(file, rng, other):
    file.unlink()


def a_kill_in_mid_write(file, rng, other):
    os.truncate(file.rename(f"{file}_1.tmp"), rng.randrange(16384))


FAULTS = [zeros, a_page_of_zeros, a_flipped_bit, truncation, a_wrong_name, deletion, a_kill_in_mid_write]


def overwrite(file, place, data):
    with file.open("r+b") as opened:
        opened.seek(place)
        opened.write(data)


class Vandal:
    """It damages one file of each span, so that no fault hides behind another."""

    def __init__(self, llm, folder):
        self.folder, self.rng, self.counts, self.spans = folder, random.Random(0), Counter(), []
        for document in DOCUMENTS:
            before = set(span_files(folder))
            Case.of(text(0, 5), document, text(1, 3)).run(llm, 4)
            empty_the_pool(llm, and_ram=True)
            self.spans.append(sorted(set(span_files(folder)) - before))

    def strike(self):
        others = [span[0].read_bytes() for span in self.spans]
        for number, span in enumerate(self.spans):
            fault = self.rng.choice(FAULTS)
            fault(self.rng.choice(span), self.rng, others[number - 1])
            self.counts[fault.__name__] += 1

    def is_mended(self):
        with files.new_page() as page, contextlib.suppress(OSError):
            block = memoryview(bytearray(16384))
            return all(files.read(str(file), block, page, False) for span in self.spans for file in span)
        return False


def refusing_writes(kind):
    """Permissions do not bind root, and a test cannot mount a disk."""
    if kind == "full":
        return mock.patch.object(os, "writev", lambda descriptor, parts: os.write(descriptor, parts[1]))
    return mock.patch.object(files.os, "makedirs", side_effect=OSError(errno.EROFS, "Read-only file system"))


def test_a_thousand_faults_change_no_answer_and_the_spans_are_stored_again(tiny, tmp_path):
    with engine(tiny("llama"), **SMALL, **on_disk(tmp_path)) as llm:
        vandal = Vandal(llm, tmp_path)
        undamaged, found = run_counting(llm, CASE, 4)
        assert found == {"disk": len(DOCUMENTS)}
        for number in range(84):
            empty_the_pool(llm, and_ram=True)
            vandal.strike()
            if kind := {3: "full", 8: "read-only"}.get(number % 12):
                with refusing_writes(kind):
                    assert difference(CASE.run(llm, 4), undamaged) < 1e-4
                    empty_the_pool(llm, and_ram=True)
                assert not vandal.is_mended()
            output, found = run_counting(llm, CASE, 4)
            settle(llm)
            assert (difference(output, undamaged) < 1e-4, found) == (True, {"misses": len(DOCUMENTS)})
            assert vandal.is_mended()
        empty_the_pool(llm, and_ram=True)
        assert run_counting(llm, CASE, 4)[1] == {"disk": len(DOCUMENTS)}
        assert (vandal.counts.total(), len(vandal.counts)) == (1008, len(FAULTS))
        unsound = sum(
            vandal.counts[one.__name__] for one in (zeros, a_page_of_zeros, a_flipped_bit, a_wrong_name)
        )
        assert counter(llm, "damaged_files") >= unsound
        assert counter(llm, "failed_writes") >= 14 * len(DOCUMENTS)


def test_two_engines_that_meet_the_same_faults_both_answer_as_before(tiny, tmp_path):
    folder = tmp_path / "kv"
    arguments = [*SMALL_POOL, "--skip-tokenizer-init", f"--kv-transfer-config={json.dumps(tiering(folder))}"]
    body = {"prompt": CASE.tokens, "temperature": 0, "max_tokens": 3, "ignore_eos": True, "logprobs": 0}
    body |= {"return_tokens_as_token_ids": True, "vllm_xargs": CASE.markers | {"gap_length": 4}}

    def ask():
        answer = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).raise_for_status()
        return answer.json()["choices"][0]["logprobs"]["token_logprobs"]

    with (
        serve(tiny("llama"), tmp_path / "log", *arguments) as server,
        engine(tiny("llama"), **SMALL, **on_disk(folder)) as llm,
        ThreadPoolExecutor(1) as thread,
    ):
        vandal = Vandal(llm, folder)
        ours, theirs = CASE.run(llm, 4), ask()
        for number in range(12):
            empty_the_pool(llm, and_ram=True)
            # Its writes end soon after its answer.
            time.sleep(0.2)
            while not httpx.post(f"{server.url}/reset_prefix_cache?reset_external=true").json()["success"]:
                time.sleep(0.05)
            shutil.rmtree(folder) if number == 6 else vandal.strike()
            asked = thread.submit(ask)
            assert difference(CASE.run(llm, 4), ours) < 1e-4
            assert asked.result() == pytest.approx(theirs, abs=1e-4)
            settle(llm)
            deadline = time.monotonic() + 5
            while not vandal.is_mended():
                assert time.monotonic() < deadline
                # One may delete a damaged file just as the other replaces it. The next use mends that.
                empty_the_pool(llm, and_ram=True)
                CASE.run(llm, 4)
                settle(llm)
        assert server.metric("span_cache_damaged_files_total") + counter(llm, "damaged_files") > 30
