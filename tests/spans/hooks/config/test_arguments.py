"""Gap policy arguments in programs that never import vllm_patches, and `vllm run-batch`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.spans.helpers import ENVIRONMENT

# Each case runs in a fork of one process that has imported vLLM, and has not loaded its plugins.
PROGRAM = """
import argparse, json, os, sys
{imports}

class Started(Exception):
    pass

def stop_before_the_engine_starts(engine_args, **_):
    raise Started(engine_args)

def by_llm(**arguments):
    from vllm.v1.engine.llm_engine import LLMEngine

    LLMEngine.from_engine_args = stop_before_the_engine_starts
    try:
        LLM(sys.argv[1], skip_tokenizer_init=True, **arguments)
    except Started as started:
        return started.args[0]

def by_namespace(**arguments):
    args = argparse.Namespace(model=sys.argv[1], skip_tokenizer_init=True, **arguments)
    return EngineArgs.from_cli_args(args)

assert "vllm_patches" not in sys.modules
for name, way, length in [("llm", by_llm, 7), ("namespace", by_namespace, 7), ("mistake", by_namespace, -1)]:
    if os.fork():
        os.wait()
        continue
    import vllm.model_executor.models.registry as models

    models._run_in_subprocess = lambda function: function()
    try:
        engine_args = way(gap_policy_name="span_aware", gap_policy_config=dict(gap_length=length))
        config = engine_args.create_engine_config()
        from vllm_patches.spans.hooks.config.arguments import gap_policy

        result = gap_policy(config).gap_length
    except Exception as error:
        result = repr(error)
    print("RESULT", json.dumps([name, result]), flush=True)
    os._exit(0)
"""


def run(*command, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    done = subprocess.run(command, env=env | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("imports", ["from vllm import LLM, EngineArgs", "from vllm import EngineArgs, LLM"])
def test_a_gap_policy_is_kept_though_plugins_load_only_as_the_arguments_are_read(tiny, imports):
    printed = run(sys.executable, "-c", PROGRAM.format(imports=imports), tiny("llama"), **ENVIRONMENT)
    results = dict(json.loads(line[7:]) for line in printed.splitlines() if line.startswith("RESULT "))
    assert (results["llm"], results["namespace"]) == (7, 7)
    assert "gap_length must be" in results["mistake"]


def test_run_batch_splices_marked_parts_and_refuses_only_the_line_with_a_bad_marker(tiny, tmp_path):
    document = "The lamp burned whale oil until the winter of the storm. " * 5

    def line(name, marker, **xargs):
        content = [{"type": "text", "text": words} for words in ("Read:", document, "Why?")]
        content[1]["cache_span"] = marker
        body = {"model": "model", "messages": [{"role": "user", "content": content}], "vllm_xargs": xargs}
        body |= {"max_tokens": 1, "temperature": 0, "logprobs": True}
        return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body})

    lines = [
        line("marked", True),
        line("unmarked", False),
        line("off", True, span_cache=False),
        line("bad", 7),
    ]
    given, written = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    given.write_text("\n".join(lines))
    command = [Path(sys.executable).with_name("vllm"), "run-batch", "-i", given, "-o", written]
    command += ["--model", tiny("llama", chat=True), "--served-model-name=model", "--dtype=float32"]
    command += ["--enforce-eager", "--max-model-len=256", "--num-gpu-blocks-override=96", "--max-num-seqs=8"]
    variables = {"VLLM_PATCHES_CPU_PLATFORM": "1", "VLLM_PATCHES_SPAN_CACHE": "1"}
    run(*command, "--gap-policy-name=none", **variables)

    results = {one["custom_id"]: one for one in map(json.loads, written.read_text().splitlines())}
    assert "cache_span must be true or false" in json.dumps(results.pop("bad")["error"])
    logprob = {
        name: result["response"]["body"]["choices"][0]["logprobs"]["content"][0]["logprob"]
        for name, result in results.items()
    }
    assert logprob["off"] == pytest.approx(logprob["unmarked"], abs=1e-4)
    assert logprob["marked"] != pytest.approx(logprob["unmarked"], abs=1e-3)
