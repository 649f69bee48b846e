import functools
import importlib

import pytest

from tests import gpu
from tests.spans import helpers


@pytest.fixture(scope="session")
def real_vllm():
    with helpers.environment(**helpers.ENVIRONMENT | (gpu.ENVIRONMENT if gpu.enabled else {})):
        importlib.import_module("vllm.entrypoints.llm")
        yield


@pytest.fixture(scope="session")
def tiny(real_vllm, tmp_path_factory):
    """The folder of a tiny model, by its name in `tiny_models`."""
    from tests import tiny_models

    return functools.cache(
        lambda name, chat=False: tiny_models.build(name, tmp_path_factory.mktemp(name), chat)
    )


@pytest.fixture(scope="session")
def reference(tiny):
    from tests.spans.reference import Reference

    return Reference(tiny("llama"), anchor=[1])
