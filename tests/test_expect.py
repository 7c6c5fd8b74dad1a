"""`expect` by its fixed rules and by the adaptive one behind them, against closed forms."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import ebjax as eb
from ebjax import dist
from ebjax._numerics.precision import in_float64
from ebjax._special.roughness import Integrand, rough_points

X, SE = np.array([0.3, -2.0, 5.0, 40.0, 11.9]), np.array([0.5, 1.0, 30.0, 2.0, 0.01])
KEPT = 100 / (100 + SE**2)
EXACT = stats.norm(KEPT * X, KEPT**0.5 * SE)


def expect(function):
    return eb.posterior(dist.Normal(0, 10), eb.NormalData(X, SE)).expect(function)


def test_a_smooth_function():
    assert_allclose(expect(lambda t: t * t), EXACT.moment(2), rtol=1e-12)


def test_kinks_and_jumps_keep_their_digits_in_far_tails():
    folded = stats.foldnorm(abs(EXACT.mean()) / EXACT.std(), scale=EXACT.std()).mean()
    found = expect(lambda t: jnp.stack([abs(t), t > 12]))
    assert_allclose(found.T, [folded, EXACT.sf(12)], rtol=1e-8)


def test_a_staircase():
    cuts = np.array([-3.0, -1.0, 0.7, 2.0, 5.0, 9.0])
    found = expect(lambda t: (t > cuts).sum())
    assert_allclose(found, EXACT.sf(cuts[:, None]).sum(axis=0), rtol=1e-10)


def test_units_beyond_the_fixed_rules_keep_their_place():
    counts = np.array([40.0, 0, 3, 0, 900])
    found = eb.posterior(dist.Gamma(0.02, 1), eb.PoissonData(counts)).expect(lambda t: t > 1)
    assert_allclose(found, stats.gamma(0.02 + counts, scale=0.5).sf(1), rtol=1e-7)


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (dist.Laplace(1, 2), stats.laplace(1, 2).pdf),
        pytest.param(dist.Uniform(-1, 3), stats.uniform(-1, 4).pdf, marks=pytest.mark.thorough),
    ],
)
def test_a_loss_under_truncated_posteriors(prior, density):
    x, se = np.array([0.3, 2.5, -1.0]), np.array([0.5, 0.2, 8.0])

    def total(function):
        def integrand(t):
            return function(t) * density(t) * stats.norm.pdf(x, t, se)

        pieces = pairwise([-80, -1, 1, 1.5, 3, 80])
        return sum(integrate.quad_vec(integrand, *ends, epsrel=1e-11)[0] for ends in pieces)

    found = eb.posterior(prior, eb.NormalData(x, se)).expect(lambda t: jnp.maximum(1.5 - t, 0))
    assert_allclose(found, total(lambda t: max(1.5 - t, 0)) / total(lambda t: 1), rtol=1e-8)


@pytest.mark.parametrize(
    ("function", "points"),
    [
        (lambda t: jnp.maximum(t - 2e-7, 0) + 1e-7 * (t < -5e6), [-5e6, 0, 2e-7]),
        (lambda t: jnp.sin(t) + jnp.sqrt(1 + t * t), [0]),
    ],
)
def test_rough_points(function, points):
    closure = Integrand(function)
    assert_allclose(in_float64(rough_points, closure, like=()), points, rtol=1e-9)


def test_no_position_of_a_kink_slips_through_the_smooth_rule():
    mean = np.linspace(0, 6, 4001)
    post = eb.posterior(dist.Normal(0, 2**0.5), eb.NormalData(2 * mean, 2**0.5))
    exact = mean * stats.norm.cdf(mean) + stats.norm.pdf(mean)
    assert_allclose(post.expect(lambda t: jnp.maximum(t, 0)), exact, rtol=5e-9)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_narrow_window(transform):
    def windows(t):
        return jnp.stack([(t > 2) & (t < 2.001), jnp.abs(t + 1) < 0.002])

    found = transform(
        lambda x: eb.posterior(dist.Normal(0, 10), eb.NormalData(x, SE)).expect(windows)
    )
    expected = [EXACT.cdf(2.001) - EXACT.cdf(2), EXACT.cdf(-0.998) - EXACT.cdf(-1.002)]
    assert_allclose(found(X).T, expected, rtol=1e-5, atol=1e-12)
