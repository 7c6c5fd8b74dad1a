"""Small problems run on NumPy, compile nothing, and get the answers that XLA gives."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from oracle import thorough

import ebjax as eb
from ebjax import Linear, dist
from ebjax import families as F
from ebjax._numerics import executor as rule
from ebjax._numerics import staging
from ebjax._numerics.backend import running, xp
from ebjax._numerics.derivatives import expanded
from ebjax._numerics.staging import float64_scope
from ebjax.bayes.update import log_marginal
from ebjax.dist.beta import BetaByMean
from ebjax.dist.exponential import HalfLine
from ebjax.dist.gamma import GammaByMean
from ebjax.dist.inverse_chi2 import InverseChi2BySpread
from ebjax.dist.law import Atom
from ebjax.dist.mixture_law import mixed


def prior_at(prior, rows):
    common, own = prior._split()
    return common._joined([leaf[rows] for leaf in own])


PAIRS = {
    "default": ("normal", None),
    "Normal": ("normal", F.Normal()),
    "REML": ("normal", F.Normal(reml=True)),
    "PointNormal": ("normal", F.PointNormal(loc=0)),
    "PointLaplace": ("normal", F.PointLaplace(loc=None)),
    "PointExponential": ("normal", F.PointExponential(loc=0)),
    "NPMLE": ("normal", F.NPMLE()),
    "SmoothNPMLE": ("normal", F.SmoothNPMLE()),
    "ScaleMixture": ("normal", F.ScaleMixture(loc=None, null_weight=10)),
    "Unimodal": ("normal", F.Unimodal(loc=0)),
    "LogSpline": ("normal", F.LogSpline()),
    "default, covariates": ("covariates", None),
    "Normal, covariates": ("covariates", F.Normal(Linear(), Linear())),
    "LocationScale": ("covariates", F.LocationScale(F.NPMLE())),
    "default, poisson": ("poisson", None),
    "Gamma": ("poisson", F.Gamma()),
    "default, binomial": ("binomial", None),
    "Beta": ("binomial", F.Beta()),
    "NPMLE, binomial": ("binomial", F.NPMLE()),
    "default, variance": ("variance", None),
    "ScaledInvChi2": ("variance", F.ScaledInvChi2()),
    "default, student": ("student", None),
    "Normal, student": ("student", F.Normal()),
    "Unimodal, student": ("student", F.Unimodal(loc=0)),
}


def simulated(model, n):
    """With weights, and a row without data."""
    rng, (first, second) = np.random.default_rng(1), oracle.simulate(model, n)[1]
    first = np.where(np.arange(n) == 3, np.nan, first)
    options = {"weights": rng.integers(1, 3, n), "missing": "omit"}
    if model == "covariates":
        z = rng.normal(size=(n, 2))
        return eb.NormalData(first + 2 * z[:, 0], second, covariates=z, **options)
    return oracle.make_data(model, first, second, **options)


@pytest.fixture
def numpy(executor):
    """Code that an earlier test compiled must not hide a compilation."""
    staging._jitted.cache_clear()
    with executor("numpy"):
        yield


@pytest.mark.parametrize("name", PAIRS)
def test_an_analysis_compiles_nothing(name, numpy, compilations):
    model, family = PAIRS[name]
    data = simulated(model, 60)
    fit = eb.fit(data, family)
    post = fit.posterior(data)
    post.sd(), post.quantile(0.2), fit.select(data, above=0.3), fit.summary(data), str(fit)
    assert compilations() == 0


@pytest.mark.parametrize("name", ["default", "NPMLE", "PointNormal", "Gamma"])
def test_nor_does_one_of_20000_units_and_a_larger_one_does(name, numpy, compilations):
    model, family = PAIRS[name]
    data = simulated(model, 20_000)
    eb.fit(data, family).summary(data)
    assert compilations() == 0
    if name == "Gamma":
        eb.marginal_log_prob(dist.Gamma(1, 1), simulated(model, rule.MOST_ROWS + 1))
        assert compilations() > 0


@pytest.mark.parametrize("name", ["default", "NPMLE", "default, poisson"])
def test_nor_do_ranks_and_plots(name, numpy, compilations):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    model, family = PAIRS[name]
    data = simulated(model, 40)
    fit = eb.fit(data, family)
    eb.expected_ranks(fit.prior, data), eb.top_probability(fit.prior, data, 5), eb.plot.prior(fit)
    for plot in eb.plot.marginal, eb.plot.shrinkage, eb.plot.intervals:
        plot(fit, data)
    pyplot.close("all")
    assert compilations() == 0


def test_a_model_written_with_jax_stays_on_xla(numpy):
    class Traced(eb.NormalData):
        def _log_kernel(self, theta, x, se):
            assert isinstance(theta, jax.core.Tracer)
            return -0.5 * jnp.square((x - theta) / se)

    prior = dist.Discrete([-1, 1], [0.5, 0.5])
    assert_allclose(eb.posterior(prior, Traced([0.0, 0.5])).mean(), np.tanh([0, 0.5]), atol=1e-14)


QUICK = "default", "PointNormal", "NPMLE"


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in PAIRS])
def test_fits_and_posteriors_agree(name, executor):
    model, family = PAIRS[name]
    data, fits, moments = simulated(model, 200), [], []
    for chosen in "numpy", "xla":
        with executor(chosen):
            fits.append(eb.fit(data, family))
            post = fits[0].posterior(data)
            moments.append([post.mean(), post.sd()])
    assert_allclose(*(fit.log_likelihood for fit in fits), rtol=1e-10)
    assert_allclose(*moments, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize(
    "name",
    [
        "default",
        *map(thorough, ["PointLaplace", "default, covariates", "Gamma", "default, student"]),
    ],
)
def test_tables_agree(name, executor):
    model, family = PAIRS[name]
    data, tables = simulated(model, 200), []
    fit = eb.fit(data, family).detached()
    for chosen in "numpy", "xla":
        with executor(chosen):
            tables.append(list(fit.summary(data, above=0.5).values()))
    assert_allclose(*tables, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", ["default", "NPMLE", "PointNormal"])
def test_compressed_fits_agree(name, executor):
    model, family = PAIRS[name]
    data, totals = simulated(model, 12_000), []
    for chosen in "numpy", "xla":
        with executor(chosen):
            totals.append(eb.fit(data, family, tol=1e-11).log_likelihood)
    assert_allclose(*totals, rtol=1e-10)


def shaped_priors(rng, n, k):
    """Positive priors of every structure, with parameters that are shared or vary by unit."""

    def some(*shape):
        return rng.uniform(0.3, 2.0, (n, *shape) if rng.random() < 0.5 else shape)

    def weights(size):
        return (values := some(size)) / values.sum(axis=-1, keepdims=True)

    atoms, gammas = dist.Discrete(some(k), weights(k)), dist.Gamma(some(k), rng.choice([1, 50.0]))
    yield from (
        ("normal", atoms),
        ("poisson", atoms),
        ("poisson", dist.Mixture(weights(k), gammas)),
    )
    yield (
        "poisson",
        dist.Shifted(dist.Mixture(weights(2), [atoms, dist.Gamma(60, 40)]), None, some()),
    )
    yield "binomial", dist.Mixture(weights(k), dist.Beta(30 * some(k), 50))
    yield "variance", dist.Mixture(weights(k), dist.ScaledInvChi2(9, some(k)))
    for model in "normal", "student":
        yield model, dist.Mixture(weights(k), dist.Normal(0.5, some(k) * (np.arange(k) > 0)))
        yield model, dist.Mixture(weights(k), dist.Uniform(0, some(k)))
    yield "normal", dist.Mixture(weights(k), dist.Laplace(some(k), 1.0))
    parts = [dist.PointMass(some()), dist.Exponential(0, some()), atoms]
    yield "normal", dist.Shifted(dist.Mixture(weights(3), parts), some(), 2.0)


@pytest.mark.parametrize(("n", "k"), [(6, 6), (2, 5), (5, 1)])
def test_a_unit_gets_the_answers_that_it_gets_alone(n, k, numpy):
    """Broadcasting could confuse the axes of units and components."""

    def answers(prior, data, t):
        post = eb.posterior(prior, data)
        found = post.mean(), post.sd(), post.lfsr(t), post.quantile(t), prior.quantile(t)
        return np.array([*found, eb.marginal_log_prob(prior, data)])

    rng = np.random.default_rng(n)
    for model, prior in shaped_priors(rng, n, k):
        first, second = oracle.simulate(model, n)[1]
        first, t = np.where(np.arange(n) == 1, np.nan, abs(first) % 3), rng.random(n)
        data = oracle.make_data(model, first, second + 2, missing="omit")
        alone = [answers(prior_at(prior, [i]), data._take([i]), t[[i]]) for i in range(n)]
        assert_allclose(answers(prior, data, t), np.hstack(alone), rtol=1e-10, atol=1e-13)


def test_inputs_are_neither_changed_nor_returned(numpy):
    x, se = np.linspace(-2, 2, 9), np.zeros(9)
    x.flags.writeable = se.flags.writeable = False
    post = eb.posterior(dist.Normal(x, se), eb.NormalData(x, se))
    for values in post.mean(), post.quantile(0.3), post.prior.mean():
        assert_allclose(values, x)
        assert values.flags.writeable
        assert not any(np.shares_memory(values, leaf) for leaf in jax.tree.leaves(post))


def spiked(a, b):
    share = xp.sin(a) ** 2
    return mixed([share, 1 - share], [Atom._unchecked(a * b), HalfLine._unchecked(a * b, -b)])


LAWS = {
    "normal": ("normal", dist.Normal._unchecked),
    "spiked": ("normal", spiked),
    "uniform": ("normal", lambda a, b: dist.Uniform._unchecked(a, a + xp.sinh(b))),
    "gamma": ("poisson", lambda a, b: GammaByMean._unchecked(xp.exp(a), b)),
    "beta": ("binomial", lambda a, b: BetaByMean._unchecked(a, 1 - a, b)),
    "inverse chi2": ("variance", lambda a, b: InverseChi2BySpread._unchecked(1 / a, b)),
    "student": ("student", dist.Normal._unchecked),
}


@pytest.mark.parametrize("name", [n if n in ("normal", "spiked") else thorough(n) for n in LAWS])
def test_derivatives_on_numpy_match_autodiff(name):
    model, law = LAWS[name]
    data = oracle.make_data(model, *oracle.simulate(model, 30)[1])
    rows = [np.broadcast_to(column, 30) for column in data.columns]

    def marginal(at, *row):
        return log_marginal(law(*at), data._model(), *row)

    with float64_scope():
        traced = jax.jit(jax.vmap(lambda at, *row: expanded(lambda at: marginal(at, *row), at, 2)))
        for at in np.array([[0.3, 0.7], [0.6, 0.02], [0.05, 4.0]]):
            with running(eagerly=True), np.errstate(all="ignore"):
                found = expanded(lambda at: marginal(at, *rows), at, 2)
            for ours, theirs in zip(found, traced(np.tile(at, (30, 1)), *rows), strict=True):
                assert_allclose(ours, theirs, rtol=1e-8, atol=1e-9)
