"""A short version of benchmarks/sweep.py, and checks of its checks."""

import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
from oracle import thorough
from scipy import integrate, stats

import ebjax as eb

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import likelihoods as lk
import sweep

QUICK = ["normal NPMLE()", "poisson Gamma()"]
NAMES = [pair.title for pair in sweep.PAIRS]


def small(name, count):
    """Problems that share one block size, and so one compilation."""
    indices = sweep.chosen(name, 2 * count)
    return [index for index in indices if len(sweep.problem(index).weights) <= 256][:count]


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in NAMES])
def test_random_problems_converge_truly(name):
    for index in small(name, 3 if sweep.PAIRS[NAMES.index(name)].sizes is sweep.TINY else 10):
        result, remark = sweep.outcome(index, intervals=False)
        stalled = result == "not converged" and sweep.BASELINE[index]["status"] == "STALLED"
        assert result == "converged" or stalled, (index, result, remark)


@pytest.mark.thorough
def test_random_problems_have_intervals():
    assert {sweep.outcome(index) for index in small("normal NPMLE()", 4)} == {("converged", "")}


def test_a_log_spline_leaves_the_uniform_prior_if_a_slope_beats_the_penalty():
    assert sweep.PAIR_OF[923].title == "normal LogSpline()"
    assert sweep.outcome(923, intervals=False) == ("converged", "")


def test_a_custom_family_converges_on_a_huge_scale():
    assert sweep.PAIR_OF[1016].title == "normal Custom(normal)"
    assert sweep.outcome(1016, intervals=False) == ("converged", "")


def test_problems_depend_only_on_seed_and_index():
    assert len(sweep.PAIR_OF) == 2000
    first, other, again = (sweep.problem(1234, seed).units.known for seed in (0, 1, 0))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("name", ["normal NPMLE()", "poisson Gamma()"])
def test_a_fit_short_of_its_optimum_is_caught(name):
    index = small(name, 1)[0]
    case, certify = sweep.problem(index), sweep.PAIR_OF[index].certify
    data = case.data()
    fit = eb.fit(data, case.family)
    assert sweep.verdict(
        case, fit._replace(log_likelihood=fit.log_likelihood + 1e-6 * fit.units), certify
    )
    if fit.family == "NPMLE":
        weights = 0.999 * fit.prior.weights + 0.001 / len(fit.prior.weights)
        fit = fit._replace(prior=eb.dist.Discrete(fit.prior.atoms, weights))
    else:
        fit = fit._replace(parameters=fit.parameters | {"mean": 1.01 * fit.parameters["mean"]})
    with np.errstate(all="ignore"):
        honest = fit._replace(log_likelihood=case.total(certify(case, fit)[0]))
    assert sweep.verdict(case, honest, certify)


@pytest.mark.parametrize("model", oracle.MODELS)
def test_likelihoods_of_points_and_uniforms_match_scipy(model):
    columns, grid = oracle.simulate(model, 40)[1], np.linspace(0.2, 0.7, 501)
    units = lk.Units(model, *(np.asarray(column, float)[:, None] for column in columns))
    expected = oracle.log_likelihoods(model, columns, grid)
    with np.errstate(all="ignore"):
        point, uniform = lk.point(units, grid), lk.uniform(units, grid[:1], grid[-1:])
    np.testing.assert_allclose(point, expected, rtol=1e-11)
    mean = integrate.simpson(np.exp(expected), x=grid) / 0.5
    np.testing.assert_allclose(uniform[:, 0], np.log(mean), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "law", "ours", "theirs"),
    [
        ("poisson", "gamma", (3.0, 0.1), (3.0, 100.0)),
        ("binomial", "beta", (0.3, 0.1), (0.3, 100.0)),
        ("variance", "inverse_chi2", (2.0, 0.1), (100.0, 2.0)),
    ],
)
def test_conjugate_likelihoods_match_scipy(model, law, ours, theirs):
    columns = oracle.simulate(model, 40)[1]
    with np.errstate(all="ignore"):
        found = getattr(lk, law)(lk.Units(model, *np.array(columns, float)), *ours)
    np.testing.assert_allclose(found, oracle.FAMILY_LIKELIHOODS[law](*columns, *theirs), atol=1e-10)


def test_quadrature_matches_a_closed_form():
    x, scale = oracle.simulate("custom", 40)[1]
    sides = [stats.exponnorm.logpdf(sign * (x - 0.5), scale / 1.5, 0, 1.5) for sign in (1, -1)]
    found = lk.normal(lk.Units("custom", x, scale), 0.5, 1.5)
    np.testing.assert_allclose(found, np.logaddexp(*sides) - np.log(2), atol=1e-11)
