import contextlib

import jax
import pytest

from ebjax._numerics import executor as rule

USUAL_ROWS = rule.MOST_ROWS


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow cases, as CI does")
    parser.addoption("--exhaustive", action="store_true", help="also run the slowest variants")
    parser.addoption("--xla", action="store_true", help="run even small problems on XLA")


def pytest_configure(config):
    if config.getoption("--xla"):
        rule.MOST_ROWS = 0


def pytest_collection_modifyitems(config, items):
    for item in items:
        for tier in "thorough", "exhaustive":
            if item.get_closest_marker(tier) and not config.getoption(tier):
                item.add_marker(pytest.mark.skip(reason=f"needs --{tier}"))


@pytest.fixture
def executor(monkeypatch):
    """A context in which small problems run on "numpy" or on "xla"."""

    @contextlib.contextmanager
    def chosen(name):
        with monkeypatch.context() as patch:
            patch.setattr(rule, "MOST_ROWS", {"numpy": USUAL_ROWS, "xla": 0}[name])
            yield

    return chosen


@pytest.fixture
def xla(executor):
    """For a test of the compiled passes that has few rows."""
    with executor("xla"):
        yield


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
