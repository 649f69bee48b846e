"""Checks each built-in patch's targets against the source of each vLLM release, and writes the tables."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tools.releases import INSTALLS, SOURCES
from tools.source_tree import SourceTree
from vllm_patches import Patch, Target
from vllm_patches.core.guards import in_range, is_declared_for, misfit, release_of
from vllm_patches.core.signatures import call_misfit, without_first
from vllm_patches.patches import BUILT_IN, span_cache
from vllm_patches.spans import feature_list, interfaces

PAGE = Path(__file__).resolve().parents[1] / "docs" / "compatibility.md"
MARKER = "<!-- `make compatibility` writes everything below this line. -->\n"
SOURCES_FOLDER = Path(tempfile.gettempdir(), "vllm-src")
# Whatever this machine is, the wheels are the same ones.
PLATFORMS = ("manylinux1", *(f"manylinux_2_{glibc}" for glibc in (24, 28, 31, 34, 35)))


@dataclass
class Fit:
    found: list[Target] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if self.problems:
            return "**broken**"
        return f"yes ({len(self.found)})" if self.found else "no"


def check(patch: Patch, release: str, source: SourceTree) -> Fit:
    fit = Fit()
    if not in_range(release_of(release) or (), patch.versions):
        return fit
    for target in patch.targets:
        if not is_declared_for(target, release):
            continue
        definition = source.find(target.module, target.attribute)
        if definition is None:
            # A vendor's build may lack an optional target, but the releases that it names must have it.
            if target.versions or not target.optional:
                fit.problems.append(f"{target} does not exist")
        elif missing := [name for name in target.params if name not in source.parameters(definition)]:
            fit.problems.append(f"{target} has no parameter {', '.join(missing)}")
        elif (signature := source.signature(definition)) and (problem := misfit(target, signature)):
            fit.problems.append(problem)
        else:
            fit.found.append(target)
    if patch is span_cache.PATCH:
        fit.problems += missing_attributes(described_in(release), source)
    return fit


def described_in(release: str) -> dict[type, str]:
    """From each of the span cache's Protocols that holds for a release to the class that it describes."""
    for folder in feature_list.FOLDERS:
        if importlib.util.find_spec(module := f"vllm_patches.spans.{folder}.interfaces"):
            importlib.import_module(module)
    number, classes = release_of(release), interfaces.VLLM_CLASSES
    return {
        one: classes[one] for one in classes if not number or in_range(number, interfaces.VLLM_VERSIONS[one])
    }


def missing_attributes(classes: Mapping[type, str], source: SourceTree) -> list[str]:
    """`classes` maps each Protocol to the class of vLLM that it describes."""
    problems = []
    for protocol, path in classes.items():
        module, owner = path.split(":")
        private_methods = interfaces.private_methods_of(protocol)
        for name in interfaces.attributes_of(protocol):
            definitions = source.definitions(module, f"{owner}.{name}")
            if not definitions:
                problems.append(f"{path} has no attribute {name}")
                continue
            signature = source.signature(definitions[0]) if name in private_methods else None
            if signature and (problem := call_misfit(without_first(signature), private_methods[name])):
                problems.append(f"{path} has no method {name}{problem}")
    return problems


def fetch(release: str, sources: Path) -> SourceTree:
    """Keeps only the wheel's Python files. Nothing is installed or run."""
    if not (sources / release).is_dir():
        print(f"vLLM {release}: downloading", flush=True)
        sources.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=sources) as folder:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-cache-dir", "--no-deps"]
            platforms = [f"--platform={platform}_x86_64" for platform in PLATFORMS]
            subprocess.run([*download, *platforms, f"--dest={folder}", f"vllm=={release}"], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                wheel.extractall(
                    f"{folder}/source", [name for name in wheel.namelist() if name.endswith(".py")]
                )
            Path(folder, "source").rename(sources / release)
    return SourceTree(sources / release)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def tables(fits: dict[str, list[Fit]]) -> str:
    def tests_of(release: str) -> str:
        return ", ".join(f"`{suite[0]}`" for suite in INSTALLS[release].suites) if release in INSTALLS else ""

    by_release = table(
        ["vLLM", *(f"`{patch.name}`" for patch in BUILT_IN), "`make matrix` runs"],
        ([release, *map(str, row), tests_of(release)] for release, row in reversed(fits.items())),
    )
    by_patch = table(
        ["Patch", "Purpose", "vLLM", "Grew from", "Can go when"],
        ([f"`{p.name}`", p.purpose, f"`{p.versions or 'any'}`", p.upstream, p.remove_when] for p in BUILT_IN),
    )
    by_part = span_cache_parts(
        {release: row[BUILT_IN.index(span_cache.PATCH)] for release, row in fits.items()}
    )
    sections = {"By release": by_release, "The span cache by part": by_part, "By patch": by_patch}
    return "".join(f"\n## {title}\n\n{text}" for title, text in sections.items())


def span_cache_parts(fits: Mapping[str, Fit]) -> str:
    """Of the newest release's targets, it counts those that every supported release has under that name."""
    supported = {release: fit.found for release, fit in fits.items() if fit.found}
    (oldest, _), *_, (newest, targets) = supported.items()
    parts = {target.part: [one for one in targets if one.part == target.part] for target in targets}

    def row(part: str) -> list[str]:
        lasting = [one for one in parts[part] if all(one in found for found in supported.values())]
        return [f"`{part}`" if part else "**core**", str(len(parts[part])), str(len(lasting))]

    header = ["Part", f"Targets in {newest}", f"Of those, unchanged since {oldest}"]
    core = ", ".join(f"`{target.attribute}`" for target in parts[""])
    text = f"No span is reused without the core's targets: {core}. Any other part is left out alone."
    return f"{textwrap.fill(text, 120)}\n\n{table(header, map(row, parts))}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sources", type=Path, default=SOURCES_FOLDER, help="where the releases' sources are kept"
    )
    sources = parser.parse_args().sources

    fits = {}
    for release in SOURCES:
        source = fetch(release, sources)
        fits[release] = [check(patch, release, source) for patch in BUILT_IN]
    problems = []
    for column, patch in enumerate(BUILT_IN):
        for release, row in fits.items():
            problems += [f"{patch.name} on vLLM {release}: {problem}" for problem in row[column].problems]
        seen = [target for row in fits.values() for target in row[column].found]
        problems += [
            f"{patch.name}: no release has {target}" for target in patch.targets if target not in seen
        ]

    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + tables(fits))
    print(*problems, f"{len(fits)} releases, {len(BUILT_IN)} patches, {len(problems)} problems", sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
