"""A sample of the rows is never taken for all of them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax as eb
from ebjax import families
from ebjax._passes import units

RNG = np.random.default_rng(0)
X, SE = RNG.normal(0, 2, (40_000, 2)), RNG.uniform(0.5, 1.5, (40_000, 2))


@pytest.mark.parametrize(
    ("data", "family"),
    [
        (eb.MultivariateNormalData(X, se=SE), families.MultivariateNormal()),
        (eb.NormalData(X[:, 0], SE[:, 0], covariates=X[:, 1]), families.Normal(eb.Linear())),
    ],
)
def test_the_accelerators_padding_leaves_a_fit_as_it_is(data, family, monkeypatch):
    expected = eb.fit(data, family).log_likelihood
    monkeypatch.setattr(units, "_sizes", lambda: units._ACCELERATOR)
    fit = eb.fit(data, family)
    assert_allclose(fit.log_likelihood, expected, rtol=1e-12)
    assert_allclose(fit.log_likelihood, eb.marginal_log_prob(fit.prior, data).sum(), rtol=1e-12)


def test_the_default_does_not_spend_its_sample_on_rows_that_are_left_out():
    z = np.resize(X[:, 1], 400_000)
    x, used = 2 * z + np.resize(X[:, 0], 400_000), np.arange(400_000) < 300
    among = eb.fit(eb.NormalData(x, covariates=z, weights=used))
    alone = eb.fit(eb.NormalData(x[used], covariates=z[used]))
    assert_allclose(among.log_likelihood, alone.log_likelihood, atol=0.01)


def test_a_missed_unit_is_found_among_all_the_rows():
    data = eb.NormalData(np.r_[X[:20_000, 0], 60, X[20_000:, 0]])
    with pytest.warns(eb.FitWarning, match="does not cover"):
        eb.fit(data, families.LogSpline(np.r_[np.linspace(-9, 9, 30), 120]))
