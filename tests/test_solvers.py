import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import (
    MODELS,
    X,
    assert_certified,
    bayes,
    certificate,
    family_for,
    log_likelihoods,
    make_data,
    simulate,
    thorough,
)

import ebjax as eb
from ebjax._numerics import progress
from ebjax.families import NPMLE


@pytest.mark.parametrize("n", [200, 30_000])
@pytest.mark.parametrize("model", MODELS)
def test_certificate_holds_on_all_the_data(model, n, x64):
    _, columns = simulate(model, n)
    counts = np.random.default_rng(1).integers(0, 4, n)
    fit = eb.fit(make_data(model, *columns, weights=counts), family_for(model))
    assert_certified(fit, model, columns, counts)
    assert (fit.prior.weights == 0).mean() > 0.5


@pytest.mark.parametrize("model", MODELS)
def test_order_and_frequencies_change_nothing(model):
    _, columns = simulate(model, 400, seed=2)
    rng = np.random.default_rng(2)
    counts = rng.integers(0, 5, 400)
    rows = rng.permutation(np.repeat(np.arange(400), counts))
    weighted = eb.fit(make_data(model, *columns, weights=counts), family_for(model))
    repeated = eb.fit(make_data(model, *(column[rows] for column in columns)), family_for(model))
    assert_allclose(weighted.prior.atoms, repeated.prior.atoms, atol=1e-12)
    assert_allclose(weighted.log_likelihood, repeated.log_likelihood, atol=1e-6)


@pytest.mark.parametrize("tol", [1e-2, 1e-5, 1e-12])
@pytest.mark.parametrize("n", [500, 20_000, thorough(100_000)])
def test_any_tolerance_takes_few_steps_to_a_sparse_prior(n, tol):
    _, columns = simulate("normal", n)
    fit = eb.fit(eb.NormalData(*columns), eb.families.NPMLE(), tol=tol)
    assert_certified(fit, "normal", columns, tol=tol)
    assert fit.steps < 40
    assert np.count_nonzero(fit.prior.weights) < 100


@pytest.mark.thorough
def test_hundreds_of_atoms():
    x = np.random.default_rng(3).uniform(0, 1000, 12_000)
    fit = eb.fit(eb.NormalData(x), NPMLE(np.linspace(0, 1000, 1000)))
    assert_certified(fit, "normal", (x, 1.0))
    assert (fit.prior.weights > 0).sum() > 400


@pytest.mark.parametrize("typical_df", [0.1, 1.0])
def test_variances_with_very_few_degrees_of_freedom(typical_df):
    rng = np.random.default_rng(8)
    df = typical_df * rng.uniform(0.5, 4, 20_000)
    columns = rng.chisquare(df) / df, df
    assert_certified(eb.fit(eb.VarianceData(*columns), eb.families.NPMLE()), "variance", columns)


@pytest.mark.parametrize("traced", [False, True])
def test_all_rows_take_over_from_useless_cells(monkeypatch, traced):
    def first_rows(problem, rows, coarseness):
        return rows._replace(columns=rows.columns[:20], weights=500 * rows.weights[:20])

    monkeypatch.setattr("ebjax.solvers.mixture.matrix.by_members", first_rows)
    matrix = log_likelihoods("normal", simulate("normal", 10_000)[1], np.linspace(-9, 9, 37))
    with jax.enable_x64(True):
        result = (jax.jit(eb.mixture_weights) if traced else eb.mixture_weights)(matrix)
    assert result.converged
    assert certificate(matrix, result.weights)[1] < 1e-4


def test_unsorted_grid_with_repeats():
    grid = np.random.default_rng(4).permutation(np.r_[np.linspace(-4, 5, 40), 0.0, 0.0])
    fit = eb.fit(eb.NormalData(X), NPMLE(grid))
    assert_allclose(fit.prior.atoms, grid)
    assert_certified(fit, "normal", (X, 1.0))


def test_em_steps_are_the_textbook_ones():
    grid = np.linspace(-3, 5, 9)
    matrix, weights = log_likelihoods("normal", (X, 1.0), grid), np.full(9, 1 / 9)
    for _ in range(7):
        weights = bayes(matrix, weights)[1].mean(axis=0)
    with pytest.warns(eb.FitWarning, match="did not converge"):
        fit = eb.fit(eb.NormalData(X), NPMLE(grid), solver=eb.solvers.EM(max_steps=7))
    assert_allclose(fit.prior.weights, weights, rtol=1e-12)
    assert (fit.steps, fit.converged, fit.status) == (7, False, eb.Status.STEP_LIMIT)


