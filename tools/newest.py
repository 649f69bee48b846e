"""Installs the newest vLLM, says what has changed in it of what the patches rely on, and tests it briefly."""

import argparse
import sys
import textwrap
from collections.abc import Iterator
from importlib.metadata import distributions

from packaging.version import Version

from tools import compatibility
from tools.changes import changes
from tools.environments import ROOT, Environment
from tools.releases import SHORT_ENGINE_TESTS
from tools.source_tree import SourceTree
from vllm_patches import Patch
from vllm_patches.core.guards import is_declared_for
from vllm_patches.patches import BUILT_IN, span_cache
from vllm_patches.spans import interfaces


def relied_on(patch: Patch, release: str) -> Iterator[tuple[str, str]]:
    """Each module and attribute that the patch uses on a release."""
    yield from ((one.module, one.attribute) for one in patch.targets if is_declared_for(one, release))
    if patch is span_cache.PATCH:
        for protocol, path in compatibility.described_in(release).items():
            module, name = path.split(":")
            yield from ((module, f"{name}.{attribute}") for attribute in interfaces.attributes_of(protocol))


def print_changes(patch: Patch, tested: str, old: SourceTree, new: SourceTree, *, diffs: bool) -> None:
    found = list(changes(relied_on(patch, tested), old, new))
    print(f"\n{patch.name}: {len(found)} changed since vLLM {tested}")
    for change in sorted(found, key=lambda one: ("name", "parameters", "body").index(one.kind)):
        print(f"  {change.kind:<10}  {change.module}:{change.attribute}  {change.detail}")
        if diffs:
            print(textwrap.indent(change.diff, " " * 6))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", help="the release to install, in place of the newest")
    parser.add_argument("--tested", help="the release to compare with, in place of the patches' `tested`")
    parser.add_argument("--diff", action="store_true", help="also print each change as a diff")
    parser.add_argument("--no-tests", action="store_true", help="stop before the engine tests")
    options = parser.parse_args()

    environment = Environment(ROOT / "build" / "newest")
    print(f"Installing vLLM {options.release or '(the newest)'} in {environment.folder}", flush=True)
    if not environment.install(options.release):
        return 1
    [installed] = distributions(name="vllm", path=[str(environment.site_packages)])
    release, new = installed.version, SourceTree(environment.site_packages)
    tested = options.tested or min((patch.tested for patch in BUILT_IN), key=Version)
    old = compatibility.fetch(tested, compatibility.SOURCES_FOLDER)

    problems = []
    for patch in BUILT_IN:
        print_changes(patch, tested, old, new, diffs=options.diff)
        problems += [f"{patch.name}: {one}" for one in compatibility.check(patch, release, new).problems]
    print("" if options.diff else "\nDIFF=1 prints each change as a diff.", flush=True)

    if not options.no_tests and not environment.passes(SHORT_ENGINE_TESTS):
        problems.append("the engine tests failed")
    print(*problems, f"vLLM {release}: {len(problems)} problems", sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
