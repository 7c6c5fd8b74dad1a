"""Derivatives through fits, against central differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import X, exhaustive, log_likelihoods, make_data, simulate, thorough

import ebjax as eb
from ebjax import Linear, dist
from ebjax import families as F

N = 150
GRID = np.linspace(-7, 7, 29)
Z = np.random.default_rng(5).normal(size=(N, 2))


def two_normals(params, z):
    share = jax.nn.sigmoid(params["logit"] + params["slope"] @ z)
    slab = dist.Normal(0, jnp.exp(params["log_scale"]))
    return dist.Mixture([1 - share, share], [dist.Normal(0, 0.1), slab])


# Each family is made from a number that moves.
CASES = {
    "npmle": ("normal", lambda a: F.NPMLE()),
    "npmle, given grid": ("custom", lambda a: F.NPMLE(a * GRID)),
    "npmle, poisson": ("poisson", lambda a: F.NPMLE()),
    "normal, reml": ("normal", lambda a: F.Normal(Linear(), reml=True)),
    "gamma": ("poisson", lambda a: F.Gamma(shape=a)),
    "beta": ("binomial", lambda a: F.Beta(Linear())),
    "npmle, binomial": ("binomial", lambda a: F.NPMLE()),
    "npmle, variance": ("variance", lambda a: F.NPMLE()),
    "normal, student": ("student", lambda a: F.Normal()),
    "point laplace": ("normal", lambda a: F.PointLaplace(loc=None)),
    "point exponential": ("normal", lambda a: F.PointExponential(loc=a - 1)),
    "free unimodal": ("normal", lambda a: F.Unimodal(loc=None)),
    "inverse chi2": ("variance", lambda a: F.ScaledInvChi2()),
    "point normal": ("normal", lambda a: F.PointNormal(loc=a - 1, pi0=Linear())),
    "scale mixture": ("normal", lambda a: F.ScaleMixture(loc=None, null_weight=3 * a)),
    "unimodal": ("normal", lambda a: F.Unimodal(loc=a - 1)),
    "smooth npmle": ("normal", lambda a: F.SmoothNPMLE()),
    "log spline": ("normal", lambda a: F.LogSpline(penalty=a / 2)),
    "location scale": ("normal", lambda a: F.LocationScale(F.NPMLE())),
    "custom": (
        "normal",
        lambda a: F.Custom(two_normals, {"logit": 0, "slope": np.zeros(2), "log_scale": 0.5}),
    ),
}


def directional_problem(model, make_family, n=N):
    """A loss along a line through all continuous inputs at once."""
    rng, (theta, (first, second)) = np.random.default_rng(1), simulate(model, n)
    steps, counts = rng.normal(size=(3, n)), rng.uniform(0.5, 2, n)
    covariates, turn = np.resize(Z, (n, 2)), rng.normal(size=(n, 2))

    def loss(t):
        x = first if model in ("poisson", "binomial") else first * (1 + t * steps[0])
        y = second if model == "binomial" else second * (1 + t * steps[1])
        data = make_data(
            model, x, y, weights=counts + t * steps[2], covariates=covariates + t * turn
        )
        fit = eb.fit(data, make_family(1 + t))
        return ((fit.posterior(data).mean() - theta) ** 2).sum() + fit.log_likelihood

    return loss


def central_difference(function, at=0.0, step=1e-6):
    return (function(at + step) - function(at - step)) / (2 * step)


USUAL = "npmle", "gamma", "scale mixture"


@pytest.mark.parametrize("case", [c if c in USUAL else thorough(c) for c in CASES])
def test_gradients_match_central_differences(case):
    loss = directional_problem(*CASES[case])
    with jax.enable_x64(True):
        assert_allclose(jax.grad(loss)(0.0), central_difference(loss), rtol=1e-5)


@pytest.mark.parametrize("case", ["npmle", thorough("point normal")])
def test_float32_programs(case):
    loss = directional_problem(*CASES[case])
    found = jax.jit(jax.grad(loss))(0.0)
    assert found.dtype == jnp.float32
    assert_allclose(found, central_difference(loss), rtol=1e-2)


@pytest.mark.parametrize("family", [thorough(F.Normal()), exhaustive(F.NPMLE(GRID))], ids=repr)
def test_second_derivatives(family):
    loss = directional_problem("normal", lambda _: family)
    with jax.enable_x64(True):
        expected = central_difference(jax.grad(loss))
        assert_allclose(jax.hessian(loss)(0.0), expected, rtol=1e-5)


@pytest.mark.thorough
def test_reverse_mode_twice():
    loss = directional_problem("normal", lambda _: F.Normal())
    with jax.enable_x64(True):
        assert_allclose(
            jax.grad(jax.grad(loss))(0.0), central_difference(jax.grad(loss)), rtol=1e-5
        )


def test_closed_form_derivatives_inside_and_on_the_boundary(x64):
    def summaries(x):
        data = eb.NormalData(x)
        fit = eb.fit(data, F.Normal())
        return fit.prior.loc, fit.prior.scale, fit.posterior(data).mean()

    by_loc, by_scale, _ = jax.jacrev(summaries)(X)
    assert_allclose([by_loc, by_scale], [np.full(5, 0.2), (X - 0.4) / 9], atol=1e-6)
    _, by_scale, by_mean = jax.jacfwd(summaries)(np.array([0.0, 1]))
    assert_array_equal(by_scale, 0)
    assert_allclose(by_mean, 0.5, atol=1e-6)


@pytest.mark.parametrize(("last", "se", "weight"), [(7, np.inf, 1), (np.nan, 1, 1), (1e30, 1, 0)])
def test_ignored_rows_have_no_gradient(last, se, weight):
    def scale(x, se):
        data = eb.NormalData(x, se, weights=np.r_[np.ones(5), weight], missing="omit")
        return eb.fit(data, F.Normal()).prior.scale

    by_x, by_se = jax.grad(scale, (0, 1))(np.r_[X, last], np.r_[np.ones(5), se])
    assert_allclose(by_x, np.r_[(X - 0.4) / 9, 0], atol=1e-6)
    assert_allclose([by_se[:5].sum(), by_se[5]], [-1 / 1.8, 0], atol=1e-6)


def test_mixture_weights():
    _, columns = simulate("normal", N)
    matrix, step = (
        log_likelihoods("normal", columns, GRID),
        np.random.default_rng(0).normal(size=(N, 29)),
    )

    def weights(t):
        return eb.mixture_weights(matrix + t * step, 1 + t * Z[:, 0]).weights

    with jax.enable_x64(True):
        assert_allclose(jax.jacfwd(weights)(0.0), central_difference(weights), atol=1e-6)


BATCH = 2 * np.random.default_rng(0).normal(size=(2, 40))


def shrunk_squares(se, x):
    data = eb.NormalData(x, se)
    return (eb.fit(data, F.Normal()).posterior(data).mean() ** 2).sum()


def closed_form(se, x):
    centred = x - x.mean(axis=1, keepdims=True)
    return ((x - se**2 / centred.var(axis=1, keepdims=True) * centred) ** 2).sum()


@pytest.mark.thorough
def test_an_invalid_problem_leaves_other_gradients_untouched():
    def masked(se, x):
        return jnp.nansum(jax.vmap(shrunk_squares, (None, 0))(se, x))

    expected = jax.grad(closed_form, (0, 1))(1.0, BATCH)
    by_se, by_x = jax.jit(jax.grad(masked, (0, 1)))(1.0, np.vstack([np.full(40, np.nan), BATCH]))
    assert_allclose(by_se, expected[0], rtol=1e-5)
    assert_allclose(by_x[1:], expected[1], atol=1e-4)


@pytest.mark.parametrize("derivative", [jax.grad, thorough(jax.hessian)])
def test_scan(derivative):
    def scanned(se):
        return jax.lax.scan(lambda total, x: (total + shrunk_squares(se, x), None), 0.0, BATCH)[0]

    assert_allclose(derivative(scanned)(1.0), derivative(closed_form)(1.0, BATCH), rtol=1e-4)


@pytest.mark.thorough
def test_quantiles_and_an_em_fit():
    _, (x, se) = simulate("normal", N)

    def summaries(t):
        data = eb.NormalData(x + t * Z[:, 0], se)
        upper = eb.fit(data, F.PointNormal(loc=0)).posterior(data).quantile(0.9)
        by_em = eb.fit(data, F.NPMLE(GRID[::4]), solver=eb.solvers.EM(), tol=1e-11)
        return jnp.stack([upper.sum(), by_em.posterior(data).sd().sum()])

    with jax.enable_x64(True):
        assert_allclose(jax.jacfwd(summaries)(0.0), central_difference(summaries), rtol=1e-4)


def test_a_scan_carries_its_warm_start():
    _, (x, se) = simulate("normal", N)
    first = eb.fit(eb.NormalData(jnp.asarray(x), se), F.NPMLE(GRID))

    def step(prior, shift):
        fit = eb.fit(eb.NormalData(x + shift, se), F.NPMLE(GRID), init=prior)
        return fit.prior, (fit.steps, fit.log_likelihood)

    steps, totals = jax.lax.scan(step, first.prior, jnp.array([0.01, 0.02]))[1]
    assert steps.max() < first.steps / 2
    cold = eb.fit(eb.NormalData(x + 0.02, se), F.NPMLE(GRID))
    assert_allclose(totals[1], cold.log_likelihood, rtol=1e-6)
