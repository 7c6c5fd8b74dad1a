"""Awkward inputs for the conjugate families. Numbers come from mpmath or SciPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import X

import ebjax as eb
from ebjax import BinomialData, NormalData, PoissonData, dist
from ebjax.families import Beta, Gamma, Normal
from ebjax.solvers import Newton

pytestmark = pytest.mark.usefixtures("x64")
PLAIN = 0.4, 1.8, -10.70610084
THREE_PRECISE = np.r_[0.0, 0, 0, 10, -10]

NORMAL_CASES = {
    "reference": (NormalData(X), *PLAIN),
    "infinite se": (NormalData(np.r_[X, 7], np.r_[np.ones(5), np.inf]), *PLAIN),
    "se over 12 orders": (
        NormalData(X, 10.0 ** np.arange(-6, 7, 3)),
        *(-1.349983437, 0.5345652767, -25.85335664),
    ),
    "outlier": (NormalData(np.r_[X, 1e6]), 166667, 372677.8472, -85.48444907),
    "offset": (NormalData(X + 1e9), 1000000000.4, *PLAIN[1:]),
    "tiny": (NormalData(X * 1e-12, 1e-12), 4e-13, 1.8e-12, 127.4490047),
    "all equal": (NormalData(np.full(5, 3.0)), 3, 0, -4.594692666),
    "two units": (NormalData([0.0, 4]), 2, 1.732050808, -4.224171428),
    "omitted": (NormalData(np.r_[X, np.nan], missing="omit"), *PLAIN),
    "nullable": (NormalData(pd.Series([*X, None], dtype="Int64"), missing="omit"), *PLAIN),
    "upper mode wins": (
        NormalData(np.r_[-0.1, 0, 0.1, 20, -20], np.r_[0.05, 0.05, 0.05, 4, 4]),
        *(0, 11.54357899, -19.6188262),
    ),
    "boundary wins": (NormalData(THREE_PRECISE, [0.01, 0.01, 0.01, 3, 3]), 0, 0, -4.087517797),
    "boundary is local": (
        NormalData(THREE_PRECISE, [0.01, 0.01, 0.01, 2, 2]),
        *(0, 5.771645336, -16.15299161),
    ),
    "weightless": (NormalData(np.r_[X, 1e300], weights=np.r_[np.ones(5), 0]), *PLAIN),
    "variance equal to the noise": (NormalData([-1.0, 1]), 0, 0, -2.837877066),
}


@pytest.mark.parametrize("solver", [None, Newton()], ids=["default", "newton"])
@pytest.mark.parametrize("case", NORMAL_CASES)
def test_normal_fits(case, solver):
    data, loc, scale, total = NORMAL_CASES[case]
    fit = eb.fit(data, Normal(), solver=solver)
    assert fit.status == eb.Status.OK
    assert_allclose(fit.prior.loc, loc, rtol=1e-9 if loc < 1e6 else 1e-15, atol=0 if loc else 1e-9)
    assert_allclose([fit.prior.scale, fit.log_likelihood], [scale, total], rtol=2e-9)
    assert tuple(fit.boundary) == (() if scale else ("scale",))


@pytest.mark.parametrize(
    ("case", "row", "mean", "sd"),
    [
        ("reference", 4, 3.150943396, 0.8741573),
        ("infinite se", 5, 0.4, 1.8),
        ("omitted", 5, 0.4, 1.8),
        ("se over 12 orders", 0, -2, 1e-6),
        ("all equal", 0, 3, 0),
        ("two units", 1, 3.5, 0.75**0.5),
    ],
)
def test_normal_posteriors(case, row, mean, sd):
    data = NORMAL_CASES[case][0]
    post = eb.fit(data, Normal()).posterior(data)
    assert_allclose([post.mean()[row], post.sd()[row]], [mean, sd], rtol=1e-7)


@pytest.mark.parametrize(("last", "se"), [(np.nan, 1), (7, np.inf)])
def test_gradients_stay_finite_beside_an_ignored_row(last, se):
    def loss(x, se, prior):
        data = NormalData(x, se, missing="omit")
        return (eb.marginal_log_prob(prior, data) + eb.posterior(prior, data).sd()).sum()

    gradients = jax.grad(loss, (0, 1, 2))(np.r_[X, last], np.r_[np.ones(5), se], dist.Normal(0, 1))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_exact_observation():
    data = NormalData(X, np.r_[0.0, 1, 1, 1, 1])
    with pytest.raises(ValueError, match=r"se: row 0 is 0.*weight 0 leaves the row out"):
        eb.fit(data, Normal())
    post = eb.posterior(dist.Normal(0.4, 1.8), data)
    assert (post.mean()[0], post.sd()[0]) == (-2, 0)


def test_no_units_and_one_unit():
    with pytest.raises(ValueError, match="no observations"):
        eb.fit(NormalData(np.empty(0)), Normal())
    assert eb.posterior(dist.Normal(0, 1), NormalData(np.empty(0))).mean().shape == (0,)
    with pytest.warns(eb.FitWarning, match="one unit cannot show"):
        fit = eb.fit(NormalData([3.0]), Normal())
    assert (fit.prior.loc, fit.prior.scale) == (3, 0)
    assert_allclose(fit.log_likelihood, -0.9189385332)


def test_small_integers():
    data = NormalData(np.array([0, 100, 200], np.uint8), np.uint8(20))
    fit = eb.fit(data, Normal())
    assert_allclose([fit.prior.loc, fit.prior.scale], [100, 79.16228058])
    assert_allclose(fit.posterior(data).mean(), [6, 100, 194])


def test_tiny_tail_probability():
    lfsr = eb.posterior(dist.Normal(0, 1), NormalData([20.0, -20])).lfsr()
    assert_allclose(lfsr, 1.044243792e-45, rtol=1e-9)


@pytest.mark.parametrize(
    ("data", "family", "point", "total"),
    [
        (PoissonData([4, 5, 5, 5, 6]), Gamma(), 5, -8.883832460),
        (BinomialData([4, 5, 5, 5, 6], 10), Beta(), 0.5, -7.374856704),
        (PoissonData(np.zeros(5)), Gamma(), 0, 0),
        (BinomialData(np.zeros(5), 10), Beta(), 0, 0),
        (BinomialData(np.full(5, 10), 10), Beta(), 1, 0),
    ],
)
def test_collapse_to_a_point(data, family, point, total):
    fit = eb.fit(data, family)
    assert fit.boundary
    assert fit.status == eb.Status.OK
    assert_allclose(fit.log_likelihood, total, atol=1e-9)
    post = fit.posterior(data)
    assert_allclose(post.mean(), point, rtol=1e-12)
    assert_array_equal(post.sd(), 0)


@pytest.mark.parametrize(
    ("data", "mean", "shape", "total", "row", "posterior_mean"),
    [
        (
            PoissonData(10**9 + 10**5 * np.arange(-2, 3)),
            1e9,
            5.263158e7,
            -66.39218794,
            0,
            999810000,
        ),
        (PoissonData(np.array([1, 2, 3]) * 10**9), 2e9, 5.3752095, -65.78848434, 1, 2e9),
        (PoissonData([0, 1, 3, 8, 18, 0], [1, 1, 1, 1, 1, 0]), 6, 0.6914568357, -14.22877134, 5, 6),
    ],
)
def test_gamma_fits(data, mean, shape, total, row, posterior_mean):
    fit = eb.fit(data, Gamma())
    assert_allclose([fit.parameters["mean"], fit.log_likelihood], [mean, total], rtol=1e-9)
    assert_allclose(fit.prior.shape, shape, rtol=1e-7)
    assert_allclose(fit.posterior(data).mean()[row], posterior_mean, rtol=1e-9)


def test_positive_count_at_zero_exposure():
    with pytest.raises(ValueError, match="counts: row 1 is positive at zero exposure"):
        PoissonData([1, 1], [1, 0])


def test_zero_trials():
    data = BinomialData([0, 2, 5, 7, 9, 0], [10] * 5 + [0])
    fit = eb.fit(data, Beta())
    found = fit.prior.a, fit.prior.b, fit.log_likelihood, fit.posterior(data).mean()[5]
    assert_allclose(found, [0.7761967588, 0.9958179723, -11.88066986, 0.4380306468], rtol=1e-9)


def test_symmetric_beta(x64):
    data = BinomialData([1, 3, 5, 7, 9], 10)
    fit = eb.fit(data, Beta())
    found = fit.prior.a, fit.prior.b, fit.log_likelihood
    assert_allclose(found, [1.719913548, 1.719913548, -11.75704574], rtol=1e-9)
    hessian = jax.hessian(lambda p: eb.marginal_log_prob(dist.Beta(*p), data).sum())(np.ones(2))
    expected = [[-4.086126036, 2.790160970], [2.790160970, -4.086126036]]
    assert_allclose(hessian, expected, rtol=1e-9 if x64 else 1e-6)


def test_zero_variance():
    data = eb.VarianceData([0.0, 1, 2, 4], 4)
    with pytest.raises(ValueError, match=r"s2: row 0 is 0.*weight 0 leaves the row out"):
        eb.fit(data, eb.families.ScaledInvChi2())
    assert_allclose(eb.moderated_variance(data, dist.ScaledInvChi2(4, 2))[0], 1)
