import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ebjax as eb
from ebjax._numerics import special
from ebjax.dist import PointMass

mp.mp.dps = 50


def test_exp():
    x = np.r_[np.linspace(-700, 700, 10_001), np.linspace(-1, 1, 10_001)]
    with jax.enable_x64(True):
        exp = jax.jit(special.exp)
        assert (np.abs(np.asarray(exp(x)) / np.exp(x) - 1) < 2e-15 + 2e-16 * np.abs(x)).all()
        assert_array_equal(exp(np.array([0, -800, -1e300, -np.inf, np.nan])), [1, 0, 0, 0, np.nan])
        assert_allclose(jax.grad(jax.grad(special.exp))(1.0), np.e, rtol=2e-15)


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
