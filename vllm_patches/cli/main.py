"""The command line's parser. Each subcommand adds its own arguments, and names the function that runs it."""

import argparse
from collections.abc import Sequence

from vllm_patches.cli import bench, estimate, run, status, version
from vllm_patches.cli.doctor import command as doctor
from vllm_patches.cli.replay import command as replay
from vllm_patches.cli.spans import command as spans

_COMMANDS = {
    "estimate": (estimate.add_arguments, "work out from a request log whether the span cache would pay"),
    "replay": (replay.add_arguments, "compare a log's answers and times on a server, with spans and without"),
    "status": (status.add_arguments, "import what the patches change, and report on each"),
    "doctor": (doctor.add_arguments, "check that spans work on a running server"),
    "spans": (spans.add_arguments, "load, list and remove a running server's stored documents"),
    "run": (run.add_arguments, "run a command whose Pythons are patched as they import vLLM"),
    "hook-path": (run.add_hook_path_arguments, "print the folder to put on PYTHONPATH in place of run"),
    "bench": (bench.add_arguments, "measure the span cache's speed and quality"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-patches", description="Small, guarded patches for vLLM.")
    parser.add_argument("--version", action=version.Print, nargs=0, help="print this package's version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (add_arguments, summary) in _COMMANDS.items():
        add_arguments(commands.add_parser(name, help=summary))
    arguments = parser.parse_args(argv)
    return arguments.handler(arguments)
