import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ebjax as eb
from ebjax._special import elementary, gaussian
from ebjax.dist import PointMass

mp.mp.dps = 50


def test_exp():
    x = np.r_[np.linspace(-700, 700, 10_001), np.linspace(-1, 1, 10_001)]
    with jax.enable_x64(True):
        exp = jax.jit(elementary.exp)
        assert (np.abs(np.asarray(exp(x)) / np.exp(x) - 1) < 2e-15 + 2e-16 * np.abs(x)).all()
        assert_array_equal(exp(np.array([0, -800, -1e300, -np.inf, np.nan])), [1, 0, 0, 0, np.nan])
        assert_allclose(jax.grad(jax.grad(elementary.exp))(1.0), np.e, rtol=2e-15)


def test_log_and_log1p():
    rng = np.random.default_rng(0)
    x = np.r_[np.exp(rng.uniform(-700, 700, 10_000)), rng.uniform(0, 3, 10_000), 1.79e308]
    small = np.r_[x, -rng.random(10_000), 1e-12 * rng.normal(size=100)]
    edges = np.array([0, -0.0, 1, -1, -2, np.inf, -np.inf, np.nan])
    with jax.enable_x64(True), np.errstate(all="ignore"):
        for ours, theirs, points in (
            (elementary.log, np.log, x),
            (elementary.log1p, np.log1p, small),
        ):
            assert_allclose(jax.jit(ours)(points), theirs(points), rtol=7e-16)
            assert_allclose(jax.jit(ours)(edges), theirs(edges), rtol=3e-16)
        assert (jax.jit(elementary.log)(np.full(64, 1e-310)) < -708).all()
        assert jax.hessian(elementary.log)(2.0) == jax.hessian(elementary.log1p)(1.0) == -0.25


def with_two_derivatives(function, points):
    parts = function, jax.grad(function), jax.hessian(function)
    with jax.enable_x64(True):
        return np.array(jax.jit(jax.vmap(lambda z: [part(z) for part in parts]))(points))


@mp.workdps(200)
def test_mills_ratio():
    z = np.r_[np.linspace(0, 30, 121), 26.6, 999.0, 1001.0, 10.0 ** np.arange(2, 21)]
    expected = []
    for point in map(mp.mpf, z):
        ratio = mp.ncdf(-point) / mp.npdf(point)
        slope = point * ratio - 1
        expected.append([ratio, slope, ratio + point * slope])
    actual = with_two_derivatives(gaussian.mills, z)
    assert_allclose(actual[0], np.array(expected, float)[:, 0], rtol=1e-15)
    assert_allclose(actual.T, np.array(expected, float), rtol=1e-14)
    with jax.enable_x64(True):
        assert_allclose(jax.jit(gaussian.mills)(np.array([1e300, np.inf])), [1e-300, 0], rtol=1e-15)


@pytest.mark.parametrize("sign", [1, -1])
def test_normal_tails(sign):
    z = np.r_[np.linspace(-37, 37, 297), -1e200, 1e200, -np.inf, np.inf]
    actual = with_two_derivatives(lambda z: gaussian.normal_tails(sign * z)[sign < 0], z)
    near = np.clip(z, -50, 50)
    expected = np.array([[mp.ncdf(a), mp.npdf(a), -a * mp.npdf(a)] for a in near], float).T
    assert (np.abs(actual - expected) <= (3e-15 + 2e-16 * near**2) * np.abs(expected)).all()


@pytest.mark.parametrize("size", [1, 14, 15, 1e3, 1e5, 1e9, 1e14])
@pytest.mark.parametrize("z", [-0.9, 0.0, 0.1, 3.0])
def test_likelihoods_keep_their_digits_at_any_size(size, z):
    ratio = 1 + z / size**0.5
    k, r, p = mp.mpf(size), mp.mpf(ratio), mp.mpf(ratio / 8)
    cases = [
        (eb.PoissonData([size], size), ratio, k * mp.log(r * k) - r * k - mp.loggamma(k + 1)),
        (
            eb.BinomialData([size], 8 * size),
            ratio / 8,
            mp.log(mp.binomial(8 * k, k)) + k * mp.log(p) + 7 * k * mp.log(1 - p),
        ),
        (eb.VarianceData([1.0], 2 * size), ratio, k * mp.log(k / r) - k / r - mp.loggamma(k)),
    ]
    for data, theta, expected in cases:
        actual = eb.marginal_log_prob(PointMass(theta), data)
        assert_allclose(actual, float(expected), atol=2e-11 + 1e-15 * size**0.5, rtol=0)
