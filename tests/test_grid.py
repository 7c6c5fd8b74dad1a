import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_certified, simulate

import ebjax as eb
from ebjax.families import NPMLE

SHAPES = {
    "outlier": (lambda rng, n: np.r_[rng.normal(0, 2, n - 1), 1e6], 1),
    "wide": (lambda rng, n: rng.normal(0, 300, n), 1.35),
    "log-normal": (lambda rng, n: rng.lognormal(0, 2.5, n), 1),
    "cauchy": (lambda rng, n: rng.standard_cauchy(n), 1),
    "clusters": (lambda rng, n: rng.choice([-1e9, 0, 1e4], n) + rng.normal(size=n), 0.6),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shrinkage_survives_awkward_priors(shape):
    draw, bound = SHAPES[shape]
    rng = np.random.default_rng(1)
    theta = draw(rng, 2000)
    data = eb.NormalData(theta + rng.normal(size=2000))
    fit = eb.fit(data, eb.families.NPMLE())
    assert_certified(fit, "normal", (data.x, 1.0))
    assert np.mean((fit.posterior(data).mean() - theta) ** 2) < bound


def test_precise_units_keep_their_values_and_spoil_no_others():
    rng = np.random.default_rng(2)
    theta, se = rng.normal(size=2000), np.r_[np.full(50, 1e-7), np.ones(1950)]
    data = eb.NormalData(theta + se * rng.normal(size=2000), se)
    error = eb.fit(data, eb.families.NPMLE()).posterior(data).mean() - theta
    assert np.abs(error[:50]).max() < 5e-7
    assert np.mean(error[50:] ** 2) < 0.56


@pytest.mark.parametrize("n", [300, 20_000])
@pytest.mark.parametrize(("shift", "scale"), [(1e6, 1.0), (0.0, 1e-12), (-3.0, 7e9)])
def test_shifting_and_scaling_move_the_answer_alike(n, shift, scale):
    _, (x, se) = simulate("normal", n)
    plain, moved = eb.NormalData(x, se), eb.NormalData(shift + scale * x, scale * se)
    first, second = (
        eb.fit(plain, eb.families.NPMLE(), tol=1e-11),
        eb.fit(moved, eb.families.NPMLE(), tol=1e-11),
    )
    assert_allclose((second.prior.atoms - shift) / scale, first.prior.atoms, atol=1e-7)
    assert_allclose(second.log_likelihood + n * np.log(scale), first.log_likelihood, atol=1e-6)
    mean = (second.posterior(moved).mean() - shift) / scale
    assert_allclose(mean, first.posterior(plain).mean(), atol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 77, 500])
@pytest.mark.filterwarnings("ignore:the grid has too few")
def test_a_size_gives_that_many_increasing_points(size):
    atoms = eb.fit(eb.NormalData(*simulate("normal", 500)[1]), NPMLE(size)).prior.atoms
    assert atoms.shape == (size,)
    assert (np.diff(atoms) > 0).all()


def test_too_coarse_a_grid_shows():
    x = np.random.default_rng(3).normal(0, 300, 1000)
    assert (
        jax.jit(lambda x: eb.fit(eb.NormalData(x), eb.families.NPMLE()).status)(x)
        == eb.Status.GRID_TOO_COARSE
    )
    with pytest.warns(eb.FitWarning, match="too few points"):
        eb.fit(eb.NormalData(x), NPMLE(300))


def test_refusals():
    x = np.random.default_rng(4).normal(0, 1e7, 100_000)
    with pytest.raises(ValueError, match="no grid within the limit of 8192 points"):
        eb.fit(eb.NormalData(x), eb.families.NPMLE())
    with pytest.raises(ValueError, match="limit, 8192"):
        NPMLE(10**6)
    with pytest.raises(ValueError, match=r"grid: entry 0 is not a finite value in \[0.0, inf\]"):
        eb.fit(eb.PoissonData([1, 2]), NPMLE([-1, 1]))
    with pytest.raises(ValueError, match="CustomData needs the values"):
        eb.fit(eb.CustomData(lambda theta, x: -((theta - x) ** 2), [1.0, 2.0]), eb.families.NPMLE())
