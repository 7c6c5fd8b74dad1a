"""Vector data, against SciPy and NumPy brute force."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import ebjax as eb
from ebjax import MultivariateNormalData as Data
from ebjax.families import NPMLE, MultivariateNormal

thorough = pytest.mark.thorough


def ring(rng, n, d=2):
    angle = rng.uniform(0, 2 * np.pi, n)
    return np.pad(4 * np.stack([np.cos(angle), np.sin(angle)], axis=1), [(0, 0), (0, d - 2)])


def observe(theta, rng):
    n, d = theta.shape
    factors = np.tril(rng.normal(size=(n, d, d)), -1) * 0.4 / np.sqrt(d) + np.eye(d)
    factors *= np.exp(0.3 * rng.normal(size=(n, d, 1)))
    x = theta + np.einsum("nij,nj->ni", factors, rng.normal(size=(n, d)))
    return x, factors @ factors.swapaxes(1, 2)


def simulate(n, d=2, seed=0):
    rng = np.random.default_rng(seed)
    theta = ring(rng, n, d)
    return theta, *observe(theta, rng)


def log_densities(x, cov, atoms):
    offsets = atoms - x[:, None]
    distances = ((offsets @ np.linalg.inv(cov)) * offsets).sum(axis=-1)
    return -0.5 * (distances + np.linalg.slogdet(2 * np.pi * cov)[1][:, None])


def normal_log_densities(x, cov, loc, prior_cov):
    return log_densities(x, cov + prior_cov, loc[None])[:, 0]


def assert_certified(fit, x, cov, weights=None, tol=1e-8):
    weights = np.ones(len(x)) if weights is None else weights
    logs = log_densities(x, cov, fit.prior.atoms)
    marginal = special.logsumexp(logs, b=fit.prior.weights, axis=1)
    gradient = weights @ np.exp(logs - marginal[:, None]) / weights.sum()
    assert fit.converged
    assert np.log(gradient.max()) <= tol + 1e-11
    assert fit.gap == pytest.approx(weights.sum() * np.log(gradient.max()), abs=1e-7)
    assert fit.log_likelihood == pytest.approx(weights @ marginal, rel=1e-10)


THETA, X, COV = simulate(200)
ATOMS = ring(np.random.default_rng(1), 24)
DISCRETE = eb.dist.Discrete(ATOMS, np.r_[0, np.full(23, 1 / 23)])
NORMAL = eb.dist.MultivariateNormal([1, -1], [[4, 1], [1, 2]])


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Data(X, changed(COV, 7, [[1, 2], [2, 1]])), "cov: row 7 is not positive definite"),
        (lambda: Data(X, changed(COV, 8, 0.3)), "cov: row 8 is not positive definite"),
        (lambda: Data(X, changed(COV, 9, [[1, 0], [0.5, 1]])), "cov: row 9 is not symmetric"),
        (lambda: Data(X, changed(COV, (3, 0, 0), np.inf)), "cov: row 3 is infinite"),
        (lambda: Data(X, changed(COV, (3, 0, 1), np.nan)), "cov: row 3 is missing"),
        (lambda: Data(X, se=changed(X * X, (5, 1), 0)), "se: row 5 .* not positive definite"),
        (lambda: Data(changed(X, (4, 1), np.inf), COV), "x: row 4 is infinite"),
        (lambda: Data(X, COV, se=1), "either cov or se"),
        (lambda: Data(X[:, 0], se=1), r"x has shape \(200,\)"),
        (lambda: Data(np.zeros((3, 17)), se=1), "limit, 16"),
        (lambda: Data(X, se=np.ones(200)), r"se has shape \(200,\)"),
        (lambda: Data(X, COV, weights=X), "weights has shape"),
        (lambda: eb.fit(Data(X, COV), NPMLE([0, 1])), r"need \(M, 2\)"),
        (lambda: eb.fit(Data(X, COV), eb.families.Normal(scale=1)), "takes no scale"),
        (lambda: eb.fit(Data(X, COV), MultivariateNormal(loc=[0, 0, 0])), "2 dimensions"),
        (lambda: eb.fit(Data(X, COV), init=NORMAL), "init must be a prior of NPMLE"),
        (lambda: eb.fit(eb.NormalData([1, 2]), MultivariateNormal()), "needs Multivariate"),
        (lambda: eb.fit(eb.NormalData([1, 2]), NPMLE(ATOMS)), r"need \(M,\)"),
        (lambda: eb.fit(eb.NormalData([1, 2]), NPMLE(10_000)), "limit, 8192"),
        (lambda: eb.posterior(DISCRETE, eb.NormalData([1, 2])), "vector θ"),
        (lambda: eb.posterior(eb.dist.Normal(0, 1), Data(X, COV)), "must be a MultivariateNormal"),
        (lambda: eb.posterior(NORMAL, Data(X[:, :1], se=1)), "in 1 dimensions"),
        (lambda: eb.dist.Mixture([0.5, 0.5], [NORMAL, DISCRETE]), "vector θ"),
        (lambda: eb.dist.MultivariateNormal(0, [[1, 2], [2, 1]]), "semidefinite"),
        (lambda: eb.dist.Discrete(ATOMS, np.ones(24)), "do not sum to 1"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_other_families_are_refused():
    families = eb.families
    for family in [
        families.SmoothNPMLE(),
        families.LogSpline(),
        families.Gamma(),
        families.PointNormal(loc=0),
        families.ScaleMixture(loc=0),
        families.Unimodal(loc=None),
        families.LocationScale(NPMLE(), loc=0, scale=1),
        families.Custom(lambda scale, _: eb.dist.Normal(0, scale), 1.0),
    ]:
        with pytest.raises(ValueError, match="MultivariateNormalData"):
            eb.fit(Data(X, COV), family)


def test_discrete_posterior():
    data = Data(X, COV)
    logs = [stats.multivariate_normal(x, c).logpdf(ATOMS) for x, c in zip(X, COV, strict=True)]
    joint = np.exp(logs) * DISCRETE.weights
    shares = joint / joint.sum(axis=1, keepdims=True)
    post, mean = eb.posterior(DISCRETE, data), shares @ ATOMS
    cov = np.einsum("nm,nmi,nmj->nij", shares, *[ATOMS - mean[:, None]] * 2)
    np.testing.assert_allclose(eb.marginal_log_prob(DISCRETE, data), np.log(joint.sum(axis=1)))
    np.testing.assert_allclose(post.mean(), mean)
    np.testing.assert_allclose(post.cov(), cov, atol=1e-13)
    np.testing.assert_allclose(post.sd() ** 2, np.einsum("nii->ni", cov), atol=1e-13)
    null = np.array([1.0, -2.0])
    rates = np.minimum(shares @ (null >= ATOMS), shares @ (null <= ATOMS))
    np.testing.assert_allclose(post.lfsr(null), rates)
    np.testing.assert_allclose(post.expect(lambda t: t[0] * t[1]), shares @ ATOMS.prod(axis=1))
    for bound, q in zip(post.interval(0.8), [0.1, 0.9], strict=True):
        assert (np.einsum("nm,nmi->ni", shares, bound[:, None] >= ATOMS) >= q).all()
        assert (np.einsum("nm,nmi->ni", shares, bound[:, None] > ATOMS) < q).all()
    draws = post.sample(jax.random.key(0), 400)
    assert draws.shape == (400, 200, 2)
    assert (abs(draws.mean(axis=0) - mean) < 0.25 * post.sd() + 0.02).all()


@pytest.mark.parametrize("d", [2, pytest.param(7, marks=thorough)])
def test_normal_posterior(d):
    _, x, cov = simulate(200, d)
    rng = np.random.default_rng(2)
    loc = rng.normal(size=d)
    for rank in d, d - 1:
        factor = rng.normal(size=(d, rank))
        prior = eb.dist.MultivariateNormal(loc, factor @ factor.T)
        gain = prior.cov @ np.linalg.inv(prior.cov + cov)
        mean, spread = loc + np.einsum("nij,nj->ni", gain, x - loc), gain @ cov
        sd, post = np.sqrt(np.einsum("nii->ni", spread)), eb.posterior(prior, Data(x, cov))
        marginal = normal_log_densities(x, cov, loc, prior.cov)
        np.testing.assert_allclose(eb.marginal_log_prob(prior, post.data), marginal)
        np.testing.assert_allclose(post.mean(), mean)
        np.testing.assert_allclose(post.cov(), spread, atol=1e-13)
        np.testing.assert_allclose(post.lfsr(), stats.norm.sf(abs(mean) / sd))
        draws = (post.sample(jax.random.key(0), 200) - mean) / sd
        products = np.einsum("sni,snj->ij", draws, draws) / draws[..., 0].size
        correlation = (spread / sd[:, None] / sd[..., None]).mean(axis=0)
        np.testing.assert_allclose(products, correlation, atol=0.04)
    second = spread + mean[:, None] * mean[..., None]
    np.testing.assert_allclose(post.expect(lambda t: jnp.outer(t, t)), second, atol=1e-10)


@thorough
@pytest.mark.parametrize("prior", [DISCRETE, NORMAL])
def test_unobserved_coordinates_and_omitted_rows(prior):
    x, se = [[1, 5], [1, 5], [np.nan, 0], [1, 1]], [[1, np.inf], [np.inf] * 2, [1, 1], [1e-7] * 2]
    data = Data(x[: 3 + (prior is NORMAL)], se=se[: 3 + (prior is NORMAL)], missing="omit")
    post, marginal = eb.posterior(prior, data), eb.marginal_log_prob(prior, data)
    first = (
        eb.dist.Normal(1, 2) if prior is NORMAL else eb.dist.Discrete(ATOMS[:, 0], prior.weights)
    )
    assert marginal[0] == pytest.approx(eb.marginal_log_prob(first, eb.NormalData([1]))[0])
    assert (marginal[1:3] == 0).all()
    np.testing.assert_allclose(post.mean()[1:3], [prior.mean()] * 2)
    np.testing.assert_allclose(post.quantile(0.3)[1:3], [prior.quantile(0.3)] * 2)
    np.testing.assert_allclose(post.sd()[3:], 1e-7, rtol=1e-9)
    assert prior.sample(jax.random.key(0), 5).shape == (5, 2)
    assert prior.cdf(np.zeros((3, 2))).shape == (3, 2)
    assert eb.posterior(prior, Data(np.zeros((0, 2)), se=1)).cov().shape == (0, 2, 2)


def test_a_square_table_of_atoms_follows_the_data():
    prior = eb.dist.Discrete([[9, 9], [0, 1]], [0, 1])
    np.testing.assert_allclose(eb.posterior(prior, Data(X / 9, COV)).mean(), [[0, 1]] * 200)
    assert not isinstance(eb.posterior(prior, eb.NormalData([0, 5])).prior, type(DISCRETE))


def test_default_atoms():
    weights = np.random.default_rng(3).integers(0, 3, 200).astype(float)
    fit = eb.fit(Data(X, COV, weights=weights))
    assert_certified(fit, X, COV, weights)
    assert isinstance(fit.prior, eb.dist.Discrete)
    assert fit.prior.atoms.shape == (512, 2)
    assert (fit.prior.weights > 0).sum() < 50
    assert eb.fit(Data(X, COV, weights=weights), init=fit).steps <= 1

    scale, shift = np.array([1e-6, 1e3]), np.array([0, 1e9])
    x = changed(X, weights == 0, np.nan) * scale + shift
    moved = eb.fit(Data(x, COV * scale * scale[:, None], weights=weights, missing="omit"))
    np.testing.assert_allclose((moved.prior.atoms - shift) / scale, fit.prior.atoms, atol=1e-5)


def test_outliers_get_atoms_of_their_own():
    x = changed(X, slice(2), [[1e12, -1e12], [0, 1e3]])
    fit = eb.fit(Data(x, COV))
    assert_certified(fit, x, COV)
    mean = fit.posterior(Data(x, COV)).mean()
    np.testing.assert_allclose(mean[:2], x[:2], atol=0.1)
    assert ((mean - THETA)[2:] ** 2).mean() < 0.7 * ((X - THETA) ** 2).mean()


def test_more_atoms_than_a_shortlist():
    atoms = np.stack(np.meshgrid(*[np.linspace(-7, 7, 95)] * 2), axis=-1).reshape(-1, 2)
    fit = eb.fit(Data(X, COV), NPMLE(atoms))
    assert_certified(fit, X, COV)
    np.testing.assert_array_equal(fit.prior.atoms, atoms)


@thorough
def test_faults_of_the_atoms():
    with pytest.warns(eb.FitWarning, match="does not cover"):
        eb.fit(Data(X + 100, COV), NPMLE(ATOMS))
    with pytest.warns(eb.FitWarning, match="too few points"):
        eb.fit(Data(X * 10, COV), NPMLE(24))
    with pytest.warns(eb.FitWarning, match="max_steps"):
        eb.fit(Data(X, COV), NPMLE(2000), solver=eb.solvers.Newton(max_steps=3))
    assert_certified(eb.fit(Data(X, COV), solver=eb.solvers.EM(), tol=1e-2), X, COV, tol=1e-2)


@thorough
@pytest.mark.parametrize("x", [[[1.0, 2.0]], [[1.0, 2.0]] * 5, [[1.0]] * 3])
def test_one_distinct_unit(x):
    data = Data(x, se=1)
    if len(x) == 1:
        for family in None, MultivariateNormal():
            with pytest.warns(eb.FitWarning, match="one unit"):
                np.testing.assert_allclose(eb.fit(data, family).posterior(data).mean(), x)
    else:
        np.testing.assert_allclose(eb.fit(data).posterior(data).mean(), x)
        fit = eb.fit(data, MultivariateNormal())
        assert (fit.prior.cov == 0).all()
        assert tuple(fit.boundary) == ("cov",)


@thorough
def test_ring_is_near_the_oracle():
    theta, x, cov = simulate(20_000)
    angle = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    atoms = 4 * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    oracle = special.softmax(log_densities(x, cov, atoms), axis=1) @ atoms
    fit = eb.fit(Data(x, cov))
    error = ((fit.posterior(Data(x, cov)).mean() - theta) ** 2).sum()
    assert error < 1.05 * ((oracle - theta) ** 2).sum()


@thorough
def test_a_sample_starts_many_units():
    _, x, cov = simulate(33_000)
    x[[5, 20_000]] = [[300, 0], [-1e5, 40]]
    fit = eb.fit(Data(x, cov), NPMLE(128))
    assert fit.status == eb.Status.OK
    assert_certified(fit, x, cov)


@thorough
def test_ten_dimensions():
    theta, x, cov = simulate(1500, 10)
    fit = eb.fit(Data(x, cov))
    assert_certified(fit, x, cov)
    assert ((fit.posterior(Data(x, cov)).mean() - theta) ** 2).sum() < 0.2 * (
        (x - theta) ** 2
    ).sum()


@pytest.mark.parametrize("d", [2, pytest.param(10, marks=thorough)])
def test_normal_prior_with_common_noise(d):
    """In the noise's frame, the best prior has the data's eigenvalues less 1, or 0."""
    rng = np.random.default_rng(4)
    factor = np.linalg.cholesky(np.eye(d) + 0.5)
    for spread in np.linspace(3, 2, d), np.linspace(3, 0.5, d), np.full(d, 0.5):
        z = rng.normal(size=(200, d)) * spread
        values, axes = np.linalg.eigh(np.cov(z.T, bias=True))
        best = factor @ axes * np.maximum(values - 1, 0) @ (factor @ axes).T
        x = z @ factor.T + 1e9
        fit = eb.fit(Data(x, factor @ factor.T), eb.families.Normal())
        np.testing.assert_allclose(fit.prior.cov, best, atol=1e-5)
        np.testing.assert_allclose(fit.prior.loc, x.mean(axis=0), rtol=1e-14)
        assert tuple(fit.boundary) == ("cov",) * bool(values[0] < 1)
    assert (fit.prior.cov == 0).all()


def test_normal_prior_with_unequal_noise():
    def loss(p):
        factor = np.array([[p[2], 0], [p[3], p[4]]])
        return -normal_log_densities(X, COV, p[:2], factor @ factor.T).sum()

    best = optimize.minimize(loss, [0, 0, 1, 0, 1])
    fit = eb.fit(Data(X, COV), MultivariateNormal())
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-6)
    np.testing.assert_allclose(fit.prior.loc, best.x[:2], atol=1e-4)
    assert eb.fit(Data(X, COV), MultivariateNormal(), init=fit).steps == 0


@thorough
def test_normal_prior_with_fixed_parameters():
    data = Data(X, COV)
    free = eb.fit(data, MultivariateNormal(), solver=eb.solvers.Gradient())
    for fixed in [["loc"], ["cov"], ["loc", "cov"]]:
        fit = eb.fit(data, MultivariateNormal(**{name: free.parameters[name] for name in fixed}))
        assert fit.log_likelihood == pytest.approx(free.log_likelihood)
        np.testing.assert_allclose(fit.prior.cov, free.prior.cov, atol=1e-6)


@thorough
@pytest.mark.parametrize("family", [NPMLE(ATOMS), NPMLE(32), MultivariateNormal()])
def test_gradients(family):
    def loss(x, cov):
        data = Data(x, cov)
        fit = eb.fit(data, family, tol=1e-11)
        return (fit.posterior(data).mean() * THETA).sum() + fit.log_likelihood

    rng = np.random.default_rng(5)
    moves = rng.normal(size=X.shape), COV * rng.normal(size=(200, 1, 1))
    up, down = (loss(X + h * moves[0], COV + h * moves[1]) for h in (1e-6, -1e-6))
    with jax.enable_x64(True):
        slopes = jax.grad(loss, (0, 1))(jnp.asarray(X), jnp.asarray(COV))
    slope = sum((np.asarray(s) * move).sum() for s, move in zip(slopes, moves, strict=True))
    assert slope == pytest.approx((up - down) / 2e-6, rel=1e-4)


@pytest.mark.parametrize(
    "family",
    [NPMLE(ATOMS), *(pytest.param(f, marks=thorough) for f in (NPMLE(), MultivariateNormal()))],
)
def test_jit_and_vmap(family):
    @jax.jit
    @jax.vmap
    def run(cov):
        data = Data(X, cov)
        fit = eb.fit(data, family)
        return fit.status, fit.posterior(data).mean()

    status, means = run(jnp.asarray(np.stack([COV, changed(COV, 7, [[1, 2], [2, 1]])])))
    assert status.tolist() == [eb.Status.OK, eb.Status.INVALID_INPUT]
    assert means.dtype == jnp.float32
    assert np.isnan(means[1]).all()
    expected = eb.fit(Data(X, COV), family).posterior(Data(X, COV)).mean()
    np.testing.assert_allclose(means[0], expected, atol=1e-3)


@thorough
@pytest.mark.parametrize("prior", [DISCRETE, NORMAL])
def test_posteriors_lower_for_cuda(prior):
    mean = jax.jit(lambda x, cov: eb.posterior(prior, Data(x, cov)).mean())
    exported = jax.export.export(mean, platforms=["cuda"])(jnp.asarray(X), jnp.asarray(COV))
    assert exported.out_avals[0].shape == X.shape


@thorough
def test_the_fit_lowers_for_cuda():
    weights = jax.jit(lambda x, cov: eb.fit(Data(x, cov), NPMLE(100)).prior.weights)
    exported = jax.export.export(weights, platforms=["cuda"])(jnp.asarray(X), jnp.asarray(COV))
    assert exported.out_avals[0].shape == (100,)


@thorough
def test_the_manual():
    page = (Path(__file__).parents[1] / "docs" / "multivariate.md").read_text("utf-8")
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    assert scope["fit"].converged
