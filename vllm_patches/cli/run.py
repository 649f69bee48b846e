"""`vllm-patches run` and `vllm-patches hook-path`: put the `sitecustomize` hook on a command's path."""

import argparse
import os
import signal
import sys
from pathlib import Path

HOOK_PATH = str(Path(__file__).resolve().parents[1] / "hook")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    parser.set_defaults(handler=_run)


def add_hook_path_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler=_hook_path)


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
