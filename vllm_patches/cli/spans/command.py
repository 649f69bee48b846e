"""The `spans` subcommand's arguments and exit status."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Manage the documents of a server that was started with VLLM_V1_SPANS_ROUTES=1."
    actions = parser.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)
    add = actions.add_parser("add", help="store documents, so that their first request is a hit")
    sync = actions.add_parser("sync", help="store what is new in these files, and remove what has left them")
    for one in (add, sync):
        one.add_argument(
            "files",
            nargs="+",
            type=Path,
            metavar="PATH",
            help="a text file, a .jsonl or .json file, or a folder",
        )
        one.add_argument("--pin", action="store_true", help="keep them from being evicted")
        one.add_argument(
            "--exclude",
            action="append",
            default=[],
            metavar="PATTERN",
            help="leave out what matches, such as package.json or 'drafts/*.md'; may be repeated",
        )
        one.add_argument("--text-key", metavar="KEY", help="the key of a JSON record that has its text")
    listing = actions.add_parser("list", help="list the stored documents")
    listing.add_argument("--json", action="store_true", help="print JSON in place of the table")
    remove = actions.add_parser("remove", help="remove documents, pinned or not")
    unpin = actions.add_parser("unpin", help="let documents be evicted again")
    for one in (remove, unpin):
        one.add_argument("ids", nargs="+", metavar="ID", help="as printed by add or list")
    for one in (add, sync, listing):
        one.add_argument("--cache-salt", metavar="SALT", help="the cache_salt of the requests that use them")
    for one in (parser, add, sync, listing, remove, unpin):
        # These may come before or after the action, whose defaults would overwrite what came before.
        default = None if one is parser else argparse.SUPPRESS
        one.add_argument("--url", default=default, help="the server's address (required)")
        one.add_argument(
            "--api-key",
            default=default,
            metavar="KEY",
            help="the server's key (default: $VLLM_V1_SPANS_ADMIN_KEY, then $VLLM_API_KEY)",
        )
    parser.set_defaults(handler=_spans)


def _spans(arguments: argparse.Namespace) -> int:
    # Imported here so that the other commands do not wait for httpx.
    from vllm_patches.cli.connection import Connection
    from vllm_patches.cli.spans import actions
    from vllm_patches.corpus import files
    from vllm_patches.corpus.client import Client
    from vllm_patches.problem import Problem
    from vllm_patches.records import Unreadable, is_unicode
    from vllm_patches.spans.features.library import ADMIN_KEY

    try:
        if arguments.url is None:
            raise ValueError("--url is required, such as --url http://localhost:8000")
        connection = Connection(arguments.url, arguments.api_key, [ADMIN_KEY.name, "VLLM_API_KEY"])
        if not all(Path(one).parts for one in getattr(arguments, "exclude", ())):
            raise ValueError("--exclude needs a name or a pattern, such as '*.json'")
        if not is_unicode(getattr(arguments, "cache_salt", None) or ""):
            raise ValueError("--cache-salt is not UTF-8")
        for span_id in getattr(arguments, "ids", ()):
            if not is_unicode(span_id):
                raise ValueError(f"the id {span_id} is not UTF-8")
    except ValueError as error:
        actions.say(str(error))
        return 2
    client = Client(connection.call, getattr(arguments, "cache_salt", None), actions.say)
    try:
        if arguments.action in ("add", "sync"):
            with files.read(arguments.files, actions.say, arguments.exclude, arguments.text_key) as documents:
                is_done = getattr(actions, arguments.action)(client, documents, arguments.pin)
        elif arguments.action == "list":
            is_done = actions.show(client, arguments.json)
        else:
            is_done = getattr(actions, arguments.action)(client, arguments.ids)
    except Unreadable as error:
        actions.say(str(error))
        return 2
    except Problem as problem:
        actions.say(actions.explain(problem))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0 if is_done else 1
