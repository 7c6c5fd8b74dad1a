import jax
import pytest


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slowest cases")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("thorough") and not config.getoption("--thorough"):
            item.add_marker(pytest.mark.skip(reason="needs --thorough"))


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    """Runs a test under both settings of jax_enable_x64."""
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture
def compilations(caplog):
    """A function that counts the compilations since its last call."""

    def count():
        found = sum(record.getMessage().startswith("Compiling") for record in caplog.records)
        caplog.clear()
        return found

    # A context manager would not reach the threads that run passes.
    jax.config.update("jax_log_compiles", True)
    yield count
    jax.config.update("jax_log_compiles", False)
