"""The gamma, beta and inverse chi-squared components, and their closed-form posteriors."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

from ebjax._numerics.staging import running
from ebjax.bayes.conjugate_pairs import binomial_beta, poisson_gamma, variance_inverse_chi2
from ebjax.dist.beta import Beta, BetaByMean
from ebjax.dist.gamma import Gamma, GammaByMean
from ebjax.dist.inverse_chi2 import InverseChi2BySpread, ScaledInvChi2

gamma, inverse_chi2 = GammaByMean._unchecked, InverseChi2BySpread._unchecked
SPREADS = [0.0, 1e-9, -1e-4, 0.02, 8**-0.5, -1.0, 3.0, 100.0]


def beta(mean, spread):
    return BetaByMean._unchecked(mean, 1 - mean, spread)


@pytest.fixture(autouse=True)
def precise():
    with jax.enable_x64(True), mp.workdps(130):
        yield


def table(function, cases):
    run = jax.jit(jax.vmap(function))
    return jax.tree.map(np.asarray, run(*np.array(cases, float).T))


def exact_poisson(mean, spread, k, exposure):
    a, mu = 1 / (spread**2 + mp.mpf(1e-50)), mean * exposure
    ways = mp.loggamma(a + k) - mp.loggamma(a) - mp.loggamma(k + 1)
    return ways - a * mp.log1p(mu / a) - k * mp.log1p(a / mu)


def exact_binomial(mean, spread, k, n):
    def log_multisets(kinds, size):
        return mp.loggamma(kinds + size) - mp.loggamma(kinds) - mp.loggamma(size + 1)

    c = 1 / (spread**2 + mp.mpf(1e-50))
    return log_multisets(c * mean, k) + log_multisets(c - c * mean, n - k) - log_multisets(c, n)


def exact_variance(scale, spread, s2, df):
    a, h = 1 / (spread**2 + mp.mpf(1e-50)), df / 2
    ratio = h * s2 / (a * scale)
    log_beta = mp.loggamma(a) + mp.loggamma(h) - mp.loggamma(a + h)
    return h * mp.log(ratio) - (a + h) * mp.log1p(ratio) - log_beta - mp.log(s2)


def exact_jet(exact, case):
    """The value, gradient and Hessian in the first two arguments, the first in relative steps."""
    centre, spread, *row = map(mp.mpf, case)
    h = mp.mpf(1e-24)
    f = np.array(
        [
            [exact(centre * (1 + i * h), spread + j * h, *row) for j in (-1, 0, 1)]
            for i in (-1, 0, 1)
        ]
    )
    stencils = np.array([[0, 1, 0], [-0.5 / h, 0, 0.5 / h], [1 / h**2, -2 / h**2, 1 / h**2]])
    d = (stencils @ f @ stencils.T).astype(float)
    return d[0, 0], np.array([d[1, 0], d[0, 1]]), np.array([[d[2, 0], d[1, 1]], [d[1, 1], d[0, 2]]])


def jet(function):
    """As `exact_jet`."""

    def derivatives(centre, spread, *row):
        def first(p):
            value, gradient = jax.value_and_grad(lambda p: function(centre * p[0], p[1], *row))(p)
            return gradient, (value, gradient)

        hessian, rest = jax.jacfwd(first, has_aux=True)(jnp.stack([1.0, spread]))
        return *rest, hessian

    return derivatives


POISSON = [(2.0, 0, 1), (2.0, 3, 1.5), (0.4, 7.3, 10), (1e-9, 2, 1), (5e4, 1, 1), (30.0, 41, 1)]
POISSON += [(1e9, 1e9 + 2e5, 1), (2e9, 3e9, 1), (1e12, 1e12 - 3e6, 1), (1e12, 0, 1)]
BINOMIAL = [
    (0.5, 3, 10),
    (0.5, 0, 1),
    (0.9, 7, 7),
    (0.2, 2.5, 11.25),
    (1e-9, 1, 50),
    (0.3, 290, 1e3),
]
BINOMIAL += [(0.25, 2.5e11 + 1e6, 1e12), (1e-11, 4, 1e12), (0.999, 0, 1e6)]
VARIANCE = [(2.0, 1, 4), (1.0, 1, 1), (1e-20, 3e-20, 0.3), (1.0, 1e-30, 3), (1.0, 1e9, 7)]
VARIANCE += [(3.0, 3.000001, 1e12)]


@pytest.mark.parametrize(
    ("pair", "prior", "exact", "rows", "spreads"),
    [
        (poisson_gamma, gamma, exact_poisson, POISSON, SPREADS),
        (binomial_beta, beta, exact_binomial, BINOMIAL, [*SPREADS, 1e8]),
        (variance_inverse_chi2, inverse_chi2, exact_variance, VARIANCE, SPREADS),
    ],
    ids=["poisson", "binomial", "variance"],
)
def test_log_marginal_and_its_derivatives(pair, prior, exact, rows, spreads):
    cases = [(centre, spread, *row) for (centre, *row) in rows for spread in spreads]
    found = table(
        jet(lambda centre, spread, *row: pair(prior(centre, spread), *row)[0]),
        cases,
    )
    for case, value, gradient, hessian in zip(cases, *found, strict=True):
        truth = exact_jet(exact, case)
        floor = 1e-9 if max(case[2:]) > 1e6 else 1e-13
        np.testing.assert_allclose(value, truth[0], rtol=1e-14, atol=floor, err_msg=str(case))
        # A large spread is judged in relative steps too.
        step = np.array([1, max(1, abs(case[1]))])
        units = step, np.outer(step, step)
        for ours, theirs, unit in zip((gradient, hessian), truth[1:], units, strict=True):
            np.testing.assert_allclose(ours * unit, theirs * unit, 1e-8, 1e-10, err_msg=str(case))


@pytest.mark.parametrize(
    ("pair", "make", "cases"),
    [
        (
            poisson_gamma,
            gamma,
            [
                (5, 0, [4, 5, 5, 5, 6], 1, -8.883832460),
                (0, 0, [0] * 5, 1, 0),
                (1e9, 5.263158e7**-0.5, 1e9 + 1e5 * np.arange(-2, 3), 1, -66.39218794),
                (2e9, 5.3752095**-0.5, [1e9, 2e9, 3e9], 1, -65.78848434),
                (6, 0.6914568357**-0.5, [0, 1, 3, 8, 18], 1, -14.22877134),
                (0, 0.5, [0, 1], 1, -np.inf),
            ],
        ),
        (
            binomial_beta,
            beta,
            [
                (0.5, 0, [4, 5, 5, 5, 6], 10, -7.374856704),
                (0, 0, [0] * 5, 10, 0),
                (1, 2, [10] * 5, 10, 0),
                (0.4380306468, 1.7720147311**-0.5, [0, 2, 5, 7, 9], 10, -11.88066986),
                (0.5, 3.439827096**-0.5, [1, 3, 5, 7, 9], 10, -11.75704574),
                (1, 0.5, [9, 10], 10, -np.inf),
            ],
        ),
    ],
    ids=["poisson", "binomial"],
)
def test_hard_cases(pair, make, cases):
    rows = [(mean, spread, k, size) for mean, spread, counts, size, _ in cases for k in counts]
    values = table(lambda mean, spread, *row: pair(make(mean, spread), *row)[0], rows)
    starts = np.cumsum([0] + [len(case[2]) for case in cases[:-1]])
    np.testing.assert_allclose(np.add.reduceat(values, starts), [c[-1] for c in cases], 0, 1e-8)


def test_hessian_at_equal_shapes():
    def total(shapes):
        law = Beta._unchecked(*shapes, None)._law()
        return jax.vmap(lambda k: binomial_beta(law, k, 10.0)[0])(jnp.arange(1.0, 10, 2)).sum()

    expected = [[-4.086126036, 2.790160970], [2.790160970, -4.086126036]]
    np.testing.assert_allclose(jax.jit(jax.hessian(total))(jnp.ones(2)), expected, rtol=1e-9)


def test_derivatives_at_a_mean_of_zero():
    def both(mean, spread):
        of_counts = poisson_gamma(gamma(mean, spread), 0.0, 3.0)[0]
        return jnp.stack([of_counts, binomial_beta(beta(mean, spread), 0.0, 3.0)[0]])

    spread = np.array([0, 0.5])
    slopes = table(jax.jacrev(both), np.c_[[0, 0], spread])
    np.testing.assert_allclose(slopes[:, 0], -3)
    np.testing.assert_allclose(slopes[:, 1], -sum(1 / (1 + j * spread**2) for j in range(3)))


def test_derivatives_in_the_data():
    point = 2.0, 0.4, 1.3, 5.0
    slopes = jax.grad(lambda *row: variance_inverse_chi2(inverse_chi2(*point[:2]), *row)[0], (0, 1))
    truth = [mp.diff(exact_variance, point, order) for order in [(0, 0, 1, 0), (0, 0, 0, 1)]]
    np.testing.assert_allclose(jax.jit(slopes)(*point[2:]), np.array(truth, float), rtol=1e-12)


def test_posteriors_add_the_data_to_the_parameters():
    @jax.jit
    def posteriors():
        return (
            poisson_gamma(Gamma(2, 3)._law(), 4.0, 0.5)[1]._published(),
            binomial_beta(Beta(2, 3)._law(), 4.0, 9.0)[1]._published(),
            variance_inverse_chi2(ScaledInvChi2(4, 2)._law(), 0.0, 4.0)[1]._published(),
        )

    np.testing.assert_allclose(jax.tree.leaves(posteriors()), [6, 3.5, 6 / 3.5, 6, 8, 3 / 7, 8, 1])


def test_density_of_a_zero_variance():
    cases = [[1], [2], [4]]
    values = table(lambda df: variance_inverse_chi2(inverse_chi2(3.0, 0.5), 0.0, df)[0], cases)
    np.testing.assert_allclose(values, [np.inf, -np.log(3), -np.inf])


KINDS = pytest.mark.parametrize(
    ("make", "reference"),
    [
        (gamma, lambda mean, shape: stats.gamma(shape, scale=mean / shape)),
        (beta, lambda mean, total: stats.beta(total * mean, total * (1 - mean))),
        (inverse_chi2, lambda scale, shape: stats.invgamma(shape, scale=scale * shape)),
    ],
    ids=["gamma", "beta", "inverse_chi2"],
)


@KINDS
def test_components_match_scipy(make, reference):
    cases = list(itertools.product([0.2, 0.7], [0.01, -0.4, 0.8, 1.5], [1e-3, 0.4, 0.8]))
    centre, spread, q = np.array(cases).T
    truth = reference(centre, spread**-2)
    t = truth.ppf(q)

    def summaries(centre, spread, t):
        law = make(centre, spread)
        tails, (density, _) = jax.jvp(law._tails, (t,), (1.0,))
        (theta, log_density), (stretch, _) = jax.jvp(
            law._from_standard, (law._to_standard(t),), (1.0,)
        )
        return *law._moments(), *tails, density, theta, jnp.exp(log_density) / stretch

    variance = np.where(np.isnan(truth.var()), np.inf, truth.var())
    expected = truth.mean(), variance, truth.cdf(t), truth.sf(t), truth.pdf(t), t, truth.pdf(t)
    np.testing.assert_allclose(table(summaries, np.c_[centre, spread, t]), expected, rtol=1e-9)


@KINDS
def test_draws(make, reference):
    spreads = [0.0, 1e-6, -0.3, 1.2]
    draws = table(lambda s: make(0.3, s)._sample(jax.random.key(0), 2000), np.c_[spreads])
    assert np.all(draws[0] == 0.3)
    for spread, sample in zip(spreads[1:], draws[1:], strict=True):
        assert stats.kstest(sample, reference(0.3, spread**-2).cdf).pvalue > 1e-3


@pytest.mark.parametrize("make", [gamma, beta, inverse_chi2], ids=["gamma", "beta", "inverse_chi2"])
def test_points_and_ends(make):
    points = (
        [(0.3, 0.0)] + [(0.0, 0.5)] * (make is not inverse_chi2) + [(1.0, 2.0)] * (make is beta)
    )
    cases = [(c, s, t) for c, s in points for t in (-np.inf, c - 0.1, c, c + 0.1, np.inf)]
    cases += [(0.3, s, t) for s in (1e-200, 1e-12, 1, 1e8) for t in (-1, 0, np.inf)]

    def summaries(centre, spread, t):
        law = make(centre, spread)
        return jnp.stack(
            [*law._tails(t), *law._support(), *law._from_standard(0.7), law._to_standard(t)]
        )

    def with_slopes(*case):
        return summaries(*case), jax.jacrev(summaries, (0, 1, 2))(*case)

    values, slopes = table(with_slopes, cases)
    centre, _, t = np.array(cases).T
    np.testing.assert_array_equal(values[:, :2], np.c_[t >= centre, t < centre])
    collapsed = slice(5 * len(points))
    np.testing.assert_array_equal(values[collapsed, 2:5].T, [centre[collapsed]] * 3)
    np.testing.assert_allclose(values[:5, 5], stats.norm.logpdf(0.7))
    assert np.isfinite(slopes).all() and not np.isnan(values).any()


@pytest.mark.parametrize(
    ("make", "curvature"),
    [(gamma, 0.18), (beta, 0.42), (inverse_chi2, 0.54)],
    ids=["gamma", "beta", "inverse_chi2"],
)
def test_chart_integrals_are_smooth_through_a_point(make, curvature):
    u = np.arange(-10, 10, 0.25)

    def second_moment(centre, spread):
        theta, log_density = jax.vmap(make(centre, spread)._from_standard)(u)
        return 0.25 * jnp.exp(log_density) @ theta**2

    spread = np.array([0, 1e-7, -1e-7])
    values, gradients, hessians = table(jet(second_moment), np.c_[[0.3] * 3, spread])
    np.testing.assert_allclose(values, 0.09, rtol=1e-12)
    np.testing.assert_allclose(gradients[:, 1], curvature * spread, atol=1e-14)
    np.testing.assert_allclose(hessians[:, 1, 1], curvature, rtol=1e-10)


def test_beta_with_mass_at_both_ends():
    below, above = table(lambda t: beta(0.3, 1e8)._tails(t), [[1e-300], [0.2], [0.5], [1 - 1e-16]])
    np.testing.assert_allclose([below, above], [[0.7] * 4, [0.3] * 4], rtol=1e-12)


@pytest.mark.parametrize("make", [gamma, beta], ids=["gamma", "beta"])
def test_a_collapsed_fit_keeps_its_place(make):
    mean, spread = np.array([0.3, 0.3, 0.0]), np.array([-0.5, 0.0, 0.5])
    with running(eagerly=True):
        public = make(mean, spread)._published()
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(public))
    public._raise_if_invalid()
    assert "point=" in repr(public) and "point" not in repr(jax.tree.map(lambda a: a[0], public))
    with pytest.raises(ValueError, match="entry 1 is not positive and finite"):
        public._replace(point=None)._raise_if_invalid()

    def round_trip(mean, spread):
        law = make(mean, spread)._published()._law()
        return jnp.stack([law.mean, law.spread])

    np.testing.assert_allclose(round_trip(mean, spread), [mean, [0.5, 0, 0]])
    by_mean, by_spread = table(jax.jacrev(round_trip, (0, 1)), np.c_[mean, spread])
    np.testing.assert_allclose(by_mean, [[1, 0]] * 3, atol=1e-15)
    np.testing.assert_allclose(by_spread, [[0, -1], [0, 0], [0, 0]], atol=1e-15)


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        (Gamma, (np.inf, 1), "shape"),
        (Gamma, (1, 0), "rate"),
        (Beta, (-1, 1), "a"),
        (Beta, (1, np.nan), "b"),
        (ScaledInvChi2, (0, 1), "df"),
        (ScaledInvChi2, (np.inf, np.inf), "scale"),
    ],
)
def test_invalid_parameters(kind, arguments, name):
    with pytest.raises(ValueError, match=f"^{name}: entry 0 is not positive"):
        kind(*arguments)


def test_moments_diverge_on_the_boundary():
    mean, variance = ScaledInvChi2([2, 4, np.inf], 3)._law()._moments()
    np.testing.assert_allclose([mean, variance], [[np.inf, 6, 3], [np.inf, np.inf, 0]])
