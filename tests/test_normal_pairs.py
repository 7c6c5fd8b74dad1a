"""Normal, uniform and exponential priors under a normal likelihood, against mpmath."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from ebjax.bayes.normal_pairs import PAIRS
from ebjax.data.normal import NormalData
from ebjax.dist.exponential import Exponential, HalfLine, Laplace
from ebjax.dist.mixture import Mixture
from ebjax.dist.normal import Normal
from ebjax.dist.uniform import Uniform

KINDS = [Normal, Uniform, HalfLine]
SIZES = [1e-12, 1e-6, 1e-3, 0.1, 0.23, 0.24, 1.0, 7.0, 1e3, 1e12]
OBSERVATIONS = [-1e8, -1e3, -30.0, -2.0, -0.3, 0.0, 0.05, 0.5, 1.0, 4.0, 37.0, 1e3, 1e8]
# Rows of (first field, second field, x, se).
CASES = np.array([(0, s * a, s * x, 1) for a in SIZES for x in OBSERVATIONS for s in (1, -1)])
ORDINARY = np.array([(0.5, a, x, 0.75) for a in (0.625, 2.0, -3.0) for x in (-4.0, 0.5, 0.55, 3.0)])
# Where formulas change over, and rounding could choose differently in different places.
TIES = np.array([(0, 0.1, 10, 1), (0, 1e-3, 1e3, 1), (-1, 1, 0, 0.3), (0, 2, 2, 1), (2, -1, -1, 1)])


@pytest.fixture(autouse=True)
def precision():
    with jax.enable_x64(True), mp.workdps(160):
        yield


def update(kind, case):
    return PAIRS[NormalData, kind](kind._unchecked(case[0], case[1]), case[2], case[3])


def over_rows(function):
    """Compiled for one block size, whatever the number of rows."""
    compiled = jax.jit(jax.vmap(function))

    def run(*tables):
        size = len(tables[0])
        index = np.arange(size + -size % 64).reshape(-1, 64) % size
        blocks = [compiled(*(np.asarray(table, float)[i] for table in tables)) for i in index]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:size], *blocks)

    return run


@functools.cache
def marginal(kind):
    def value(case):
        return update(kind, case)[0]

    return over_rows(lambda case: (value(case), jax.grad(value)(case), jax.hessian(value)(case)))


@functools.cache
def summaries(kind):
    """Mean, variance, cdf and sf at t; their derivatives in the case and in t; the support."""

    def values(point):
        posterior = update(kind, point)[1]
        return jnp.stack([*posterior._moments(), *posterior._tails(point[4])])

    def everything(case, t):
        point = jnp.append(case, t)
        return values(point), jax.jacrev(values)(point), update(kind, case)[1]._support()

    return over_rows(everything)


@functools.cache
def mass(low, high):
    return mp.ncdf(high) - mp.ncdf(low) if low < 0 else mp.ncdf(-low) - mp.ncdf(-high)


def exact_update(kind, *case):
    """The log marginal, and the posterior as a normal's mean and sd, and its limits."""
    a, b, x, se = map(mp.mpf, case)
    if kind is Normal:
        sd = mp.hypot(b, se)
        mean = a + (x - a) * (b / sd) ** 2
        return mp.log(mp.npdf(x, a, sd)), (mean, abs(b) * se / sd, -mp.inf, mp.inf)
    if kind is Uniform:
        low, high = sorted([a, b])
        return mp.log(mass((low - x) / se, (high - x) / se) / (high - low)), (x, se, low, high)
    centre, (low, high) = x - se**2 / b, (a, mp.inf) if b > 0 else (-mp.inf, a)
    kept = mass((low - centre) / se, (high - centre) / se)
    return mp.log(kept / abs(b)) + (se / b) ** 2 / 2 - (x - a) / b, (centre, se, low, high)


def exact_moments(centre, sd, low, high):
    ends = (low - centre) / sd, (high - centre) / sd
    heights = [mp.npdf(z) / mass(*ends) for z in ends]
    moments = [z * h if h else 0 for z, h in zip(ends, heights, strict=True)]
    mean = heights[0] - heights[1]
    return centre + sd * mean, sd**2 * (1 + moments[0] - moments[1] - mean**2)


def exact_tails(t, centre, sd, low, high):
    """The cdf, the sf and the density."""
    start, z, end = ((point - centre) / sd for point in (low, mp.mpf(t), high))
    if not start < z < end:
        return z >= end, z <= start, 0
    return [part / mass(start, end) for part in (mass(start, z), mass(z, end), mp.npdf(z) / sd)]


