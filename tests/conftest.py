import jax
import pytest


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slowest cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        items[:] = [item for item in items if "thorough" not in item.keywords]


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    """Runs a test under both settings of jax_enable_x64."""
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture(scope="module")
def quick_compilation():
    """For tests whose time is nearly all compilation. No later test gets the slower code."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