def test_em_converges_to_a_loose_tolerance():
    _, columns = simulate("normal", 200)
    fit = eb.fit(eb.NormalData(*columns), eb.families.NPMLE(), solver=eb.solvers.EM(), tol=1e-3)
    assert_certified(fit, "normal", columns, tol=1e-3)


@pytest.mark.parametrize("max_steps", [0, 3, 8])
def test_an_unfinished_fit_reports_its_true_gap(max_steps):
    _, columns = simulate("normal", 30_000)
    with pytest.warns(eb.FitWarning, match="max_steps"):
        fit = eb.fit(
            eb.NormalData(*columns),
            eb.families.NPMLE(),
            solver=eb.solvers.Newton(max_steps=max_steps),
        )
    matrix = log_likelihoods("normal", columns, fit.prior.atoms)
    assert_allclose((fit.log_likelihood, fit.gap), certificate(matrix, fit.prior.weights))
    assert (fit.steps, fit.converged) == (max_steps, False)


def test_an_earlier_fit_can_start_the_next():
    _, columns = simulate("normal", 500)
    first = eb.fit(eb.NormalData(*columns), NPMLE(100))
    assert_certified(
        eb.fit(eb.NormalData(*columns), eb.families.NPMLE(), init=first), "normal", columns
    )


def test_custom_likelihood_with_several_modes_and_an_index():
    rng = np.random.default_rng(5)
    group, scales = rng.integers(0, 3, 20_000), np.array([0.3, 1.0, 2.0])
    x = rng.gamma(2, 1, 20_000) ** 2 + scales[group] * rng.normal(size=20_000)
    grid = np.linspace(-12, 14, 261)

    def squared(theta, x, group):
        return jax.scipy.stats.norm.logpdf(x, theta**2, jnp.asarray(scales)[group])

    fit = eb.fit(eb.CustomData(squared, x, group), NPMLE(grid))
    value, gap = certificate(
        log_likelihoods("normal", (x, scales[group]), grid**2), fit.prior.weights
    )
    assert gap < 2e-4
    assert_allclose(fit.log_likelihood, value)


@pytest.mark.parametrize(("n", "m"), [(50, 1), (300, 40), (30_000, 100)])
@pytest.mark.parametrize("structured", [False, True])
def test_mixture_weights(n, m, structured):
    rng = np.random.default_rng(6)
    matrix = rng.normal(0, 3, (n, m))
    if structured:
        matrix = log_likelihoods("normal", simulate("normal", n)[1], np.linspace(-9, 9, m))
    matrix += rng.normal(0, 1000, (n, 1))
    counts = rng.random(n)
    result = eb.mixture_weights(matrix, counts)
    value, gap = certificate(matrix, result.weights, counts)
    assert result.converged
    assert gap <= 1.01e-8 * counts.sum()
    assert_allclose(result.log_likelihood, value)


def test_a_rare_row_that_needs_its_own_component():
    matrix = np.random.default_rng(7).normal(size=(30_000, 81))
    matrix[:, 40] = matrix[123] = -np.inf
    matrix[123, 40] = 0
    assert_allclose(eb.mixture_weights(matrix).weights[40], 1 / 30_000, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eb.mixture_weights([[0, 1], [np.nan, 0]]), "log_likelihoods: row 1"),
        (lambda: eb.mixture_weights([[0, 1], [np.inf, 0]]), "log_likelihoods: row 1"),
        (lambda: eb.mixture_weights([[0, 1], [-np.inf, -np.inf]]), "log_likelihoods: row 1"),
        (lambda: eb.mixture_weights([[0, 1], [1, 0]], [1, -1]), "weights: row 1"),
        (lambda: eb.mixture_weights([0, 1]), r"shape \(2,\)"),
        (lambda: eb.fit(eb.PoissonData([0, 0, 3]), NPMLE([0.0])), "data: row 2"),
        (lambda: eb.fit(eb.NormalData(X), NPMLE([0, 1]), init=[1, -1]), "init: entry 1"),
        (lambda: eb.fit(eb.NormalData(X), NPMLE([0, 1]), init=[1]), "init has shape"),
        (lambda: eb.fit(eb.NormalData(X), eb.families.NPMLE(), tol=-1), "tol must be"),
        (lambda: eb.fit(eb.NormalData(X), eb.families.NPMLE(), solver="em"), "solver must be"),
        (lambda: eb.fit(eb.NormalData(X), NPMLE), "family must be"),
        (lambda: eb.fit(X, eb.families.NPMLE()), "data must be"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("terminal", "option", "expected"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_progress_bar(monkeypatch, terminal, option, expected):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.0)
    eb.fit(eb.NormalData(X), eb.families.NPMLE(), progress=option)
    assert ("Newton steps" in stream.getvalue()) == expected