def differences(function, point, step=1e-40):
    """The value, gradient and Hessian."""
    point, steps = (
        np.array([mp.mpf(a) for a in point]),
        np.eye(len(point), dtype=int) * mp.mpf(step),
    )
    value = function(*point)
    up, down = (np.array([function(*(point + sign * s)) for s in steps]) for sign in (1, -1))
    hessian = np.diag(up + down - 2 * value)
    for i, j in itertools.combinations(range(len(point)), 2):
        corner = function(*(point + steps[i] + steps[j]))
        hessian[i, j] = hessian[j, i] = corner - up[i] - up[j] + value
    return float(value), ((up - down) / 2 / step).astype(float), (hessian / step**2).astype(float)


def assert_close(actual, expected, allowed, cases):
    wrong = ~(np.abs(actual - expected) <= allowed)
    rows = wrong.reshape(len(wrong), -1).any(axis=1)
    assert not rows.any(), (rows.sum(), cases[rows][:4], actual[rows][:4], expected[rows][:4])


def assert_marginal_close(actual, expected, cases):
    expected = list(expected)
    for got, wanted, rtol in zip(actual, expected, [1e-13, 1e-11, 1e-9], strict=True):
        largest = np.abs(wanted).max(axis=tuple(range(1, wanted.ndim)), keepdims=True)
        rounding = 1e-15 * np.minimum(np.abs(expected[0]), 1e6).reshape(largest.shape)
        assert_close(
            got, wanted, rtol * np.abs(wanted) + 1e-13 * np.maximum(largest, 1) + rounding, cases
        )


@pytest.mark.parametrize("kind", KINDS)
def test_log_marginal_with_two_derivatives(kind):
    cases = np.r_[CASES[::3], ORDINARY, TIES]
    expected = [differences(lambda *case: exact_update(kind, *case)[0], case) for case in cases]
    assert_marginal_close(marginal(kind)(cases), map(np.array, zip(*expected, strict=True)), cases)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [0.0, 1e-140, -1e-140, 1e-20, -1e-20])
def test_log_marginal_is_smooth_through_collapse(kind, size):
    # To second order only the prior's mean and variance matter.
    def expansion(a, b, x, se):
        mean, variance = {
            Normal: (a, b * b),
            Uniform: ((a + b) / 2, (b - a) ** 2 / 12),
            HalfLine: (a + b, b * b),
        }[kind]
        return mp.log(mp.npdf(x, mean, mp.sqrt(se * se + variance)))

    cases = np.array([(0, size, x, 2) for x in (-50, -1, 0, 0.5, 1e3)])
    expected = zip(*(differences(expansion, case) for case in cases), strict=True)
    assert_marginal_close(marginal(kind)(cases), map(np.array, expected), cases)


@pytest.mark.parametrize("kind", KINDS)
def test_posterior_moments_and_tails(kind):
    rows = []
    for case in np.r_[CASES[::3], ORDINARY, TIES]:
        posterior = exact_update(kind, *case)[1]
        mean, variance = exact_moments(*posterior)
        points = [float(mean + z * mp.sqrt(variance)) for z in (-25, -0.99, 0, 1.7, 25)]
        for t in [*points, case[0] + 1e-7 * float(mean - case[0])]:
            rows.append([*case, t, mean, variance, *exact_tails(t, *posterior)])
    table = np.array(rows, float)
    cases, t, expected, density = table[:, :4], table[:, 4], table[:, 5:9], table[:, 9]
    actual, slopes, _ = summaries(kind)(cases, t)
    assert np.isfinite(slopes).all()
    sd = np.sqrt(expected[:, 1])
    assert_close(actual[:, 0], expected[:, 0], 1e-12 * sd + 1e-15 * abs(expected[:, 0]), table)
    assert_close(actual[:, 1], expected[:, 1], 1e-10 * expected[:, 1], table)
    # A mean that rounds moves the tails by this much.
    rtol = 1e-11 + (kind is not Uniform) * 1e-14 * np.abs(expected[:, 0]) / sd
    assert_close(actual[:, 2:], expected[:, 2:], rtol[:, None] * expected[:, 2:] + 1e-290, table)
    inside = density > 1e-280
    for slope in slopes[:, 2, 4], -slopes[:, 3, 4]:
        assert_close(slope[inside], density[inside], (10 * rtol * density)[inside], table[inside])


