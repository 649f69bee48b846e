import logging
import os

import pytest

# vLLM sets this as it is imported, but tests load torch's compiler sooner. A forked worker would then hand
# its kernels to compiler threads that it has not inherited, and wait for ever.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

pytest_plugins = ["tests.gpu", "tests.quick"]


@pytest.fixture
def log():
    """The package's log lines, each after its level."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    logging.getLogger("vllm_patches").addHandler(handler)
    yield lines
    logging.getLogger("vllm_patches").removeHandler(handler)
