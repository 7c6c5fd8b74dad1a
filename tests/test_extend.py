"""The manual's own sampling model, which uses `eb.extend` alone, beside its Poisson twin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from test_docs import run

import ebjax as eb
from ebjax import extend, families
from ebjax._numerics import precision


@pytest.fixture(scope="module")
def twins():
    """A time until k events says as much about θ as k events in that exposure."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(80, 1))
    time = rng.gamma(10, 1 / (rng.choice([1.0, 5.0], 80) * np.exp(0.3 * z[:, 0])))
    waiting = run("docs/extending.md")["WaitingData"](time, 10, covariates=z)
    return waiting, eb.PoissonData(np.full(80, 10), time, covariates=z), np.log(10 / time).sum()


@pytest.mark.thorough
def test_fits_and_location_scale(twins):
    waiting, counts, constant = twins
    for family in families.Gamma(), families.LocationScale(families.Gamma(), loc=0):
        ours, theirs = eb.fit(waiting, family), eb.fit(counts, family)
        assert_allclose(ours.log_likelihood, theirs.log_likelihood + constant, rtol=1e-9)
        assert_allclose(ours.posterior(waiting).mean(), theirs.posterior(counts).mean(), rtol=1e-6)


@pytest.mark.thorough
def test_summaries_ranks_and_plots(twins):
    figures = pytest.importorskip("matplotlib.figure")
    waiting, counts, _ = twins
    fit = eb.fit(waiting)
    ours, theirs = (fit.summary(data, above=2.0, margin=0) for data in (waiting, counts))
    fast = 10 / waiting.columns[0] > 4
    assert fit.converged and fit.select(waiting, above=2.0)[fast].all()
    assert np.corrcoef(ours["lower"], theirs["lower"])[0, 1] > 0.99
    prior = eb.dist.Gamma(2, 1)
    assert_allclose(eb.expected_ranks(prior, waiting), eb.expected_ranks(prior, counts), rtol=1e-6)
    for plot in eb.plot.marginal, eb.plot.shrinkage:
        assert plot(fit, waiting, figures.Figure().subplots()).get_xlabel() == "events / time"


def test_a_distribution():
    class Logistic(extend.Distribution, extend.Component):
        loc: float

        def __init__(self, loc):
            super().__init__(loc=loc)

        def _checks(self):
            yield extend.Check(~(abs(self.loc) < np.inf), "loc", "is not finite")

        def _moments(self):
            return self.loc, jnp.asarray(np.pi**2 / 3)

        def _tails(self, t):
            return 1 / (1 + jnp.exp(self.loc - t)), 1 / (1 + jnp.exp(t - self.loc))

        def _support(self):
            return jnp.asarray(-np.inf), jnp.asarray(np.inf)

    levels = np.array([1e-6, 0.3, 0.9])
    assert_allclose(Logistic(2.0).quantile(levels), stats.logistic(2).ppf(levels), rtol=1e-10)


@pytest.mark.parametrize(
    ("model", "component", "message"),
    [
        (type("Plain", (eb.PoissonData,), {}), extend.HalfLine, "model must be the class"),
        (eb.PoissonData, eb.dist.Gamma, "component must be"),
        (eb.PoissonData, extend.GammaByMean, "already have one"),
    ],
)
def test_a_pair_that_could_not_serve_is_refused(model, component, message):
    with pytest.raises(ValueError, match=message):
        extend.register_pair(model, component, extend.poisson_gamma)


def test_a_fit_holds_numpy_arrays_where_the_models_functions_run_on_a_gpu(twins, monkeypatch):
    """A float32 program cannot compute with float64 JAX arrays."""
    monkeypatch.setattr(precision, "on_host", lambda array: not isinstance(array, jax.Array))
    fit = eb.fit(twins[0], families.NPMLE())
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(fit.prior))
