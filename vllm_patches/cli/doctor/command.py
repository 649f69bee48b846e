"""The `doctor` subcommand's arguments and exit status."""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Check that spans work on a running vLLM server. The exit status is 0 only if so."
    parser.add_argument("--url", required=True, help="the server's address, such as http://localhost:8000")
    parser.add_argument("--api-key", metavar="KEY", help="the server's key (default: $VLLM_API_KEY)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--quick", action="store_true", help="check only that documents are reused")
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    # Imported here so that the other commands do not wait for httpx.
    from vllm_patches.cli.connection import Connection
    from vllm_patches.cli.doctor.examination import examine

    try:
        connection = Connection(arguments.url, arguments.api_key)
    except ValueError as error:
        print(f"vllm-patches doctor: {error}", file=sys.stderr)
        return 2
    report = examine(connection, arguments.quick)
    print(report.as_json() if arguments.json else report.as_table())
    return 0 if report.ok else 1
