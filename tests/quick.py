"""`pytest --quick`: the tests that start no engine or server, and one that does."""

THE_ONE = "test_it_repairs_what_the_reference_attends_to_and_then_equals_it"
# These start processes or engines in ways of their own. Others call `engine`, or use the `tiny` fixture.
SLOW = (
    "tests/cli/test_doctor_real_servers.py",
    "tests/cuda_platform/",
    "tests/install/",
    "tests/patches/test_rollback.py",
    "tests/spans/models/media/test_vision.py",
    "tests/spans/test_real_model.py",
    "tests/test_gpu_option.py",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out all but one test that needs an engine")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        slow = [item for item in items if _needs_an_engine(item) and item.originalname != THE_ONE]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def _needs_an_engine(item):
    calls_it = "engine" in item.function.__code__.co_names
    return calls_it or "tiny" in item.fixturenames or item.nodeid.startswith(SLOW)
