"""The span cache's arguments do not stop a vLLM that runs without it."""

import os
import subprocess
import sys

import pytest

import vllm_patches
from tests.patches.isolation import only_on, patched
from vllm_patches import Patch, Target

WAYS_OFF = {
    "all off": {"VLLM_PATCHES_ENABLED": "0", "VLLM_PATCHES_SPAN_CACHE": "1"},
    "turned off": {"VLLM_PATCHES_SPAN_CACHE": "0"},
    "left off": {},
    "unsupported": {"VLLM_PATCHES_SPAN_CACHE": "1"},
    "failed": {"VLLM_PATCHES_SPAN_CACHE": "1"},
}


def parser_of_vllm_serve():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def given_in_every_way(way, config_file):
    import vllm
    from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs

    if way == "unsupported":
        vllm_patches.revert_all()
        vllm.__version__ = "0.29.0"
        vllm_patches.apply_all()
    if way == "failed":
        os.environ["VLLM_PATCHES_SPAN_CACHE"] = "0"
        target = Target("vllm.v1.core.sched.scheduler", "Scheduler.schedule", replace=lambda old: old)
        vllm_patches.register(Patch(name="rival", purpose="Hold a target.", targets=[target]))
        os.environ["VLLM_PATCHES_SPAN_CACHE"] = "1"
        vllm_patches.apply_all()
    parser = parser_of_vllm_serve()
    # A patch can fail as late as this, when its flags are in the parser already.
    __import__("vllm.v1.core.sched.scheduler")
    flags = ["--gap-policy-name", "query_aware", "--gap-policy-config", '{"effort": 2}']
    built = [
        AsyncEngineArgs.from_cli_args(parser.parse_args(["serve", "model", *arguments]))
        for arguments in (flags, ["--config", config_file])
    ]
    for cls in (EngineArgs, AsyncEngineArgs):
        built.append(cls(gap_policy_name="query_aware", gap_policy_config={"effort": 2}))
    return [one.additional_config for one in built]


@only_on(">=0.30")
@pytest.mark.parametrize("way", WAYS_OFF)
def test_flags_a_config_file_and_keywords_are_ignored_with_one_warning(way, tmp_path):
    config_file = tmp_path / "config.yaml"
    config_file.write_text("gap-policy-name: query_aware\ngap-policy-config:\n  effort: 2\n")
    outcome = patched(given_in_every_way, way, str(config_file), **WAYS_OFF[way])
    assert outcome.value == [{}] * 4
    state = "disabled" if way.endswith("off") else way
    [warning] = [line for line in outcome.warnings if "gap_policy" in line]
    assert f"span_cache: ignoring gap_policy_name, gap_policy_config. The patch is {state}: " in warning


PROGRAM = """
import sys
from vllm import LLM
from vllm.v1.engine.llm_engine import LLMEngine

assert "vllm_patches" not in sys.modules
LLMEngine.from_engine_args = lambda engine_args, **_: sys.exit(f"started: {engine_args.additional_config}")
try:
    LLM(sys.argv[1], gap_policy_config={"effort": 2}, no_such_argument=1)
except TypeError as error:
    print(error, file=sys.stderr)
LLM(sys.argv[1], gap_policy_config={"effort": 2})
"""


@only_on(">=0.30")
def test_llm_ignores_them_in_a_program_that_never_imports_the_package(tmp_path):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    variables["VLLM_PATCHES_CPU_PLATFORM"] = "1"
    command = [sys.executable, "-c", PROGRAM, str(tmp_path)]
    said = subprocess.run(command, env=variables, capture_output=True, text=True).stderr
    assert "started: {}" in said
    assert "unexpected keyword argument 'no_such_argument'" in said
    assert said.count("span_cache: ignoring gap_policy_config") == 1