@pytest.mark.parametrize("kind", KINDS)
def test_posterior_derivatives(kind):
    def exact(*case):
        posterior = exact_update(kind, *case)[1]
        return np.array([*exact_moments(*posterior), *exact_tails(0.53, *posterior)[:2]], object)

    cases = np.r_[ORDINARY, [(0.5, 2, 2, 1), (0.5, 1, 1.5, 1), (0, 1, 0.53, 1), (0, 1, 0.5, 1)]]
    steps = np.eye(4, dtype=int) * mp.mpf(1e-30)
    expected = [[(exact(*(c + s)) - exact(*c)) * 1e30 for s in steps] for c in cases]
    actual = summaries(kind)(cases, np.full(len(cases), 0.53))[1][:, :, :4]
    assert_allclose(actual, np.array(expected, float).transpose(0, 2, 1), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_collapsed_prior_stays_itself(kind):
    second = 0.3 if kind is Uniform else 0
    points = [-np.inf, 0.2, 0.3, 1e308, np.inf]
    rows = np.array(
        [(0.3, second, *row) for row in itertools.product([-9, 0.3, 4], [0, 2], points)]
    )
    values, slopes, support = summaries(kind)(rows[:, :4], rows[:, 4])
    at, t = np.where(rows[:, 3] == 0, rows[:, 2], 0.3), rows[:, 4]  # An exact observation stays.
    assert_array_equal(values, np.c_[at, 0 * at, t >= at, t < at])
    assert_array_equal(support, [at, at])
    assert np.isfinite(slopes).all()
    assert all(np.isfinite(part).all() for part in marginal(kind)(rows[:, :4]))
    moves = {Normal: [1, 0], Uniform: [0.5, 0.5], HalfLine: [1, 1]}[kind]
    assert_allclose(slopes[rows[:, 3] > 0, 0, :2] - moves, 0, atol=1e-15)


@pytest.mark.parametrize("kind", KINDS)
def test_tails_at_the_ends_of_the_line(kind):
    t = np.resize([-np.inf, -1.7e308, 1.7e308, np.inf, np.inf], len(CASES))
    values, slopes, _ = summaries(kind)(CASES, t)
    assert_array_equal(values[:, 2:], np.c_[t > 0, t < 0])
    assert_array_equal(slopes[:, 2:], 0)


@pytest.mark.parametrize(
    ("kind", "fields", "prior"),
    [
        (Normal, (1, -2), stats.norm(1, 2)),
        (Uniform, (1, 3), stats.uniform(1, 2)),
        (HalfLine, (1, 2), stats.expon(1, 2)),
    ],
)
def test_exact_observations(kind, fields, prior):
    x = np.array([-5, 0.1, 1, 1.1, 2.9, 3, 40])
    cases = np.array([(*fields, point, 0) for point in x])
    values, slopes, support = summaries(kind)(cases, x)
    assert_array_equal(values, [(point, 0, 1, 0) for point in x])
    assert_array_equal(support, [x, x])
    assert_array_equal(slopes[:, 0, 2], 1)
    value, *derivatives = marginal(kind)(cases)
    assert all(np.isfinite(part).all() for part in [slopes, *derivatives])
    assert_allclose(np.exp(value), prior.pdf(x) / (1 + np.isin(x, prior.support())), rtol=1e-13)
    assert value[0] < value[1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unit", [2.0**-332, 2.0**332])
def test_any_scale_of_data(kind, unit):
    cases = np.r_[ORDINARY, CASES]
    value, gradient, hessian = marginal(kind)(cases * unit)
    rescaled = value + np.log(unit), gradient * unit, hessian * unit**2
    for got, wanted in zip(rescaled, marginal(kind)(cases), strict=True):
        assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)
    t = cases[:, 0] + cases[:, 1] / 3
    values, slopes, _ = summaries(kind)(cases * unit, t * unit)
    assert_allclose(values / [unit, unit**2, 1, 1], summaries(kind)(cases, t)[0], rtol=1e-12)
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize(("kind", "variance"), [(Normal, 1), (Uniform, 1 / 12), (HalfLine, 1)])
def test_variance_under_extreme_errors(kind, variance):
    values = summaries(kind)([(0, 1, 0.5, 1e200), (0, 1, 0.5, 1e-200)], np.zeros(2))[0]
    assert_allclose(values[:, 1], [variance, 0], rtol=1e-14)


X = np.array([-2.0, -1, 0, 1, 4])


@pytest.mark.parametrize(
    ("x", "se", "loc", "scale", "total"),
    [
        (X, 10.0 ** np.arange(-6, 7, 3), -1.349983437, 0.5345652767, -25.85335664),
        (np.r_[X, 1e6], 1, 166667, 372677.8472, -85.48444907),
        (X + 1e9, 1, 1e9 + 0.4, 1.8, -10.70610084),
        (X * 1e-12, 1e-12, 4e-13, 1.8e-12, 127.4490047),
    ],
)
def test_hard_likelihoods(x, se, loc, scale, total):
    cases = np.stack(np.broadcast_arrays(loc, scale, x, se), axis=1)
    assert_allclose(marginal(Normal)(cases)[0].sum(), total, rtol=1e-9)


def test_tiny_false_sign_rates():
    values = summaries(Normal)([(0, 1, 20, 1), (0, 1, -20, 1)], np.zeros(2))[0]
    assert_allclose([values[0, 2], values[1, 3]], 1.044243792e-45, rtol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stage", ["prior", "posterior"])
def test_charts(kind, stage):
    nodes, weights = np.polynomial.legendre.leggauss(150)

    def integrate(case):
        law = update(kind, case)[1] if stage == "posterior" else kind._unchecked(*case[:2])
        low, high = jnp.clip(jnp.array(law._standard_range), -35, 35)
        u = low + (high - low) * (1 + nodes) / 2
        theta, log_density = jax.vmap(law._from_standard)(u)
        masses = weights * (high - low) / 2 * jnp.exp(log_density)
        mean, variance = law._moments()
        spread = masses @ (theta - mean) ** 2
        return (
            masses.sum(),
            masses @ (theta - mean),
            spread,
            variance,
            jax.vmap(law._to_standard)(theta) - u,
        )

    collapsed = [(0, 0, x, 1) for x in (-1, 0, 1)]
    cases = np.r_[CASES[np.abs(CASES[:, 2]) < 1e8], ORDINARY, collapsed]
    total, bias, spread, variance, round_trip = over_rows(integrate)(cases)
    assert_allclose(total, 1, rtol=1e-9)
    assert_close(bias, 0 * bias, 1e-9 * np.sqrt(variance), cases)
    assert_allclose(spread, variance, rtol=1e-8)
    assert_allclose(round_trip[:-3], 0, atol=1e-9)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Normal(1, 2), stats.norm(1, 2)),
        (Uniform(1, 3), stats.uniform(1, 2)),
        (Exponential(1, 2), stats.expon(1, 2)),
        (Laplace(1, 2), stats.laplace(1, 2)),
    ],
)
def test_public_distributions(ours, theirs):
    t = np.array([-np.inf, -60, 0, 1, 1 + 1e-12, 2.5, 3, 60, np.inf])
    q = np.array([0, 1e-200, 1e-9, 0.2, 0.5, 0.7, 0.99, 1 - 1e-12, 1])
    assert_allclose([ours.mean(), ours.sd()], [theirs.mean(), theirs.std()], rtol=1e-14)
    assert_allclose([ours.cdf(t), ours.sf(t)], [theirs.cdf(t), theirs.sf(t)], rtol=1e-12)
    assert_allclose(ours.quantile(q), theirs.ppf(q), rtol=1e-12)


def test_left_half_line():
    q = np.array([0, 1e-30, 0.3, 0.9, 1])
    law = HalfLine._unchecked(0.0, -2.0)
    t = jax.jit(jax.vmap(law._quantile))(q)
    assert_allclose(t, -stats.expon.isf(q, 0, 2), rtol=1e-14)
    assert_allclose(jax.jit(jax.vmap(law._tails))(t), [q, 1 - q], rtol=1e-13)


def test_stacked_laplace_has_its_density_at_the_centre():
    law = Mixture([0.25, 0.75], Laplace([0.0, 0.0], [1.0, 2.0]))
    tails, density = jax.jit(lambda law: jax.jvp(law._law()._tails, (0.0,), (1.0,)))(law)
    assert_allclose([tails, density], [[0.5, 0.5], [0.3125, -0.3125]], rtol=1e-14)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (Normal, (0, -1), "scale.*negative"),
        (Normal, (np.nan, 1), "loc.*not finite"),
        (Laplace, (0, np.inf), "scale.*not finite"),
        (Exponential, (0, [1, -1]), "scale.*negative"),
        (Uniform, (1, 0), "low.*above high"),
        (Uniform, (0, np.inf), "high.*not finite"),
    ],
)
def test_invalid_parameters(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(*arguments)
