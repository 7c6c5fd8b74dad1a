"""Compiled code, threads and the terminal."""

import gc
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import ebjax as eb
from ebjax import dist, families
from ebjax._numerics import columns, staging

X = np.random.default_rng(0).normal(0, 2, 100)
DATA, TWO_POINTS = eb.NormalData(X), dist.Discrete([-1, 1], [0.5, 0.5])


def with_new_functions(c):
    squares = eb.posterior(TWO_POINTS, DATA).expect(lambda t: c * t**2)
    assert_allclose(squares, c)
    custom = eb.CustomData(lambda t, x: -((x - t) ** 2) / (2 * c), X)
    assert_allclose(eb.posterior(TWO_POINTS, custom).mean(), np.tanh(X / c))
    fit = eb.fit(DATA, families.Custom(lambda loc, _: dist.Normal(loc + c, 1.0), 0.0))
    assert_allclose(fit.parameters, X.mean() - c, atol=1e-6)


def test_functions_that_differ_in_their_numbers_share_compiled_code(compilations):
    with_new_functions(1.25)
    assert compilations() > 0
    for c in np.linspace(1.11, 1.91, 5).tolist():
        with_new_functions(c)
    assert compilations() == 0


def test_functions_that_only_look_alike_do_not():
    def scaled(table):
        return lambda t: jax.jit(lambda t: (t * t * table).sum())(t)

    def with_slope(slope):
        identity = jax.custom_jvp(lambda t: t)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return jax.grad(lambda at: eb.posterior(dist.PointMass(at), DATA).expect(identity)[0])(0.5)

    post = eb.posterior(TWO_POINTS, DATA)
    assert_allclose([post.expect(scaled(np.full(3, c)))[0] for c in (1.0, 2.0)], [3, 6])
    assert_allclose([with_slope(4.0), with_slope(5.0)], [4, 5])


def held():
    """Memory maps and resident megabytes."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    return np.array([maps, pages * os.sysconf("SC_PAGE_SIZE") / 1e6])


linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux
@pytest.mark.thorough
def test_new_function_objects_leave_memory_flat():
    for c in np.linspace(1.1, 1.9, 20).tolist():
        with_new_functions(c)
    before = held()
    for c in np.linspace(2.1, 2.9, 200).tolist():
        with_new_functions(c)
    assert (held() - before < [50, 20]).all()


@linux
@pytest.mark.thorough
def test_code_for_different_programs_is_freed():
    post, kept = eb.posterior(TWO_POINTS, DATA), staging.KEPT_PROGRAMS
    for power in range(kept + 40):
        if power == kept:
            before = held()
        assert_allclose(post.expect(lambda t, power=power: t ** (2 * power)), 1)
    assert held()[0] - before[0] < 200


@pytest.mark.parametrize(
    "family", [families.Normal(), families.LocationScale(families.Normal(), None, None)]
)
def test_threads_share_a_source_of_batches(family, monkeypatch):
    monkeypatch.setattr(columns, "PIECE", 256)
    x = np.random.default_rng(1).normal(0, 2, 3000)
    data = eb.from_batches(lambda: (eb.NormalData(part) for part in np.split(x, 30)))

    def means(_):
        return eb.fit(data, family).posterior(data).mean()

    alone = means(None)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(means, range(8))), [alone] * 8)


def blas_threads():
    found = threadpoolctl.threadpool_info()
    return {library["num_threads"] for library in found if library["user_api"] == "blas"}


@pytest.mark.skipif(not blas_threads(), reason="no BLAS whose threads can be set")
def test_a_fit_uses_one_blas_thread_and_restores_the_setting():
    seen = []

    def source():
        seen.append(blas_threads())
        yield DATA

    data = eb.from_batches(source)
    with threadpoolctl.threadpool_limits(3, "blas"):
        eb.fit(data, families.Normal())
        assert seen[-1] == {1} and blas_threads() == {3}
        with pytest.raises(ValueError, match="no observations"):
            eb.fit(eb.NormalData(X, weights=0))
        assert blas_threads() == {3}
    before = blas_threads()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: eb.fit(DATA, families.Normal()), range(30)))
        assert blas_threads() == before


class Sink:
    """A logging adapter, with no more than `write` and `flush`."""

    write = flush = staticmethod(lambda *_: None)


def closed():
    with io.StringIO() as stream:
        return stream


@pytest.mark.parametrize("progress", [None, True])
@pytest.mark.parametrize("stream", [None, Sink(), closed()])
def test_a_fit_needs_no_terminal(stream, progress, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        fit = eb.fit(DATA, families.Normal(), progress=progress)
    assert_allclose(fit.prior.loc, X.mean())


def test_the_bar_can_be_disabled_from_outside():
    program = "import ebjax as eb; print(eb.mixture_weights([[0], [1]], progress=True).weights)"
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", program],
        env=os.environ | {"TQDM_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.stdout, "ebjax" in done.stderr) == ("[1.]\n", False)


@pytest.mark.parametrize("setting", [jax.debug_nans, jax.debug_infs])
def test_valid_input_passes_jaxs_debugging_checks(setting):
    def mean(x):
        return eb.fit(eb.NormalData(x), families.Normal()).posterior(eb.NormalData(x)).mean().sum()

    custom = eb.CustomData(lambda t, x: -((x - t) ** 2) / 2, jnp.asarray(X))
    with setting(True):
        assert np.isfinite(eb.fit(DATA).summary(DATA)["upper"]).all()
        assert eb.fit(custom, families.NPMLE(np.linspace(-6, 6, 25))).converged
        assert_allclose(jax.grad(mean)(X), 1, rtol=1e-4)
