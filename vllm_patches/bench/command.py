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

from vllm_patches.bench import data
from vllm_patches.bench.data import BenchError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Compare stock vLLM, with its prefix cache, against the span cache at several gaps."
    add = parser.add_argument
    add("--model", required=True, help="a model's name or folder")
    add("--data", type=Path, metavar="FILE", help="SQuAD JSON or JSON Lines (default: 16 built-in questions)")
    add("--gaps", type=_number(0), nargs="+", default=[0, 16, 32], metavar="N", help="default: 0 16 32")
    add("--questions", type=_number(1), default=100, metavar="N", help="use at most this many (default: 100)")
    add(
        "--documents",
        type=_number(1),
        default=4,
        metavar="N",
        help="in a prompt, except JSON Lines (default: 4)",
    )
    add("--timed", type=_number(1), default=5, metavar="N", help="questions timed one by one (default: 5)")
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
    examples = data.load(arguments.data, arguments.documents, arguments.questions)
    json_file, plot_file = _output_files(arguments.output, arguments.data)
    if not find_spec("vllm"):
        raise BenchError("vLLM is not installed")
    if not (can_plot := find_spec("matplotlib")):
        print("matplotlib is not installed, so there will be no plot", file=sys.stderr)
    from vllm_patches.bench import measure, report
    from vllm_patches.bench.engine import Engine
    from vllm_patches.core.guards import vllm_version

    print(f"Starting vLLM with {arguments.model} ...", file=sys.stderr)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            engine = Engine(arguments.model, **arguments.engine_args)
        except (OSError, TypeError, ValueError) as error:
            raise BenchError(f"vLLM did not start: {error}") from error
        with contextlib.closing(engine):
            rows = measure.compare(
                engine, examples, sorted({*arguments.gaps}), arguments.timed, arguments.batch
            )
    setup = {
        "model": arguments.model,
        "data": arguments.data.name if arguments.data else "built-in",
        "questions": len(examples),
        "timed": min(arguments.timed, len(examples)),
        "batch": arguments.batch,
        "device": engine.device,
        "dtype": engine.dtype,
        "vllm": vllm_version(),
    }
    print(", ".join(f"{key} {value}" for key, value in setup.items()), report.table(rows), sep="\n\n")
    report.write_json(json_file, setup, rows)
    if can_plot:
        report.write_plot(plot_file, setup, rows)
    print(f"\nWrote {json_file}" + (f" and {plot_file}" if can_plot else ""))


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
