import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import (
    MODELS,
    X,
    assert_certified,
    family_for,
    log_likelihoods,
    make_data,
    simulate,
    thorough,
)

import ebjax as eb
from ebjax._passes import units
from ebjax.dist import Discrete
from ebjax.families import NPMLE


@pytest.mark.parametrize("model", ["normal", *map(thorough, MODELS[1:])])
def test_a_compressed_fit_under_jit(model):
    _, columns = simulate(model, 30_000)
    with jax.enable_x64(True):
        fit = jax.jit(lambda *c: eb.fit(make_data(model, *c), family_for(model, 100)))(*columns)
        fit = jax.tree.map(np.asarray, fit)
    assert_certified(fit, model, columns)
    eager = eb.fit(make_data(model, *columns), family_for(model, 100))
    assert_allclose(fit.prior.atoms, eager.prior.atoms, atol=1e-9)


@pytest.mark.parametrize("model", ["normal", thorough("custom")])
def test_the_path_for_data_on_an_accelerator(monkeypatch, model):
    monkeypatch.setattr("ebjax._passes.units._sizes", lambda: units._ACCELERATOR)
    for module in "_numerics.precision", "data.base":
        monkeypatch.setattr(f"ebjax.{module}.on_host", lambda a: not isinstance(a, jax.Array))
    _, columns = simulate(model, 40_000)
    expected = eb.fit(make_data(model, *columns), family_for(model))
    assert_certified(expected, model, columns)
    data = make_data(model, *map(jnp.asarray, columns))
    mean = eb.fit(data, family_for(model)).posterior(data).mean()
    assert mean.dtype == jnp.float32
    assert_allclose(mean, expected.posterior(make_data(model, *columns)).mean(), atol=1e-3)
    with pytest.raises(ValueError, match="row 3 is missing"):
        make_data(model, jnp.asarray(columns[0]).at[3].set(jnp.nan), 1.0)


def test_vmap_matches_eager_and_isolates_an_invalid_problem(x64):
    x = jnp.asarray(np.random.default_rng(0).normal(0, 2, (3, 200))).at[1, 7].set(jnp.nan)

    def run(x):
        data = eb.NormalData(x)
        fit = eb.fit(data, eb.families.NPMLE())
        return fit, fit.posterior(data).mean()

    fits, means = jax.jit(jax.vmap(run))(x)
    assert means.dtype == x.dtype
    assert list(fits.status) == [0, eb.Status.INVALID_INPUT, 0]
    assert list(fits.converged) == [True, False, True]
    assert np.isnan(means[1]).all() and np.isnan(fits.log_likelihood[1])
    for i in 0, 2:
        assert_allclose(means[i], run(x[i])[1], atol=1e-5)


def test_statuses_under_jit():
    @jax.jit
    def status(counts, weights, grid):
        return eb.fit(eb.PoissonData(counts, weights=weights), NPMLE(grid)).status

    good = {"counts": [1.0, 2.0], "weights": [1.0, 1.0], "grid": [1.0, 2.0]}
    for change, expected in [
        ({}, eb.Status.OK),
        ({"counts": [1.0, 2.5]}, eb.Status.INVALID_INPUT),
        ({"weights": [0.0, 0.0]}, eb.Status.INVALID_INPUT),
        ({"grid": [-1.0, 2.0]}, eb.Status.INVALID_INPUT),
        ({"grid": [0.0, 0.0]}, eb.Status.IMPOSSIBLE_DATA),
        ({"grid": [500.0, 600.0]}, eb.Status.GRID_MISSES_DATA),
    ]:
        assert status(**{k: np.array(v) for k, v in (good | change).items()}) == expected


def test_em_and_mixture_weights_under_jit():
    grid = np.linspace(-3, 5, 5)
    matrix, expected = (
        log_likelihoods("normal", (X, 1.0), grid),
        eb.fit(eb.NormalData(X), NPMLE(grid)),
    )
    for solver in None, eb.solvers.EM():
        result = jax.jit(lambda m, solver=solver: eb.mixture_weights(m, solver=solver))(matrix)
        assert_allclose(result.weights, expected.prior.weights, atol=1e-5)


def test_numpy_constants_keep_their_digits_in_a_float32_program():
    data = eb.NormalData(X + 1e9)

    @jax.jit
    def total(weights):
        return eb.marginal_log_prob(Discrete(np.array([-1, 1]) + 1e9, weights), data)

    expected = eb.marginal_log_prob(Discrete([-1, 1], [0.5, 0.5]), eb.NormalData(X))
    assert_allclose(total(jnp.array([0.5, 0.5])), expected, rtol=1e-6)
    assert_allclose(
        jax.jit(lambda: eb.fit(data, eb.families.NPMLE()).log_likelihood)(),
        eb.fit(data, eb.families.NPMLE()).log_likelihood,
    )


def test_only_invalid_units_get_nan():
    post = jax.jit(
        lambda se: eb.posterior(Discrete([-1, 1], [0.5, 0.5]), eb.NormalData(X, se)).mean()
    )
    assert_allclose(
        post(jnp.array([1, 1, 1, -1, 1.0])), np.where(X == 1, np.nan, np.tanh(X)), atol=1e-6
    )


