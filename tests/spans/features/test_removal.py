"""A feature is a folder and a line. Without both, the span cache still reuses documents."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from vllm_patches.spans.feature_list import FOLDERS

ROOT = Path(__file__).parents[3]


def test_each_features_folder_can_be_deleted(tiny, tmp_path):
    for folder in FOLDERS:
        spans = shutil.copytree(ROOT / "vllm_patches", tmp_path / folder / "vllm_patches") / "spans"
        shutil.rmtree(spans.joinpath(*folder.split(".")))
        listing = spans / "feature_list.py"
        listing.write_text(listing.read_text().replace(f'    "{folder}",\n', ""))
    command = [sys.executable, "-m", "tests.spans.features.without_each", tiny("llama")]
    command += [str(tmp_path / folder) for folder in FOLDERS]
    ran = subprocess.run(command, cwd=ROOT, env=os.environ, capture_output=True, text=True, check=True)
    found = re.findall(r"^reused (\S+) (\d+) (\d+)$", ran.stdout, re.MULTILINE)
    assert [row[:2] for row in found] == [(folder, str(len(FOLDERS) - 1)) for folder in FOLDERS], ran.stderr[
        -4000:
    ]
    assert all(int(reused) > 150 for *_, reused in found)
