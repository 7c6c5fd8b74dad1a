from pathlib import Path

import jax
import pytest

EXHAUSTIVE = tuple(Path(__file__).with_name("exhaustive.txt").read_text("utf-8").splitlines())


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow cases, as CI does")
    parser.addoption("--exhaustive", action="store_true", help="run every case")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--exhaustive"):
        return
    for item in items:
        if f"{item.path.name}::{item.name}".startswith(EXHAUSTIVE):
            item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))
        elif item.get_closest_marker("thorough") and not config.getoption("--thorough"):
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
