"""Ranks, against all pairs, enumeration, quadrature and simulation in NumPy and SciPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import ebjax as eb
from ebjax import dist, expected_ranks, top_probability
from ebjax.decisions.ranking import lattice, pooling
from ebjax.decisions.ranking.poisson_binomial import PoissonBinomial, leaving_out

thorough = pytest.mark.thorough
STANDARD = dist.Normal(0, 1)
ATOMS = dist.Discrete([2, -1, 0, 2, 5], [0.1, 0.3, 0.5, 0.1, 0])


def normal_units(n, low, high, loc=0.0):
    """Data under N(loc, 1), and each posterior's mean and sd."""
    rng = np.random.default_rng(n)
    se = np.exp(rng.uniform(np.log(low), np.log(high), n))
    offset = rng.normal(size=n) * np.hypot(1, se)
    return eb.NormalData(loc + offset, se), loc + offset / (1 + se**2), se / np.hypot(1, se)


def pairwise(mean, sd, rows=slice(None)):
    return 0.5 + special.ndtr((mean - mean[rows, None]) / np.hypot(sd, sd[rows, None])).sum(axis=1)


def assert_matches_draws(prior, data, draws, k):
    n = draws.shape[1]
    order = np.lexsort([np.random.default_rng(0).random(draws.shape), -draws])
    ranks, noise = 1 + order.argsort(), 2.2 / np.sqrt(len(draws))
    np.testing.assert_allclose(expected_ranks(prior, data), ranks.mean(axis=0), atol=noise * n)
    np.testing.assert_allclose(top_probability(prior, data, k), (ranks <= k).mean(0), atol=noise)
    bottom = top_probability(prior, data, k, largest=False)
    np.testing.assert_allclose(bottom, (ranks > n - k).mean(axis=0), atol=noise)


@pytest.mark.parametrize(("n", "low", "high"), [(8, 0.3, 3), (100, 1e-5, 5), (100, 1e-7, 1e-6)])
def test_normal_ranks_match_all_pairs(n, low, high):
    data, mean, sd = normal_units(n, low, high)
    ranks = expected_ranks(STANDARD, data)
    np.testing.assert_allclose(ranks, pairwise(mean, sd), atol=1e-4 * n)
    np.testing.assert_allclose(ranks.sum(), n * (n + 1) / 2, rtol=1e-8)
    np.testing.assert_allclose(expected_ranks(STANDARD, data, largest=False), n + 1 - ranks)


