"""The `estimate` subcommand's arguments and exit status."""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any


def count(text: str) -> int:
    digits = text.replace(",", "").replace("_", "")
    if not digits.isdecimal() or not int(digits):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(digits)


def _pool_tokens(text: str) -> int:
    if not 1024 <= count(text) <= 50_000_000:
        raise argparse.ArgumentTypeError("it must be from 1,024 to 50,000,000")
    return count(text)


def _options(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):
        raise argparse.ArgumentTypeError("it must be a JSON object") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Replay a request log through vLLM's scheduler. It needs no weights and no GPU."
    parser.add_argument(
        "log", type=Path, metavar="LOG", help="JSON Lines, with a request's body on each line"
    )
    parser.add_argument(
        "--model", required=True, help="its name or folder, for the tokenizer and chat template"
    )
    parser.add_argument(
        "--pool-tokens",
        type=_pool_tokens,
        default=400_000,
        metavar="N",
        help="the KV cache's size, as vLLM logs it at its start (default: 400,000)",
    )
    parser.add_argument(
        "--engine-args", type=_options, default={}, metavar="JSON", help='such as {"trust_remote_code": true}'
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the report")
    parser.set_defaults(handler=_estimate)


def _estimate(arguments: argparse.Namespace) -> int:
    from vllm_patches.records import Unreadable
    from vllm_patches.traffic import log

    skipped = log.Skipped()
    try:
        lines = log.read(arguments.log, skipped)
        # A file that is no log is refused before vLLM is imported.
        lines = itertools.chain([next(lines)], lines)
        if not (config := _configure(arguments)):
            return 2
        from vllm_patches.traffic import estimate, report

        found = estimate.estimate(lines, skipped, config, arguments.pool_tokens)
    except Unreadable as error:
        return _fail(f"{arguments.log}: {error}")
    except KeyboardInterrupt:
        return 130
    if not found.requests:
        return _fail(". ".join([f"{arguments.log}: no line could be used", *skipped]))
    model = arguments.model
    print(json.dumps(report.as_json(found, model)) if arguments.json else report.as_text(found, model))
    return 0


def _configure(arguments: argparse.Namespace) -> Any:
    from vllm_patches.core.log import logger

    logger.setLevel("ERROR")
    try:
        from vllm_patches.traffic import weightless

        return weightless.configure(arguments.model, arguments.engine_args)
    except ImportError as error:
        _fail(f"it needs vLLM, which cannot be imported: {error}")
    except weightless.CannotEstimate as error:
        _fail(str(error))
    except (OSError, TypeError, ValueError) as error:
        _fail(f"--model {arguments.model}: {' '.join(str(error).split())[:400]}")
    return None


def _fail(problem: str) -> int:
    from vllm_patches.records import escaped

    print(f"vllm-patches estimate: {escaped(problem)}", file=sys.stderr)
    return 2
