"""A registry of its own for each test, and a small fake `vllm` on disk for it to patch."""

import importlib
import os
import sys
import textwrap

import pytest
import wrapt.importer

from vllm_patches.core import discovery
from vllm_patches.core.registry import Registry
from vllm_patches.core.registry import registry as own_registry

SOURCES = {
    "vllm/__init__.py": "from vllm._version import __version__",
    "vllm/_version.py": "__version__ = version = '0.35.0'",
    "vllm/first.py": """
        import functools
        from os.path import basename

        LIMIT = 10
        TABLE = {}

        def double(x):
            return 2 * x

        def triple(x):
            return 3 * x

        @functools.cache
        def cached(x):
            return x

        async def later(x):
            return x

        class Base:
            def method(self, x):
                return x

            @staticmethod
            def static(x):
                return x

            @classmethod
            def of_class(cls, x):
                return x

            @property
            def size(self):
                return 1

            @functools.cached_property
            def once(self):
                return 1

        class Child(Base):
            pass
    """,
    "vllm/second.py": "def negate(x): return -x",
    "vllm/engine/__init__.py": "",
    "vllm/engine/arg_utils.py": "class EngineArgs:\n    def create_engine_config(self): return 'config'",
}


class Site:
    """A folder that stands first on `sys.path`."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, source):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    def set_version(self, version):
        self.write("vllm/_version.py", f"__version__ = version = {version!r}")

    def advertise(self, **patches):
        lines = "".join(f"{name} = {value}\n" for name, value in patches.items())
        self.write("other-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: other\nVersion: 1\n")
        self.write("other-1.dist-info/entry_points.txt", f"[{discovery.GROUP}]\n{lines}")


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)
    # Other tests may have imported the real vLLM, and the package's own registry is waiting for it.
    real = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "vllm"}
    monkeypatch.setattr(wrapt.importer, "_post_import_hooks", {})
    monkeypatch.setattr(own_registry._reimports, "watched", set())
    monkeypatch.syspath_prepend(tmp_path)
    site = Site(tmp_path)
    for name, source in SOURCES.items():
        site.write(name, source)
    yield site
    written = {path.stem for path in tmp_path.iterdir()}
    for name in [name for name in sys.modules if name.split(".")[0] in written]:
        del sys.modules[name]
    sys.modules.update(real)


@pytest.fixture
def registry(site, monkeypatch):
    registry = Registry()
    monkeypatch.setattr("vllm_patches._registry", registry)
    monkeypatch.setattr("vllm_patches.core.notes.registry", registry)
    yield registry
    registry.revert_all()
