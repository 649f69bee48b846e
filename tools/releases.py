"""The vLLM releases that the project is checked against."""

from collections.abc import Sequence
from dataclasses import dataclass

# The last release of each minor version, and the earlier ones between which a target moved.
SOURCES = (
    *("0.10.0", "0.10.1.1", "0.10.2", "0.11.0", "0.11.2", "0.12.0", "0.13.0", "0.14.1", "0.15.1", "0.16.0"),
    *("0.17.1", "0.18.1", "0.19.1", "0.20.2", "0.21.0", "0.22.1", "0.23.0", "0.24.0", "0.25.1", "0.26.0"),
    *("0.27.1", "0.28.0", "0.29.0", "0.30.0", "0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0"),
    "0.36.0",
)


@dataclass(frozen=True)
class Run:
    """Each suite is the arguments of one run of pytest."""

    suites: Sequence[tuple[str, ...]]
    requirements: tuple[str, ...] = ()


# The fixtures above that folder are for engines, which the old releases cannot start without a GPU.
_SMALL_PATCHES = ("tests/patches", "--confcutdir=tests/patches")
_SPAN_CACHE = ("tests/spans", "-m", "matrix")

# For `make newest`: one or two engines for each path that goes through vLLM's private methods.
SHORT_ENGINE_TESTS = (
    "tests/spans/test_reuse.py",
    "tests/spans/test_query_aware.py",
    "tests/spans/features/sharing/test_sharing.py",
    "tests/spans/models/speculation/test_speculation.py",
    "tests/spans/engine/test_scheduling.py",
    "tests/spans/features/offloading/test_offloading.py",
    "tests/spans/features/connectors/test_connectors.py",
    *("-m", "matrix"),
)

INSTALLS = {
    "0.11.0": Run([_SMALL_PATCHES], ("flashinfer-python==0.3.1", "transformers<5")),
    "0.15.1": Run([_SMALL_PATCHES]),
    "0.30.0": Run([_SPAN_CACHE]),
    "0.31.0": Run([_SPAN_CACHE]),
    "0.32.0": Run([_SPAN_CACHE]),
    "0.33.0": Run([_SPAN_CACHE]),
    "0.34.0": Run([_SPAN_CACHE]),
    "0.35.0": Run([_SMALL_PATCHES, _SPAN_CACHE]),
}