@pytest.mark.parametrize(("n", "low", "high"), [(8, 0.3, 3), (30, 0.01, 3)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_chance_of_being_best_matches_quadrature(n, low, high, sign):
    data, mean, sd = normal_units(n, low, high)
    t = np.linspace(-7, 7, 14001)[:, None]
    logs = special.log_ndtr((t - sign * mean) / sd)
    density = stats.norm.pdf(t, sign * mean, sd) * np.exp(logs.sum(axis=1, keepdims=True) - logs)
    best = top_probability(STANDARD, data, 1, largest=sign > 0)
    np.testing.assert_allclose(best, integrate.trapezoid(density, t, axis=0), atol=3e-4)


def test_shared_atoms_match_enumeration():
    x, atoms = np.array([-1.0, 0.3, 0.3, 1.5, 4.0]), np.array([-1, 0, 2])
    masses = stats.norm.pdf(x[:, None], atoms) * [0.3, 0.5, 0.2]
    masses /= masses.sum(axis=1, keepdims=True)
    states = np.array(list(itertools.product(range(3), repeat=5)))
    chance = masses[np.arange(5), states].prod(axis=1)
    above, tied = (
        f(states[:, None], states[..., None]).sum(axis=2) for f in (np.greater, np.equal)
    )
    data = eb.NormalData(x)
    ranks = chance @ (above + (tied + 1) / 2)
    np.testing.assert_allclose(expected_ranks(ATOMS, data), ranks, rtol=1e-12)
    for k in range(1, 7):
        expected = chance @ np.clip((k - above) / tied, 0, 1)
        np.testing.assert_allclose(top_probability(ATOMS, data, k), expected, atol=3e-4)


@pytest.mark.parametrize("prior", [STANDARD, ATOMS])
def test_weights_stand_for_units(prior):
    x, weights = np.array([-1.0, 0.5, 2.0, 1.0]), np.array([3, 40, 1, 0])
    table, units = eb.NormalData(x, weights=weights), np.repeat(x, weights)
    for summary in expected_ranks, lambda *pair: top_probability(*pair, 3):
        found = summary(prior, table)
        expected = summary(prior, eb.NormalData(units))
        np.testing.assert_allclose(np.repeat(found, weights), expected, atol=2e-4)
        joined = summary(prior, eb.NormalData([*units, 1.0]))
        np.testing.assert_allclose(found[3], joined[-1], atol=3e-4)


@pytest.mark.parametrize("prior", [dist.Normal(1, 0), dist.PointMass(1), dist.Discrete([1], [1])])
def test_a_collapsed_prior_ties_everyone(prior):
    data = eb.NormalData(np.linspace(-2, 3, 8))
    np.testing.assert_allclose(expected_ranks(prior, data), 4.5)
    np.testing.assert_allclose(top_probability(prior, data, 2), 0.25)


def test_an_extreme_outlier_leaves_the_rest_alone():
    data, mean, sd = normal_units(8, 0.3, 3)
    more = eb.NormalData([*data.x, -1e14, 1e14], [*data.se, 1, 1])
    expected = [*(1 + pairwise(mean, sd)), 10, 1]
    np.testing.assert_allclose(expected_ranks(STANDARD, more), expected, atol=1e-4)
    expected = [*top_probability(STANDARD, data, 1), 0, 1]
    np.testing.assert_allclose(top_probability(STANDARD, more, 2), expected, atol=1e-3)


def test_precise_units_and_those_without_data():
    x, se = [1.0, 0.0, np.nan, 9.0, np.nan], [0, 0, 1, np.inf, 1]
    data = eb.NormalData(x, se, weights=[1, 1, 1, 1, np.nan], missing="omit")
    below = stats.norm.cdf(1)
    expected = [3 - 2 * below, 3, 2 + below, 2 + below, 2.5 + below]
    np.testing.assert_allclose(expected_ranks(STANDARD, data), expected, atol=1e-3)
    best = [below**2, 0, (1 - below**2) / 2, (1 - below**2) / 2, (1 - below**3) / 3]
    np.testing.assert_allclose(top_probability(STANDARD, data, 1), best, atol=2e-3)


@pytest.mark.parametrize("n", [0, 1])
def test_too_few_units_to_rank(n):
    data = eb.NormalData(np.zeros(n))
    np.testing.assert_array_equal(expected_ranks(STANDARD, data), np.ones(n))
    np.testing.assert_array_equal(top_probability(STANDARD, data, 1), np.ones(n))


def test_jax_input_gives_numpy_results(x64):
    data = eb.NormalData(jnp.array([2.0, 0.0, 1.0]))
    for found in expected_ranks(STANDARD, data), top_probability(STANDARD, data, 1):
        assert (type(found), found.dtype) == (np.ndarray, np.float64)
    ranks = pairwise(np.array([1, 0, 0.5]), np.full(3, 0.5**0.5))
    np.testing.assert_allclose(expected_ranks(STANDARD, data), ranks, rtol=1e-5)


@pytest.mark.parametrize(("n", "k"), [(6, 2), (400, 180), (400, 215)])
def test_counts_match_convolution(n, k):
    chances, tally = np.random.default_rng(0).beta(0.5, 0.5, (n, 1)), PoissonBinomial(1)
    tally.add(chances, np.ones(n))
    law = np.ones(1)
    for p in chances[1:, 0]:
        law = np.convolve(law, [1 - p, p])
    found = leaving_out(tally.fewer_than(k), chances)[0, 0]
    np.testing.assert_allclose(found, law[:k].sum(), atol=1e-5)


def test_crowded_rows():
    n = 2**15
    data, mean, sd = normal_units(n, 0.7, 1.4)
    rows = np.append(np.arange(40), mean.argmax())
    ranks = expected_ranks(STANDARD, data)
    np.testing.assert_allclose(ranks[rows], pairwise(mean, sd, rows), atol=1e-3 * n)
    np.testing.assert_allclose(ranks.sum(), n * (n + 1) / 2, rtol=1e-8)


@thorough
@pytest.mark.parametrize(("n", "error"), [(500, 1e-4), (10_000, 1e-3), (100_000, 1e-3)])
def test_a_spike_matches_all_pairs(n, error):
    data, mean, sd = normal_units(n, 0.5, 2)
    slab = 0.3 * stats.norm.pdf(data.x, 0, np.hypot(1, data.se))
    slab /= slab + 0.7 * stats.norm.pdf(data.x, 0, data.se)
    positive, spike, rows = special.ndtr(mean / sd), (1 - slab).sum(), slice(100)
    passed = special.ndtr((mean - mean[rows, None]) / np.hypot(sd, sd[rows, None])) @ slab
    expected = (1 - slab[rows]) * (spike / 2 + slab @ positive)
    expected += 0.5 + slab[rows] * (spike * (1 - positive[rows]) + passed)
    ranks = expected_ranks(dist.Mixture([0.7, 0.3], [dist.PointMass(0), STANDARD]), data)
    np.testing.assert_allclose(ranks[rows], expected, atol=error * n)


@thorough
def test_more_edges_than_knots(monkeypatch):
    monkeypatch.setattr(pooling, "_KNOTS", 2**14)
    loc = np.linspace(-1, 1, 3000)
    data, mean, sd = normal_units(3000, 1e-4, 3, loc)
    ranks = expected_ranks(dist.Normal(loc, 1), data)
    np.testing.assert_allclose(ranks, pairwise(mean, sd), atol=1.0)
    np.testing.assert_allclose(ranks.sum(), 3000 * 3001 / 2, rtol=1e-8)


def crowds(rng, n):
    sizes, trials, df = rng.uniform(1, 3, n), rng.integers(0, 30, n), rng.integers(3, 6, n)
    x = np.where(rng.random(n) < 0.01, np.nan, rng.normal(0, 2, n))
    spiked = dist.Mixture([0.7, 0.3], dist.Normal(0, [0, 3]))
    return {
        "spike": (spiked, eb.NormalData(x, sizes / 2, missing="omit")),
        "student": (ATOMS, eb.StudentData(x, sizes / 2, df=5, missing="omit")),
        "poisson": (dist.Gamma(2, 1), eb.PoissonData(rng.poisson(2 * sizes), sizes)),
        "binomial": (dist.Beta(2, 3), eb.BinomialData(rng.binomial(trials, 0.4), trials)),
        "variance": (dist.ScaledInvChi2(6, 1), eb.VarianceData(rng.chisquare(df) / df, df)),
    }


@thorough
@pytest.mark.parametrize("name", ["spike", "student", "poisson", "binomial", "variance"])
def test_the_lattice_changes_little(name, monkeypatch):
    n = 6000
    prior, data = crowds(np.random.default_rng(0), n)[name]
    ranks, top = expected_ranks(prior, data), top_probability(prior, data, 300)
    monkeypatch.setattr(lattice, "FEWEST_ROWS", 0)
    monkeypatch.setattr(lattice, "_CROWD", 2)
    np.testing.assert_allclose(expected_ranks(prior, data), ranks, atol=1e-3 * n)
    np.testing.assert_allclose(top_probability(prior, data, 300), top, atol=2e-3)


@thorough
@pytest.mark.parametrize("shape", [0.05, 3.0])
def test_counts_match_draws(shape):
    rng, counts, sizes = (
        np.random.default_rng(0),
        np.array([0, 0, 1, 4, 4, 90]),
        [1, 9, 4, 4, 9, 99],
    )
    draws = rng.gamma(shape + counts, 1 / np.add(1, sizes), (200_000, 6))
    assert_matches_draws(dist.Gamma(shape, 1), eb.PoissonData(counts, sizes), draws, 2)
    draws = rng.beta(shape + counts, 0.5 + np.subtract(sizes, counts), (200_000, 6))
    assert_matches_draws(dist.Beta(shape, 0.5), eb.BinomialData(counts, sizes), draws, 2)


@thorough
@pytest.mark.parametrize(
    "prior",
    [
        dist.Mixture([0.8, 0.2], [dist.PointMass(0), dist.Laplace(0, 2)]),
        dist.Mixture([0.5, 0.3, 0.2], dist.Uniform([0, -1, 0], [0, 0, 4])),
        dist.Shifted(
            dist.Discrete(1.1 * ATOMS.atoms, ATOMS.weights), np.repeat([0.1, 0.7], 4), 0.3
        ),
    ],
)
def test_other_priors_match_draws(prior):
    data = eb.NormalData(np.array([-2.0, -0.5, 0.0, 0.2, 0.2, 1.0, 2.0, 3.0]))
    assert_matches_draws(
        prior, data, eb.posterior(prior, data).sample(jax.random.key(0), 20_000), 3
    )


@thorough
def test_a_custom_model_matches_its_closed_form():
    x = np.array([2.0, 0.0, 1.0])
    custom = eb.CustomData(lambda theta, x: -((x - theta) ** 2) / 2, x)
    for summary in expected_ranks, lambda *pair: top_probability(*pair, 1):
        expected = summary(STANDARD, eb.NormalData(x))
        np.testing.assert_allclose(summary(STANDARD, custom), expected, atol=1e-5)


@thorough
def test_covariates():
    rng = np.random.default_rng(0)
    z = rng.normal(size=200)
    data = eb.NormalData(z + rng.normal(0, 1.5, 200), covariates=z)
    post = eb.fit(data, eb.families.Normal(eb.Linear())).posterior(data)
    assert_matches_draws(post.prior, data, rng.normal(post.mean(), post.sd(), (20_000, 200)), 20)


def test_bad_input():
    data = eb.NormalData([0.0, 1.0])
    for k in 0, 1.5, True, None:
        with pytest.raises(ValueError, match="k must be a whole number"):
            top_probability(STANDARD, data, k)
    with pytest.raises(ValueError, match="largest must"):
        expected_ranks(STANDARD, data, largest="no")
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(expected_ranks)(STANDARD, data)
    with pytest.raises(ValueError, match="row 1 is impossible"):
        expected_ranks(dist.PointMass(0), eb.PoissonData([0, 1]))
