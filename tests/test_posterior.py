import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import MODELS, X, bayes, log_likelihoods, make_data, simulate

import ebjax as eb
from ebjax.dist import Discrete, PointMass


def random_prior(model, rng):
    low, high = {"binomial": (0, 1), "poisson": (0, 20), "variance": (0.05, 30)}.get(model, (-9, 9))
    atoms = rng.permutation(np.r_[np.linspace(low, high, 24), max(low, 0)])
    weights = rng.random(25) * (np.arange(25) % 6 > 0)
    return Discrete(atoms, weights / weights.sum())


@pytest.mark.parametrize("model", MODELS)
def test_every_method_against_dense_bayes(model):
    rng = np.random.default_rng(0)
    prior, (_, columns) = random_prior(model, rng), simulate(model, 9000)
    order = np.argsort(prior.atoms)
    atoms = prior.atoms[order]
    marginal, chance = bayes(log_likelihoods(model, columns, atoms), prior.weights[order])
    data = make_data(model, *columns)
    post, mean, t = eb.posterior(prior, data), chance @ atoms, rng.choice(atoms, 9000)

    def quantile(q):
        return atoms[(chance.cumsum(axis=1) >= np.reshape(q, (-1, 1))).argmax(axis=1)]

    q = rng.random(9000)
    pairs = [
        (eb.marginal_log_prob(prior, data), marginal),
        (post.sd(), np.sqrt((chance * (atoms - mean[:, None]) ** 2).sum(axis=1))),
        (post.mean(), mean),
        (post.cdf(t), (chance * (atoms <= t[:, None])).sum(axis=1)),
        (post.sf(t), (chance * (atoms > t[:, None])).sum(axis=1)),
        (post.quantile(q), quantile(q)),
        (post.interval(0.9), (quantile(0.05), quantile(0.95))),
        (post.lfsr(), np.minimum(chance @ (atoms <= 0), chance @ (atoms >= 0))),
        (post.expect(lambda v: jnp.stack([v, v**2])), chance @ np.c_[atoms, atoms**2]),
    ]
    if model != "variance":
        pairs.append((post.lfdr(), chance @ (atoms == 0)))
    for actual, expected in pairs:
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-13)


def test_tiny_tails_keep_their_digits():
    post = eb.posterior(Discrete([-9, 9], [0.5, 0.5]), eb.NormalData([12.0, -12.0]))
    assert_allclose(post.lfsr(), np.exp(-216), rtol=1e-12)
    assert_allclose(post.sf(0)[1], np.exp(-216), rtol=1e-12)


def test_quantiles_at_steps_and_ends():
    prior = Discrete([0, 1, 2, 3, 4], [0, 0.25, 0.5, 0.25, 0])
    post = eb.posterior(prior, eb.NormalData(np.zeros(6), np.inf))
    assert_array_equal(post.quantile([0, 0.25, 0.26, 0.75, 0.76, 1]), [1, 1, 2, 2, 3, 3])


@pytest.mark.parametrize("key", [jax.random.key(0), jax.random.PRNGKey(0)])
def test_draws(key, x64):
    post = eb.posterior(Discrete([-1, 0, 2], [0.3, 0.4, 0.3]), eb.NormalData([0.5, 0.5, -1]))
    draws = post.sample(key, 20_000)
    assert draws.shape == (20_000, 3)
    assert_allclose((draws == 0).mean(axis=0), post.lfdr(), atol=0.015)
    assert_allclose(draws.mean(axis=0), post.mean(), atol=0.03)
    assert abs(np.corrcoef(draws.T)[0, 1]) < 0.03
    assert_array_equal(jax.jit(lambda key: post.sample(key, 20_000))(key), draws)


def test_priors_that_vary_by_unit():
    rng = np.random.default_rng(1)
    atoms, weights = rng.normal(size=(5, 4)), rng.dirichlet(np.ones(4), 5)
    for a, w in (atoms, weights), (atoms[0], weights), (atoms, weights[0]):
        post = eb.posterior(Discrete(a, w), eb.NormalData(X))
        joint = w * np.exp(-0.5 * (X[:, None] - a) ** 2)
        assert_allclose(post.mean(), (joint * a).sum(axis=1) / joint.sum(axis=1))
    assert_allclose(eb.posterior(PointMass(X + 1), eb.NormalData(X)).quantile(0.3), X + 1)
    assert_allclose(eb.marginal_log_prob(PointMass(2), eb.PoissonData([0, 1])), [-2, np.log(2) - 2])


def test_expectations_ignore_atoms_without_mass_and_see_changed_globals():
    post = eb.posterior(Discrete([0, 2], [0, 1]), eb.PoissonData([1]))
    assert_allclose(post.expect(jnp.log), np.log(2))
    state = {"power": 2.0}

    def moment(theta):
        return theta ** state["power"]

    assert_allclose(post.expect(moment), 4)
    state["power"] = 3.0
    assert_allclose(post.expect(moment), 8)


def test_results_belong_to_the_caller():
    post = eb.posterior(Discrete([-1, 1], [0.5, 0.5]), eb.NormalData(X))
    post.sd()
    for _ in range(2):
        post.mean()[:] = 0
        assert_allclose(post.mean(), np.tanh(X), atol=1e-15)


def test_atoms_without_mass_may_lie_outside_the_model():
    prior = Discrete([-1, 2], [0, 1])
    for data in eb.PoissonData([3]), eb.CustomData(lambda t, k: k * jnp.log(t) - t, [3]):
        assert_allclose(eb.posterior(prior, data).mean(), 2)


def test_exact_observations():
    prior = Discrete([1e-12, 1, 3], [0.2, 0.3, 0.5])
    assert_allclose(eb.posterior(prior, eb.VarianceData([0.0], 100)).mean(), 1e-12)
    assert_allclose(eb.posterior(prior, eb.NormalData([1.0, 3.0], 0.0)).mean(), [1, 3])


def test_impossible_unit():
    data = eb.PoissonData([0, 3])
    assert_array_equal(eb.marginal_log_prob(PointMass(0), data), [0, -np.inf])
    with pytest.raises(ValueError, match="row 1 is impossible under the prior"):
        eb.posterior(PointMass(0), data).mean()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda post: post.quantile(1.5), r"q: entry 0 is not in \[0, 1\]"),
        (lambda post: post.interval(95), "level"),
        (lambda post: post.cdf([1, 2]), r"t has shape \(2,\)"),
        (lambda post: post.lfdr(), "spike at exactly 0"),
        (lambda post: post.sample(0, 3), "key must"),
        (lambda post: eb.posterior(post.prior, eb.PoissonData([1])).mean(), "PoissonData needs"),
        (lambda post: eb.posterior(PointMass([1, 2]), post.data), "for 5 units"),
        (lambda post: Discrete([0, 1], [1, 1]), "sum to 1"),
        (lambda post: Discrete([0, 1], [2, -1]), "weights: entry 1 is negative"),
        (lambda post: Discrete([0, 1], [1]), "shape"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(eb.posterior(Discrete([-1, 1], [0.5, 0.5]), eb.NormalData(X)))


def test_threads_share_one_compilation():
    events = []

    def record(name, *_, **__):
        events.append(name)

    post = eb.posterior(Discrete([-1, 1], [0.5, 0.5]), eb.NormalData(np.zeros(20_000)))
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        assert_allclose(post.expect(lambda theta: 7 + theta), 7)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert sum("backend_compile" in name for name in events) == 1
