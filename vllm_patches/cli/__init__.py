"""The `vllm-patches` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_patches.bench import command as bench
from vllm_patches.cli import status as report

HOOK_PATH = str(Path(__file__).resolve().parents[1] / "hook")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-patches", description="Small, guarded patches for vLLM.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    status = commands.add_parser("status", help="import what the patches change, and report on each")
    status.add_argument("--json", action="store_true", help="print JSON in place of the table")
    status.set_defaults(handler=_status)

    run = commands.add_parser("run", help="run a command whose Pythons are patched as they import vLLM")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    run.set_defaults(handler=_run)

    hook_path = commands.add_parser("hook-path", help="print the folder to put on PYTHONPATH in place of run")
    hook_path.set_defaults(handler=_hook_path)

    bench.add_arguments(commands.add_parser("bench", help="measure the span cache's speed and quality"))

    arguments = parser.parse_args(argv)
    return arguments.handler(arguments)


def _status(arguments: argparse.Namespace) -> int:
    found = report.collect()
    print(found.as_json() if arguments.json else found.as_table())
    return 0 if found.ok else 1


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        print(
            "vllm-patches run: give a command, as in: vllm-patches run -- vllm serve MODEL", file=sys.stderr
        )
        return 2
    existing = os.environ.get("PYTHONPATH")
    others = [folder for folder in existing.split(os.pathsep) if folder != HOOK_PATH] if existing else []
    # Python ignores this signal, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        # The command takes this process over, so that signals and the exit status are its own.
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": os.pathsep.join([HOOK_PATH, *others])})
    except OSError as error:
        print(f"vllm-patches run: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _hook_path(arguments: argparse.Namespace) -> int:
    print(HOOK_PATH)
    return 0
