"""The `bench` subcommand. Until it runs, it imports nothing that needs vLLM."""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_patches.bench import data, sets
from vllm_patches.bench.data import BenchError, Example
from vllm_patches.cli.table import table

_GAPS, _DOCUMENTS = (0, 16, 32), 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Compare stock vLLM, with its prefix cache, against the span cache's gaps and policies."
    )
    add = parser.add_argument
    add("--model", required=True, help="a model's name or folder")
    source = parser.add_mutually_exclusive_group().add_argument
    source(
        "--data", type=Path, metavar="FILE", help="SQuAD JSON or JSON Lines (default: 16 built-in questions)"
    )
    source("--set", choices=sets.NAMES, metavar="NAME", help=f"generated data: {', '.join(sets.NAMES)}")
    add("--seed", type=_number(0), default=0, metavar="N", help="generates or samples the data (default: 0)")
    add(
        "--length",
        type=_number(1),
        metavar="TOKENS",
        help=f"of a generated document, roughly (default: {sets.LENGTH})",
    )
    add("--gaps", type=_number(0), nargs="+", default=[], metavar="N", help="gap lengths to compare")
    add(
        "--policies",
        nargs="+",
        default=[],
        metavar="NAME[=JSON]",
        help="policies to compare: default, a built-in name or module:Class, with its settings "
        "(with neither option: --gaps 0 16 32 --policies default)",
    )
    add("--questions", type=_number(1), default=100, metavar="N", help="use at most this many (default: 100)")
    add(
        "--documents",
        type=_number(1),
        metavar="N",
        help=f"in a prompt, except JSON Lines (default: {_DOCUMENTS}, or {sets.DOCUMENTS} with --set)",
    )
    add(
        "--timed",
        type=_number(0),
        default=5,
        metavar="N",
        help="questions timed one by one; 0 for no timing and no plot (default: 5)",
    )
    add(
        "--batch",
        type=_number(1),
        default=4,
        metavar="N",
        help="requests at a time, for throughput (default: 4)",
    )
    add(
        "--engine-args",
        type=_object,
        default={},
        metavar="JSON",
        help="""for LLM(), as '{"dtype": "half"}'""",
    )
    add(
        "--output",
        type=Path,
        default=Path("span-bench"),
        metavar="NAME",
        help="writes NAME.json and NAME.png",
    )
    parser.set_defaults(handler=_handle)


def _handle(arguments: argparse.Namespace) -> int:
    try:
        _bench(arguments)
    except BenchError as error:
        print(f"vllm-patches bench: {error}", file=sys.stderr)
        return 2
    return 0


def _bench(arguments: argparse.Namespace) -> None:
    examples = _examples(arguments)
    json_file, plot_file = _output_files(arguments.output, arguments.data)
    if not find_spec("vllm"):
        raise BenchError("vLLM is not installed")
    can_plot = arguments.timed and find_spec("matplotlib")
    if arguments.timed and not can_plot:
        print("matplotlib is not installed, so there will be no plot", file=sys.stderr)
    from vllm_patches.bench import measure, modes, report
    from vllm_patches.bench.engine import Engine, prepare_environment
    from vllm_patches.core.guards import vllm_version

    # First, because a policy's module may import vLLM.
    prepare_environment()
    compared = [*sorted({*arguments.gaps}), *map(modes.policy, dict.fromkeys(arguments.policies))]
    print(f"Starting vLLM with {arguments.model} ...", file=sys.stderr)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            engine = Engine(arguments.model, **arguments.engine_args)
        except (OSError, TypeError, ValueError) as error:
            raise BenchError(f"vLLM did not start: {error}") from error
        with contextlib.closing(engine):
            rows = measure.compare(
                engine, examples, compared or [*_GAPS, modes.DEFAULT], arguments.timed, arguments.batch
            )
    setup = {
        "model": arguments.model,
        "data": arguments.data.name if arguments.data else arguments.set or "built-in",
        "seed": arguments.seed,
        "documents": max(len(example.documents) for example in examples),
        **({"length": arguments.length or sets.LENGTH} if arguments.set else {}),
        "questions": len(examples),
        "timed": min(arguments.timed, len(examples)),
        "batch": arguments.batch,
        "device": engine.device,
        "dtype": engine.dtype,
        "vllm": vllm_version(),
    }
    print(", ".join(f"{key} {value}" for key, value in setup.items()), table(report.cells(rows)), sep="\n\n")
    report.write_json(json_file, setup, rows)
    if can_plot:
        report.write_plot(plot_file, setup, rows)
    print(f"\nWrote {json_file}" + (f" and {plot_file}" if can_plot else ""))


def _examples(arguments: argparse.Namespace) -> list[Example]:
    if arguments.set:
        documents, length = arguments.documents or sets.DOCUMENTS, arguments.length or sets.LENGTH
        return sets.generate(arguments.set, arguments.questions, arguments.seed, documents, length)
    if arguments.length:
        raise BenchError("--length is for generated documents, so it needs --set")
    return data.load(arguments.data, arguments.documents or _DOCUMENTS, arguments.questions, arguments.seed)


def _output_files(name: Path, source: Path | None) -> list[Path]:
    """Checked now, so that a long run is not lost at its end."""
    stem = name.with_suffix("") if name.suffix in (".json", ".png") else name
    files = [Path(f"{stem}.json"), Path(f"{stem}.png")]
    if name.is_dir():
        files = [name / "span-bench.json", name / "span-bench.png"]
    if source and files[0].exists() and files[0].samefile(source):
        raise BenchError(f"--output would overwrite the data, {source}")
    try:
        files[0].parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=files[0].parent).close()
    except OSError as error:
        raise BenchError(f"cannot write {files[0]}: {error.strerror}") from None
    return files


def _number(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected a whole number, {minimum} or more")
        return int(text)

    return parse


def _object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError("expected a JSON object")
