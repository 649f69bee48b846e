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


@pytest.fixture(scope="session")
def drafting(tiny, tmp_path_factory):
    """By method of speculative decoding, a tiny target's folder and its `speculative_config`."""
    from tests.spans import drafters

    return functools.cache(lambda method: drafters.build(method, tiny, tmp_path_factory.mktemp("drafter")))


@pytest.fixture(scope="session")
def drafting_configs(drafting):
    """By method, what a simulated scheduler is made from."""

    @functools.cache
    def configs(method):
        target, config = drafting(method)
        with helpers.engine(target, max_model_len=256, speculative_config=config) as llm:
            return helpers.scheduler_of(llm).vllm_config, helpers.scheduler_of(llm).kv_cache_config

    return configs
