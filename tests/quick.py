"""`pytest --quick`: the tests that start no engine or server, and one that does."""

THE_ONE = "test_it_repairs_what_the_reference_attends_to_and_then_equals_it"
# These start processes of their own. All others that need an engine ask for a model, by the `tiny` fixture.
SLOW = ("tests/install/", "tests/cli/test_doctor_real_servers.py", "tests/spans/test_real_model.py")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out all but one test that needs an engine")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        slow = [item for item in items if _needs_an_engine(item) and item.originalname != THE_ONE]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def _needs_an_engine(item):
    return "tiny" in item.fixturenames or item.nodeid.startswith(SLOW)
