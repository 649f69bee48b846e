"""The `spans` subcommand's arguments and exit status."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Manage the documents of a server that was started with VLLM_V1_SPANS_ROUTES=1."
    actions = parser.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)
    add = actions.add_parser("add", help="store documents, so that their first request is a hit")
    add.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="a text file, a .jsonl or .json file, or a folder"
    )
    add.add_argument("--pin", action="store_true", help="keep them from being evicted")
    listing = actions.add_parser("list", help="list the stored documents")
    remove = actions.add_parser("remove", help="remove documents, pinned or not")
    remove.add_argument("ids", nargs="+", metavar="ID", help="as printed by add or list")
    for one in (add, listing):
        one.add_argument("--cache-salt", metavar="SALT", help="the cache_salt of the requests that use them")
    for one in (parser, add, listing, remove):
        # These may come before or after the action, whose defaults would overwrite what came before.
        default = None if one is parser else argparse.SUPPRESS
        one.add_argument("--url", default=default, help="the server's address (required)")
        one.add_argument(
            "--api-key", default=default, metavar="KEY", help="the server's key (default: $VLLM_API_KEY)"
        )
    parser.set_defaults(handler=_spans)


def _spans(arguments: argparse.Namespace) -> int:
    # Imported here so that the other commands do not wait for httpx.
    from vllm_patches.cli.connection import Connection
    from vllm_patches.cli.problem import Problem
    from vllm_patches.cli.spans import actions, files
    from vllm_patches.records import Unreadable, is_unicode

    try:
        if arguments.url is None:
            raise ValueError("--url is required, such as --url http://localhost:8000")
        connection = Connection(arguments.url, arguments.api_key)
        if not is_unicode(getattr(arguments, "cache_salt", None) or ""):
            raise ValueError("--cache-salt is not UTF-8")
        for span_id in getattr(arguments, "ids", ()):
            if not is_unicode(span_id):
                raise ValueError(f"the id {span_id} is not UTF-8")
    except ValueError as error:
        actions.say(str(error))
        return 2
    try:
        if arguments.action == "add":
            with files.read(arguments.files, lambda what: actions.say(f"skipped: {what}")) as documents:
                is_done = actions.add(connection, documents, arguments.pin, arguments.cache_salt)
        elif arguments.action == "remove":
            is_done = actions.remove(connection, arguments.ids)
        else:
            is_done = actions.show(connection, arguments.cache_salt)
    except Unreadable as error:
        actions.say(str(error))
        return 2
    except Problem as problem:
        actions.say(actions.explain(problem))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0 if is_done else 1
