"""`vllm-patches status`: where each patch would stand in an engine on this machine."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import logging
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator

from vllm_patches.cli.table import table
from vllm_patches.core import guards, imports, settings
from vllm_patches.core.log import logger
from vllm_patches.core.patch import Status, toggle_of
from vllm_patches.core.registry import registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.set_defaults(handler=_status)


def _status(arguments: argparse.Namespace) -> int:
    report = collect()
    print(report.as_json() if arguments.json else report.as_table())
    return 0 if report.ok else 1


@dataclasses.dataclass(frozen=True)
class Report:
    vllm: str | None
    patches: list[Status]
    ok: bool

    def as_json(self) -> str:
        return json.dumps({"vllm": self.vllm, "patches": [dataclasses.asdict(s) for s in self.patches]})

    def as_table(self) -> str:
        rows = [("PATCH", "STATE", "TOGGLE", "REASON")]
        rows += [(s.name, s.state, toggle_of(s.name), s.reason) for s in self.patches]
        width = shutil.get_terminal_size((160, 24)).columns
        return f"vLLM: {self.vllm or 'not found'}\n\n{table(rows, width)}"


def collect() -> Report:
    """Import every enabled patch's targets, so that each goes the way that it would in an engine."""
    errors: dict[str, str] = {}
    with _report_only():
        registry.apply_all()
        registry.warn_of_unknown_variables()
        for patch in registry.patches:
            for module in registry.waiting_for(patch.name):
                if module not in errors and module in registry.waiting_for(patch.name):
                    _try_import(module, errors)
        records = [_with_import_errors(record, errors) for record in registry.status()]
    strict = settings.STRICT.read()
    ok = not any(registry.stops_strict_mode(r) and (strict or registry.asked_for(r.name)) for r in records)
    version = guards.vllm_version() or ("unknown" if imports.module_exists("vllm") else None)
    return Report(version, records, ok)


def _try_import(module: str, errors: dict[str, str]) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        errors[module] = f"{type(error).__name__}: {textwrap.shorten(first_line, 120)}"


def _with_import_errors(record: Status, errors: dict[str, str]) -> Status:
    missed = [module for module in registry.waiting_for(record.name) if module in errors]
    if not missed:
        return record
    problem = f"{', '.join(missed)} cannot be imported here ({errors[missed[0]]})"
    if record.state == "pending":
        return Status(record.name, "unsupported", f"{problem}; repair vLLM's installation")
    return Status(
        record.name, record.state, "; ".join(filter(None, [record.reason, f"not checked: {problem}"]))
    )


@contextlib.contextmanager
def _report_only() -> Iterator[None]:
    """vLLM and its libraries write to stdout, some from C; and the report repeats our own log lines."""
    sys.stdout.flush()
    stdout, level = os.dup(1), logger.level
    os.dup2(2, 1)
    logger.setLevel(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        logger.setLevel(level)
