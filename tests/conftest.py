import logging

import pytest

pytest_plugins = ["tests.gpu"]


@pytest.fixture
def log():
    """The package's log lines, each after its level."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    logging.getLogger("vllm_patches").addHandler(handler)
    yield lines
    logging.getLogger("vllm_patches").removeHandler(handler)