def test_derivatives_under_a_fixed_prior(x64):
    def total(x):
        return eb.marginal_log_prob(Discrete([-1, 1], [0.5, 0.5]), eb.NormalData(x)).sum()

    def scanned(x):
        return jax.lax.scan(lambda carry, _: (carry + total(x), None), 0.0, length=1)[0]

    x, tolerance = jnp.asarray(X), 1e-12 if x64 else 1e-6
    for gradient in (
        jax.grad(total),
        jax.jit(jax.grad(scanned)),
        jax.grad(jax.jit(total)),
        jax.jacfwd(total),
    ):
        assert_allclose(gradient(x), np.tanh(X) - X, atol=tolerance)
    assert_allclose(jax.hessian(total)(x), np.diag(-(np.tanh(X) ** 2)), atol=tolerance)
    assert_allclose(jax.vmap(jax.grad(total))(x[:, None])[:, 0], np.tanh(X) - X, atol=tolerance)


@pytest.mark.parametrize("model", MODELS)
def test_gradients_in_the_prior(model):
    _, columns = simulate(model, 50)
    atoms, weights = np.array([0.1, 0.45, 0.9]), np.array([0.4, 0.0, 0.6])

    def reference(atoms, weights):
        return np.log(np.exp(log_likelihoods(model, columns, atoms)) @ weights).sum()

    def total(atoms, weights):
        return eb.marginal_log_prob(Discrete(atoms, weights), make_data(model, *columns)).sum()

    with jax.enable_x64(True):
        by_atom, by_weight = map(np.asarray, jax.grad(total, (0, 1))(atoms, weights))
    matrix = np.exp(log_likelihoods(model, columns, atoms))
    assert_allclose(by_weight, (1 / (matrix @ weights)) @ matrix, rtol=1e-9)
    differences = [
        reference(atoms + h, weights) - reference(atoms - h, weights) for h in 1e-6 * np.eye(3)
    ]
    assert_allclose(by_atom, np.array(differences) / 2e-6, rtol=1e-6, atol=1e-6)


def test_a_custom_likelihood_may_close_over_a_tracer(x64):
    def mean(se):
        data = eb.CustomData(lambda theta, x: -0.5 * ((x - theta) / se) ** 2, X)
        return eb.posterior(Discrete([-1, 1], [0.5, 0.5]), data).mean()[3]

    assert_allclose(jax.jit(jax.grad(mean))(1.0), -2 / np.cosh(1) ** 2, rtol=1e-6)


def test_a_stopped_fit_is_held_constant():
    def loss(x):
        fit = eb.fit(eb.NormalData(jax.lax.stop_gradient(x)), NPMLE([-2.0, 0.0, 4.0]))
        return fit.posterior(eb.NormalData(x)).mean().sum()

    data = eb.NormalData(X)
    variance = eb.fit(data, NPMLE([-2.0, 0.0, 4.0])).posterior(data).sd() ** 2
    assert_allclose(jax.grad(loss)(X), variance, rtol=1e-5)


def test_a_new_size_compiles_nothing(xla, compilations):
    def run(n):
        data = eb.NormalData(*simulate("normal", n)[1])
        eb.marginal_log_prob(Discrete([-1, 1], [0.5, 0.5]), eb.NormalData(data.x, 9))
        eb.fit(data, eb.families.NPMLE())

    run(700)
    compilations()
    run(701)
    run(913)
    assert compilations() == 0
    eb.marginal_log_prob(Discrete([0], [1]), eb.CustomData(lambda t, x: jnp.cbrt(t - x), X))
    assert compilations() > 0


def test_a_sparse_prior_under_jit_keeps_the_derivative_of_its_zero_weights():
    _, (x, se) = simulate("normal", 10_000)
    fit = eb.fit(eb.NormalData(x, se), eb.families.NPMLE())
    mean = jax.jit(lambda fit, x: fit.posterior(eb.NormalData(x, se)).mean())(fit, x)
    assert_allclose(mean, fit.posterior(eb.NormalData(x, se)).mean(), atol=1e-5)

    def mean_log_prob(weights):
        return eb.marginal_log_prob(Discrete(fit.prior.atoms, weights), eb.NormalData(x, se)).mean()

    matrix = np.exp(log_likelihoods("normal", (x, se), fit.prior.atoms))
    expected = (1 / (matrix @ fit.prior.weights)) @ matrix / len(x)
    assert_allclose(jax.jit(jax.grad(mean_log_prob))(fit.prior.weights), expected, rtol=1e-5)


def test_strict_promotion_settings_of_the_caller():
    def run(x):
        data = eb.NormalData(x)
        return eb.fit(data, NPMLE([-2, 0, 2, 4])).posterior(data).mean()

    expected = run(X)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for function in run, jax.jit(run):
            assert_allclose(function(jnp.asarray(X)), expected, rtol=1e-5)
