"""Quadrature, Student data and the likelihood's peak, against brute force and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quadrature_oracle as oracle
from numpy.testing import assert_allclose
from scipy import integrate, stats

import ebjax as eb
from ebjax.bayes.numerical import integrate_pair
from ebjax.bayes.student_pairs import PAIRS
from ebjax.data.custom import CustomData
from ebjax.data.maximum_likelihood import maximum_likelihood
from ebjax.data.normal import NormalData
from ebjax.data.poisson import PoissonData
from ebjax.data.student import StudentData
from ebjax.dist.exponential import HalfLine
from ebjax.dist.gamma import GammaByMean
from ebjax.dist.inverse_chi2 import InverseChi2BySpread
from ebjax.dist.normal import Normal
from ebjax.dist.uniform import Uniform

NORMAL, STUDENT = NormalData([0.0])._model(), StudentData([0.0], df=1)._model()
POISSON = PoissonData([0])._model()
LAPLACE = CustomData(lambda t, x, b: -jnp.abs(x - t) / b - jnp.log(2 * b), [0.0], 1.0)._model()


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def over(function, *tables):
    """`function` of each row of the tables."""
    tables = [np.array(table, float) for table in tables]
    return jax.tree.map(np.array, jax.jit(jax.vmap(function))(*tables))


def with_derivatives(function):
    """The value, gradient and Hessian in the first argument."""

    def gradient(*args):
        value, slope = jax.value_and_grad(function)(*args)
        return slope, (value, slope)

    def all_three(*args):
        curvature, rest = jax.jacfwd(gradient, has_aux=True)(*args)
        return *rest, curvature

    return all_three


def sweep(model, prior, n, extra=()):
    rng = np.random.default_rng(1)
    cases = [*extra, *(oracle.random_case(model, prior, rng, decades=5) for _ in range(n))]
    return *zip(*cases, strict=True), np.array([oracle.posterior(model, prior, *c) for c in cases])


def assert_summaries(log_marginal, mean, variance, expected):
    assert_allclose(log_marginal, expected[:, 0], rtol=1e-12, atol=1e-8)
    assert_allclose((mean - expected[:, 1]) / expected[:, 2], 0, atol=1e-8)
    assert_allclose(np.sqrt(variance), expected[:, 2], rtol=1e-8)


def test_student_density_for_any_df():
    df = np.array([0.01, 1, 4, 29.9, 30.1, 1e3, 1e9, np.inf])
    hull = jnp.array([-1.0, 1.0])

    def density(df):
        parts = STUDENT._log_kernel_parts(0.5, hull, 7.0, 2.0, df)
        kernels = jnp.stack([STUDENT._log_kernel(0.5, 7.0, 2.0, df), sum(parts)])
        return kernels + STUDENT._log_peak(7.0, 2.0, df)

    expected = [oracle.log_likelihood("student", oracle.LONG([7, 2, d]), 0.5) for d in df]
    assert_allclose(over(density, df).T, np.array([expected] * 2, float), rtol=1e-9)
    assert STUDENT._log_kernel(0.5, 7.0, 2.0, np.inf) == NORMAL._log_kernel(0.5, 7.0, 2.0)


def test_student_checks():
    assert not isinstance(StudentData([0.0], df=np.inf), NormalData)
    for arguments, message in [
        ({}, "df is required"),
        ({"df": [1, 0]}, "df.*not positive"),
        ({"df": 3, "se": -1}, "se.*negative"),
        ({"df": [1, np.nan]}, "df.*missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            StudentData([0.0, 1.0], **arguments)


def test_peak_of_a_custom_likelihood_at_any_scale():
    def patchy(theta, shift, scale):
        z = theta / scale - shift
        return jnp.where(z > 40, jnp.nan, jnp.where(z < -300, -jnp.inf, -jnp.abs(z)))

    model = CustomData(patchy, [0.0], 1.0)._model()
    rows = np.array([(shift, 10.0**power) for shift in (-7, 0, 123) for power in (-9, 0, 7)])
    peak, width = over(lambda row: maximum_likelihood(model, (-np.inf, np.inf), *row), rows)
    assert_allclose(peak / rows[:, 1], rows[:, 0], atol=1e-3)
    assert_allclose(width / rows[:, 1], 0.5, rtol=0.05)
    assert_allclose(maximum_likelihood(POISSON, (0.0, 3.0), 100.0, 10.0), [3, 1])


@pytest.mark.thorough
def test_singular_gamma_prior_with_far_tails():
    fields, rows, expected = sweep("normal", "gamma", 20, [((1, 0.05**-0.5), (0.3, 0.1))])
    t = expected[:, 1] + expected[:, 2] * np.resize([12, -0.2, 0.5], len(rows))
    t = np.where(t > 0, t, 1e-30)

    def summaries(fields, row, t):
        value, posterior = integrate_pair(NORMAL, GammaByMean._unchecked(*fields), *row)
        return value, *posterior._moments(), *jax.jvp(posterior._tails, (t,), (1.0,))

    *found, tails, slopes = over(summaries, fields, rows, t)
    assert_summaries(*found, expected)
    cases = zip(fields, rows, t, strict=True)
    assert_allclose(
        np.transpose(tails), [oracle.posterior("normal", "gamma", *c)[3:] for c in cases], rtol=1e-7
    )
    density = stats.gamma.pdf(t[0], 0.05, scale=20) * stats.norm.pdf(0.3, t[0], 0.1)
    assert_allclose([slopes[0][0], -slopes[1][0]], density / np.exp(expected[0, 0]), rtol=1e-8)


def test_decreasing_chart_bimodal_posteriors_and_exact_rows():
    fields, rows, expected = sweep("student", "half", 20, [((0, -1), (-30, 1e-4, 3))])

    def summaries(fields, row):
        value, posterior = integrate_pair(STUDENT, HalfLine._unchecked(*fields), *row)
        draws = posterior._sample(jax.random.key(0), 2000)
        return value, *posterior._moments(), draws

    special = [(1, -2), (1, 0)], [(-3, 0, 5), (3, 1, 5)]
    *found, draws = over(summaries, [*fields, *special[0]], [*rows, *special[1]])
    assert_summaries(*(part[:-2] for part in found), expected)
    exact = [[-2 - np.log(2), stats.t.logpdf(2, 5)], [-3, 1], [0, 0]]
    assert_allclose([part[-2:] for part in found], exact, rtol=1e-13)
    assert (draws[-2:] == [[-3], [1]]).all()
    for case in range(5):
        below = oracle.posterior(
            "student", "half", fields[case], rows[case], np.median(draws[case])
        )
        assert abs(below[3] - 0.5) < 0.04


def test_kinked_likelihood_has_the_right_hessian():
    """With a Laplace error the marginal is a sum of two normal tails."""

    def exact(fields, row):
        (loc, scale), (x, b) = fields, row
        z, k = jnp.array([1, -1]) * (x - loc) / scale, scale / b
        terms = k * k / 2 - k * z + jax.scipy.special.log_ndtr(z - k)
        return jax.nn.logsumexp(terms) - jnp.log(2 * b)

    def numerical(fields, row):
        return integrate_pair(LAPLACE, Normal._unchecked(*fields), *row)[0]

    fields = [(0, 1), (0, 1), (1, 0.01), (0, 1.6), (2, 5), (0, 0)]
    rows = [(0, 1), (1.3, 0.2), (1.01, 1), (-8, 4), (-9, 1), (2, 1)]
    found = over(with_derivatives(numerical), fields, rows)
    expected = over(with_derivatives(exact), fields[:-1], rows[:-1])
    collapsed = -2 - np.log(2), [1, 0], [[0, 0], [0, 1]]
    for own, wanted, limit in zip(found, expected, collapsed, strict=True):
        assert_allclose(own, [*wanted, limit], rtol=1e-6, atol=1e-7)


def test_expectations_of_jumps_and_kinks_with_derivatives():
    def functions(theta):
        return jnp.stack([theta > 0, theta > 9, jnp.abs(theta), jnp.exp(6 * theta)])

    def numerical(fields):
        return Normal._unchecked(*fields)._expect(functions)

    def exact(fields):
        (loc, scale), normal = fields, jax.scipy.stats.norm
        folded = 2 * scale * normal.pdf(loc / scale) + loc * (2 * normal.cdf(loc / scale) - 1)
        tails = normal.cdf((loc - jnp.array([0, 9])) / scale)
        return jnp.r_[tails, folded, jnp.exp(6 * loc + 18 * scale**2)]

    def with_slope(function):
        return lambda fields: jax.jvp(function, (fields,), (jnp.array([1.0, 0.5]),))

    fields = [(0, 1), (0.7, 2), (9, 1e-3)]
    assert_allclose(over(with_slope(numerical), fields), over(with_slope(exact), fields), rtol=1e-7)


def test_divergent_moments_are_infinite():
    censored = CustomData(lambda theta, x: -x / theta, [1.0])._model()

    def moments(spread):
        return integrate_pair(censored, InverseChi2BySpread._unchecked(1.0, spread), 1.0)[
            1
        ]._moments()

    # The posterior is inverse gamma, with the prior's shape and 1 more than its scale.
    mean, variance = over(moments, np.array([0.7, 1.5, 3]) ** -0.5)
    assert_allclose([mean, variance], [[np.inf, 5, 2], [np.inf, np.inf, 4]], rtol=1e-8)


@pytest.mark.parametrize(("name", "kind"), [("normal", Normal), ("uniform", Uniform)])
def test_student_pairs(name, kind):
    hard = [((0, 1), (6.5, 1e-4, 4)), ((0, 1), (100, 0.03, 1000)), ((0, 1e-9), (2, 1, 1))]
    fields, rows, expected = sweep("student", name, 25, hard)

    def pair(fields, row):
        return PAIRS[StudentData, kind](kind._unchecked(*fields), *row)

    def summaries(fields, row):
        value, posterior = pair(fields, row)
        return value, *posterior._moments(), posterior._tails(0.9) if kind is Uniform else None

    *found, tails = over(summaries, fields, rows)
    assert_summaries(*found, expected)
    if kind is Uniform:
        wanted = [oracle.posterior("student", name, *case, 0.9)[3:] for case in hard]
        assert_allclose(np.transpose(tails)[:3], wanted, rtol=1e-8)

    def brute(spread, row):
        if spread == 0:
            return float(oracle.log_likelihood("student", oracle.LONG(row), 0))
        fields = (0, abs(spread)) if kind is Normal else sorted([0, spread])
        return oracle.posterior("student", name, fields, row)[0]

    spreads, rows = [0, 0.05, 2, 2], [(1.5, 1, 3), (1.5, 1, 3), (1.5, 0.5, 1), (40, 1, np.inf)]
    _, *found = over(with_derivatives(lambda s, row: pair((0.0, s), row)[0]), spreads, rows)
    steps = 0.01 * np.arange(-2, 3)
    near = np.array(
        [[brute(s + h, row) for h in steps] for s, row in zip(spreads, rows, strict=True)]
    )
    differences = near @ [1, -8, 0, 8, -1] / 0.12, near @ [-1, 16, -30, 16, -1] / 12e-4
    assert_allclose(found, differences, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("x", "df"), [(1.0, 4.0), (30.0, 3.0), (9.0, 200.0), (0.0, 0.7)])
def test_far_tails_of_a_student_posterior_keep_their_digits(x, df):
    post = eb.posterior(eb.dist.Normal(0, 1), eb.StudentData([x], 0.5, df))
    grid, step = np.linspace(-40, 40, 1_600_001, retstep=True)
    logs = stats.norm.logpdf(grid) + stats.t.logpdf(x, df, grid, 0.5)
    density = np.exp(logs - logs.max())
    for t in -20, -3, 0, 2, 12, 30:
        at = round((t + 40) / step)
        tails = [integrate.simpson(part) for part in (density[: at + 1], density[at:])]
        found = np.ravel([post.cdf(t), post.sf(t)])
        np.testing.assert_allclose(found, np.divide(tails, sum(tails)), rtol=1e-8)
