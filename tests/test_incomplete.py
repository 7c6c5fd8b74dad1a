"""The incomplete beta and gamma functions, and Student's tails, against mpmath."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, special, stats

from ebjax._special.incomplete import beta_tails, gamma_tails, student_tails

SHAPES = [1e-4, 0.03, 0.5, 1.0, 2.5, 8.0, 39.9, 40.0, 300.0, 1e4]
LEVELS = [1e-290, 1e-40, 1e-6, 0.01, 0.1, 0.2, 0.3, 0.4, 0.5]


@pytest.fixture(autouse=True)
def precise():
    with jax.enable_x64(True), mp.workdps(50):
        yield


def table(function, cases):
    run = jax.jit(jax.vmap(function))
    return jax.tree.map(np.asarray, run(*np.array(cases, float).T))


def by_shapes(a, b, t):
    return beta_tails(a + b, a / (a + b), b / (a + b), t)


def test_gamma_tails_match_scipy():
    inverses = special.gammaincinv, special.gammainccinv
    cases = [(a, a, inverse(a, q)) for a in SHAPES for q in LEVELS for inverse in inverses]
    cases += [(a, a, a + step) for a in SHAPES for step in (0, 1.49, 1.51)]
    a, _, x = np.array([case for case in cases if case[2] > 1e-300]).T
    below, above = table(gamma_tails, np.c_[a, a, x])
    np.testing.assert_allclose(below, special.gammainc(a, x), rtol=1e-10)
    assert np.all(abs(above / special.gammaincc(a, x) - 1) < 1e-10 + 1e-13 / a)


def test_beta_tails_match_scipy():
    cases = []
    for a, b in itertools.product([*SHAPES, 1e9], SHAPES):
        places = [*special.betaincinv(a, b, LEVELS[1:]), *special.betainccinv(a, b, LEVELS[1:])]
        places += [(a + 1.5) / (a + b + 3) * (1 + step) for step in (-1e-11, 1e-11)]
        cases += [(a, b, t) for t in [*places, 1e-290 ** (1 / a)] if 1e-300 < t < 1]
    a, b, t = np.array(cases).T
    truths = special.betainc(a, b, t), special.betaincc(a, b, t)
    for found, truth in zip(table(by_shapes, cases), truths, strict=True):
        assert np.all(abs(found - truth) <= (1e-10 + 1e-13 / np.minimum(a, b)) * truth + 1e-280)


def outer_integral(log_density, t, step):
    """The tail on the side of `step`, over which the density falls by about e."""
    top = log_density(t)
    relative = integrate.quad(
        lambda s: float(mp.exp(log_density(t + mp.mpf(s) * step) - top)),
        0,
        40,
        epsabs=1e-13,
        epsrel=1e-13,
    )[0]
    return float(relative * abs(step) * mp.exp(top))


def test_huge_shapes():
    cases, truths = [], []
    for size, z in itertools.product([1e6, 1e15, 1e22], [-36, -0.7, 0.1, 5]):
        n, step = mp.mpf(size), np.sign(z) / max(1, abs(z)) / size**0.5
        x, t = 1 + z / size**0.5, 0.25 + 0.4 * z / size**0.5

        def gamma(x, n=n):
            return (n - 1) * mp.log(x) - n * x + n * mp.log(n) - mp.loggamma(n)

        scale = mp.log(mp.beta(n / 4, 3 * n / 4))

        def beta(t, n=n, scale=scale):
            return (n / 4 - 1) * mp.log(t) + (3 * n / 4 - 1) * mp.log(1 - t) - scale

        cases.append((size, x, t, z))
        truths.append([outer_integral(f, mp.mpf(v), step) for f, v in [(gamma, x), (beta, t)]])

    def outer(size, x, t, z):
        both = gamma_tails(size, 1.0, x), beta_tails(size, 0.25, 0.75, t)
        return jnp.stack([jnp.where(z < 0, *tails) for tails in both])

    np.testing.assert_allclose(table(outer, cases), truths, rtol=1e-10)


def test_student_tails_match_scipy():
    sizes = [0, 1e-9, 0.99e-4, 1.01e-4, 0.3, 1, 1.7, 2, 2.1, 6, 36, 1e5, 1e100, np.inf]
    dfs = [0.1, 1.5, 4, 30, 1e3, 1e12, np.inf]
    cases = [(sign * size, df) for size in sizes for sign in (-1, 1) for df in dfs]
    t, df = np.array(cases).T
    below, above = table(student_tails, cases)
    np.testing.assert_allclose(below, stats.t.cdf(t, df), rtol=1e-10, atol=1e-300)
    np.testing.assert_allclose(above, stats.t.sf(t, df), rtol=1e-10, atol=1e-300)


def student_sf(t, df):
    return 0.5 - t * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df) / mp.sqrt(df) / mp.beta(
        0.5, df / 2
    )


@pytest.mark.parametrize(
    ("function", "exact", "outer", "cases"),
    [
        (
            lambda a, x: gamma_tails(a, a, x)[1],
            lambda a, x: mp.gammainc(a, x, regularized=True),
            jax.jacrev,
            [(1e-3, 0.2), (0.7, 300.0), (3.0, 3.0), (3.0, 4.5), (40.0, 40.0), (200.0, 600.0)],
        ),
        (
            lambda a, b, t: by_shapes(a, b, t)[0],
            lambda a, b, t: mp.betainc(a, b, 0, t, regularized=True),
            jax.jacfwd,
            [
                (2, 2, 0.5),
                (0.01, 3, 0.9),
                (5, 0.3, 1e-30),
                (60, 60, 0.5),
                (90, 50, 0.1),
                (2, 900, 0.004),
            ],
        ),
        (
            lambda t, df: student_tails(t, df)[1],
            student_sf,
            jax.jacfwd,
            [(0.0, 3.0), (-5e-5, 0.1), (1.0, 1.0), (-2.5, 7.0), (1e4, 2.5), (6.0, 500.0)],
        ),
    ],
    ids=["gamma", "beta", "student"],
)
def test_derivatives_in_every_argument(function, exact, outer, cases):
    def slopes(point):
        return (jax.grad(lambda point: function(*point))(point),) * 2

    found = table(lambda *point: outer(slopes, has_aux=True)(jnp.stack(point)), cases)
    for case, hessian, gradient in zip(cases, *found, strict=True):
        unit = np.eye(len(case), dtype=int)
        first = [mp.diff(exact, case, tuple(i)) for i in unit]
        second = [[mp.diff(exact, case, tuple(i + j)) for i in unit] for j in unit]
        floor = 1e-12 * float(exact(*case))
        np.testing.assert_allclose(gradient, np.array(first, float), rtol=1e-8, atol=floor)
        np.testing.assert_allclose(hessian, np.array(second, float), rtol=1e-7, atol=floor)


def test_student_derivatives_at_the_limits():
    cases = list(itertools.product([-np.inf, -30, 0, 0.5, 3, 1e200, np.inf], [np.inf]))
    by_t, by_df = table(jax.grad(lambda t, df: student_tails(t, df)[0], (0, 1)), cases)
    t = np.clip(np.array(cases)[:, 0], -99, 99)
    np.testing.assert_allclose(by_t, stats.norm.pdf(t), rtol=1e-11)
    assert not by_df.any()
