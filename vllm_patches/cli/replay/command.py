"""The `replay` subcommand's arguments and exit status."""

import argparse
import itertools
import json
import sys
from pathlib import Path

from vllm_patches.cli.estimate import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Send some of a log's requests to a server, with spans and without, and compare."
    parser.add_argument(
        "log", type=Path, metavar="LOG", help="JSON Lines, with a request's body on each line"
    )
    parser.add_argument("--url", required=True, help="the server's address, such as http://localhost:8000")
    parser.add_argument("--api-key", metavar="KEY", help="the server's key (default: $VLLM_API_KEY)")
    parser.add_argument(
        "--requests", type=count, default=50, metavar="N", help="how many in a row (default: 50)"
    )
    parser.add_argument("--start", type=count, default=1, metavar="LINE", help="the first line to send")
    parser.add_argument(
        "--max-tokens", type=count, default=64, metavar="N", help="of an answer (default: 64)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the report")
    parser.set_defaults(handler=_replay)


def _replay(arguments: argparse.Namespace) -> int:
    # Imported here so that the other commands do not wait for httpx.
    from vllm_patches.cli.connection import Connection
    from vllm_patches.cli.replay import report
    from vllm_patches.cli.replay.sending import compare
    from vllm_patches.problem import Problem
    from vllm_patches.records import Unreadable, escaped
    from vllm_patches.traffic import log

    def fail(problem: str, status: int) -> int:
        print(f"vllm-patches replay: {escaped(problem)}", file=sys.stderr)
        return status

    skipped = log.Skipped()
    try:
        connection = Connection(arguments.url, arguments.api_key)
        lines = (line for line in log.read(arguments.log, skipped) if line.number >= arguments.start)
        if not (sample := list(itertools.islice(lines, arguments.requests))):
            raise Unreadable(f"it has no request from line {arguments.start} on")
        found = compare(connection, sample, arguments.max_tokens, skipped)
    except ValueError as error:
        return fail(str(error), 2)
    except Unreadable as error:
        return fail(f"{arguments.log}: {error}", 2)
    except Problem as problem:
        return fail(f"{problem.cause} {problem.remedy}", 1)
    except KeyboardInterrupt:
        return 130
    if not found:
        return fail(". ".join(["the server took no request", *skipped]), 1)
    print(json.dumps(report.as_json(found, skipped)) if arguments.json else report.as_text(found, skipped))
    return 0
