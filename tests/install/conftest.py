import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.install.environment import ROOT, Environment


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """Links to what is installed here, less this package: real vLLM, without another 9 GB."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("with_vllm", "without_vllm")}
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "vllm_patches" not in path.name and path.name != "__pycache__":
            (folders["with_vllm"] / path.name).symlink_to(path)
        if path.name.startswith(("wrapt", "packaging", "pip", "setuptools", "_distutils_hack")):
            (folders["without_vllm"] / path.name).symlink_to(path)
    return folders


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """What a build needs of the working tree, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("setup.cfg", "setup.py", "README.md", "LICENSE", "_vllm_patches_plugin.py"):
        shutil.copy(ROOT / name, folder)
    for name in ("vllm_patches", "vllm_patches_cpu", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy the working tree"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def wheel(tmp_path_factory, libraries, clone):
    builder = Environment(tmp_path_factory.mktemp("builder"), libraries)
    builder.pip("wheel", clone)
    return next(builder.folder.glob("*.whl"))


@pytest.fixture(scope="session")
def shared_install(tmp_path_factory, libraries, wheel):
    environment = Environment(tmp_path_factory.mktemp("installed"), libraries)
    environment.pip("install", wheel)
    return environment


@pytest.fixture
def installed(shared_install):
    """The wheel, beside real vLLM."""
    shared_install.use("with_vllm")
    return shared_install


@pytest.fixture
def without_vllm(shared_install):
    shared_install.use("without_vllm")
    return shared_install
