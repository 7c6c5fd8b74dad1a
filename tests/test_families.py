"""Fits of every family, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracle import FAMILY_LIKELIHOODS, X, certificate, make_data, simulate, thorough
from scipy import interpolate, linalg, optimize, stats

import ebjax as eb
from ebjax import dist
from ebjax import families as F
from ebjax.solvers import EM, Gradient, Newton

SMOOTH = {
    "normal": ("normal", F.Normal()),
    "gamma": ("poisson", F.Gamma()),
    "beta": ("binomial", F.Beta()),
    "inverse_chi2": ("variance", F.ScaledInvChi2()),
    "point_normal": ("normal", F.PointNormal(loc=None)),
    "point_laplace": ("normal", F.PointLaplace(loc=0)),
    "point_exponential": ("normal", F.PointExponential(loc=0)),
}
LOCATION_SCALE = {
    "normal": lambda loc: F.Normal(),
    "point_normal": lambda loc: F.PointNormal(loc=None),
    "point_laplace": lambda loc: F.PointLaplace(loc=loc),
    "point_exponential": lambda loc: F.PointExponential(loc=loc),
    "scale_mixture": lambda loc: F.ScaleMixture(loc=loc, null_weight=10),
    "unimodal": lambda loc: F.Unimodal(loc=loc),
    "free_unimodal": lambda loc: F.Unimodal(loc=None),
    "smooth_npmle": lambda loc: F.SmoothNPMLE(),
    "log_spline": lambda loc: F.LogSpline(),
}


@pytest.mark.parametrize(
    ("name", "n"),
    [
        *((name, 200) for name in SMOOTH),
        ("normal", 300_000),
        thorough("gamma", 20_000),
        *(thorough(name, 20_000) for name in list(SMOOTH)[2:]),
    ],
)
def test_scipy_cannot_improve_a_fit(name, n):
    model, family = SMOOTH[name]
    _, columns = simulate(model, n)
    counts = np.random.default_rng(1).integers(0, 3, n)
    fit = eb.fit(make_data(model, *columns, weights=counts), family)
    free = [key for key in fit.parameters if getattr(family, key) is None]

    def loss(values):
        parameters = fit.parameters | dict(zip(free, values, strict=True))
        return -counts @ FAMILY_LIKELIHOODS[name](*columns, **parameters)

    found = np.array([fit.parameters[key] for key in free])
    assert fit.status == eb.Status.OK
    assert_allclose(fit.log_likelihood, -loss(found), rtol=1e-10)
    other = optimize.minimize(loss, found * 1.02, method="Nelder-Mead", options={"fatol": 1e-7})
    assert fit.log_likelihood > -other.fun - 1e-7
    assert_allclose(found, other.x, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", LOCATION_SCALE)
def test_shift_and_scale(name):
    _, (x, se) = simulate("normal", 200, seed=3)
    data, family = eb.NormalData(x, se), LOCATION_SCALE[name]
    plain = eb.fit(data, family(0))
    expected = plain.posterior(data)
    for shift, scale in (1e5, 1.0), (-3e-40, 1e-40), (0.0, 1e60):
        moved = eb.NormalData(shift + scale * x, scale * se)
        fit = eb.fit(moved, family(shift))
        assert_allclose(
            fit.log_likelihood + len(x) * np.log(scale), plain.log_likelihood, atol=1e-6
        )
        post = fit.posterior(moved)
        assert_allclose((post.mean() - shift) / scale, expected.mean(), atol=1e-5)
        assert_allclose(post.sd() / scale, expected.sd(), atol=1e-5)


@pytest.mark.parametrize(
    "solver", [None, Newton(), Gradient(optax.lbfgs()), Gradient(optax.adam(0.05))], ids=repr
)
@pytest.mark.parametrize("spread", [0.7, 3.0])
def test_equal_errors_give_the_closed_form(solver, spread, x64):
    x = 5 + spread * np.random.default_rng(0).normal(size=200)
    fit = eb.fit(eb.NormalData(x), F.Normal(), solver=solver)
    expected = x.mean(), np.sqrt(max(x.var() - 1, 0))
    assert_allclose([fit.prior.loc, fit.prior.scale], expected, atol=1e-9)
    assert ("scale" in fit.boundary) == (spread < 1) == (fit.prior.scale == 0)


def test_restricted_likelihood():
    _, (x, se) = simulate("normal", 30)
    assert_allclose(
        eb.fit(eb.NormalData(x), F.Normal(reml=True)).prior.scale ** 2, x.var(ddof=1) - 1
    )

    def loss(scale):
        variance = se**2 + scale**2
        loc = np.average(x, weights=1 / variance)
        return np.log((1 / variance).sum()) / 2 - stats.norm.logpdf(x, loc, variance**0.5).sum()

    fit = eb.fit(eb.NormalData(x, se), F.Normal(reml=True))
    assert_allclose(fit.prior.scale, optimize.minimize_scalar(loss, (0.5, 1)).x, rtol=1e-6)
    ordinary = FAMILY_LIKELIHOODS["normal"](x, se, **fit.parameters).sum()
    assert_allclose(fit.log_likelihood, ordinary, rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "kind", "held"),
    [
        ("normal", F.Normal, ["loc"]),
        ("normal", F.Normal, ["scale"]),
        ("normal", F.Normal, ["loc", "scale"]),
        ("gamma", F.Gamma, ["shape"]),
        ("point_normal", F.PointNormal, ["loc", "pi0"]),
    ],
)
def test_holding_parameters_at_their_estimates_changes_nothing(name, kind, held):
    model, family = SMOOTH[name]
    data = make_data(model, *simulate(model, 200)[1])
    free = eb.fit(data, family)
    fit = eb.fit(data, kind(**{key: free.parameters[key] for key in held}))
    assert_allclose(fit.log_likelihood, free.log_likelihood, rtol=1e-12)
    for key, value in free.parameters.items():
        assert_allclose(fit.parameters[key], value, rtol=0 if key in held else 1e-7)


@pytest.mark.parametrize("name", ["point_normal", "point_laplace", "point_exponential"])
def test_no_signal_is_exactly_a_spike(name):
    x = np.random.default_rng(0).uniform(0, 1.2, 100)
    data = eb.NormalData(np.r_[x, -x] - 0.1 * (name == "point_exponential"), np.ones(200))
    fit = eb.fit(data, SMOOTH[name][1])
    assert fit.status == eb.Status.OK
    assert (fit.parameters["pi0"], fit.parameters["scale"], fit.prior.sd()) == (1, 0, 0)
    assert (tuple(fit.boundary), tuple(fit.unidentified)) == (("pi0",), ("scale",))


def test_one_trial_a_unit_leaves_the_concentration_unidentified():
    with pytest.warns(eb.FitWarning, match="not identified"):
        fit = eb.fit(eb.BinomialData([1, 0, 0, 1, 1], 1), F.Beta())
    assert (fit.status, tuple(fit.unidentified)) == (eb.Status.UNIDENTIFIED, ("concentration",))
    assert_allclose(fit.prior.mean(), 0.6)


def test_spike_far_from_the_centre_is_found():
    rng = np.random.default_rng(0)
    theta = np.where(rng.random(200) < 0.15, 20.0, 30 * rng.normal(size=200))
    fit = eb.fit(
        eb.NormalData(theta + 0.1 * rng.normal(size=200), np.full(200, 0.1)),
        F.PointNormal(loc=None),
    )
    assert abs(fit.parameters["loc"] - 20) < 0.1


def test_a_start_does_not_hide_the_global_maximum():
    data = eb.NormalData(np.r_[-0.1, 0, 0.1, 20, -20], np.r_[0.05, 0.05, 0.05, 4, 4])
    fit = eb.fit(data, F.Normal(), init=dist.Normal(0, 0.0648975))
    assert_allclose(fit.prior.scale, 11.54357899)
    assert eb.fit(data, F.Normal(), init=fit).steps == 0


def test_an_optimiser_that_goes_nowhere_is_reported():
    data = make_data("normal", *simulate("normal", 200)[1])
    with pytest.warns(eb.FitWarning, match="max_steps"):
        fit = eb.fit(data, F.Normal(), solver=Gradient(optax.sgd(0.0), max_steps=30))
    assert not fit.converged
    assert_allclose(fit.gap, eb.fit(data, F.Normal()).log_likelihood - fit.log_likelihood, rtol=0.3)


def component_log_likelihoods(prior, x, se):
    x, se, parts = x[:, None], se[:, None], prior.components
    if isinstance(parts, dist.Normal):
        return stats.norm.logpdf(x, parts.loc, np.hypot(se, parts.scale))
    width, middle = parts.high - parts.low, np.abs(x - (parts.low + parts.high) / 2)
    mass = stats.norm.sf(middle - width / 2, 0, se) - stats.norm.sf(middle + width / 2, 0, se)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(width > 0, np.log(mass / width), stats.norm.logpdf(middle, 0, se))


@pytest.mark.parametrize("n", [200, thorough(20_000)])
@pytest.mark.parametrize(
    "family",
    [
        F.ScaleMixture(loc=0, null_weight=10),
        F.Unimodal(loc=0),
        F.Unimodal(loc=None),
        F.SmoothNPMLE(),
    ],
    ids=repr,
)
def test_mixture_certificates(family, n):
    _, (x, se) = simulate("normal", n)
    fit = eb.fit(eb.NormalData(x, se), family)
    matrix, weights = component_log_likelihoods(fit.prior, x, se), fit.prior.weights
    assert_allclose(fit.log_likelihood, certificate(matrix, weights)[0], rtol=1e-10)
    null_row = np.where(np.arange(len(weights)) == 0, 0, -np.inf) if weights[0] else matrix[0]
    counts = np.r_[np.ones(n), getattr(family, "null_weight", 1) - 1]
    assert fit.status == eb.Status.OK
    assert certificate(np.vstack([matrix, null_row]), weights, counts)[1] < 1.01e-8 * n


@pytest.mark.parametrize("kind", [F.ScaleMixture, F.Unimodal])
def test_an_estimated_mode_beats_fixed_ones(kind):
    rng = np.random.default_rng(2)
    data = eb.NormalData(rng.gamma(2, 2, 200) + rng.normal(size=200), np.ones(200))
    fit = eb.fit(data, kind(loc=None))
    near = fit.parameters["loc"] + np.array([-1e-3, 1e-3])
    for loc in [*np.linspace(-1, 7, 17), *near]:
        assert fit.log_likelihood > eb.fit(data, kind(loc=loc)).log_likelihood - 1e-7
    assert_allclose(eb.fit(data, kind(loc=None), init=fit).log_likelihood, fit.log_likelihood)


def test_a_penalised_fit_on_compressed_rows():
    test_mixture_certificates(F.ScaleMixture(loc=0, null_weight=10), 20_000)


@pytest.mark.thorough
def test_em_solves_a_scale_mixture():
    data, family = make_data("normal", *simulate("normal", 200)[1]), F.ScaleMixture(loc=0)
    fit = eb.fit(data, family, solver=EM(), tol=1e-4)
    assert 0 <= eb.fit(data, family).log_likelihood - fit.log_likelihood <= fit.gap <= 0.02


def test_log_spline_maximises_its_penalised_likelihood():
    _, (x, se) = simulate("normal", 200)
    grid = np.linspace(-8, 8, 33)
    fit = eb.fit(eb.NormalData(x, se), F.LogSpline(grid, df=4, penalty=0.5))
    basis = natural_basis(grid, 4)
    likelihood = stats.norm.pdf(x[:, None], grid, se[:, None])

    def loss(alpha):
        weights = np.exp(basis @ alpha)
        return 0.5 * np.linalg.norm(alpha) - np.log(likelihood @ weights / weights.sum()).sum()

    best = optimize.minimize(loss, np.ones(4))
    alpha = fit.parameters["alpha"]
    assert_allclose(0.5 * np.linalg.norm(alpha) - fit.log_likelihood, best.fun, atol=1e-6)
    flat = eb.fit(eb.NormalData(x, se), F.LogSpline(grid, df=4, penalty=1e3))
    assert tuple(flat.boundary) == ("alpha",)
    assert_allclose(flat.prior.weights, 1 / 33, rtol=1e-15)


def natural_basis(grid, df):
    knots = np.r_[[grid[0]] * 3, np.quantile(grid, np.arange(df + 1) / df), [grid[-1]] * 3]
    splines = interpolate.BSpline(knots, np.eye(df + 3)[:, 1:], 3)
    basis = splines(grid) @ linalg.qr(splines(grid[[0, -1]], 2).T)[0][:, 2:]
    basis -= basis.mean(axis=0)
    return basis / np.linalg.norm(basis, axis=0)


@pytest.mark.parametrize(
    "family",
    [F.Normal(), thorough(F.PointNormal(loc=0)), thorough(F.ScaleMixture(loc=0, null_weight=2))],
    ids=repr,
)
def test_traced_fits_match_eager_ones_and_isolate_bad_input(family):
    _, (x, se) = simulate("normal", 200)

    @jax.jit
    @jax.vmap
    def run(x):
        data = eb.NormalData(x, se)
        fit = eb.fit(data, family)
        return fit.posterior(data).mean(), fit.log_likelihood, fit.status

    mean, total, status = run(jnp.stack([x, np.r_[np.nan, x[1:]]]))
    eager = eb.fit(eb.NormalData(x, se), family)
    assert mean.dtype == jnp.float32
    assert_allclose(mean[0], eager.posterior(eb.NormalData(x, se)).mean(), atol=1e-5)
    assert_allclose(total[0], eager.log_likelihood, rtol=1e-6)
    assert status.tolist() == [0, eb.Status.INVALID_INPUT]
    assert np.isnan(mean[1]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: F.Normal(scale=-1), "scale: entry 0 is not a finite number >= 0"),
        (lambda: F.Beta(mean=1.5), "mean: .*between 0 and 1"),
        (lambda: F.PointNormal(loc=0, pi0=2), r"pi0: .*\[0, 1\]"),
        (lambda: F.ScaleMixture(loc=0, null_weight=0.5), "null_weight: .*>= 1"),
        (lambda: F.ScaleMixture(loc=0, scales=[1, -1]), "scales: entry 1"),
        (lambda: F.SmoothNPMLE(bandwidth=-1), "bandwidth"),
        (lambda: F.LogSpline([0, 1, 2]), "grid has 3 points"),
        (lambda: eb.fit(eb.PoissonData([1, 2]), F.Normal()), "support of Normal.*PoissonData"),
        (lambda: eb.fit(eb.BinomialData([1, 2], 3), F.Gamma()), "support of Gamma"),
        (lambda: eb.fit(eb.PoissonData([1, 2]), F.ScaleMixture(loc=1)), "support of ScaleMixture"),
        (lambda: eb.fit(eb.PoissonData([1, 2]), F.Unimodal(loc=-1)), "loc: .*PoissonData"),
        (lambda: eb.fit(eb.NormalData(X), F.Normal(), solver=EM()), "solver must be"),
        (lambda: eb.fit(eb.NormalData(X), F.NPMLE(), solver=Gradient()), "solver must be"),
        (lambda: eb.fit(eb.NormalData(X), F.Normal(), init=dist.Beta(1, 1)), "init must be"),
        (lambda: Gradient("adam"), "optimizer must be"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("kind", [F.PointNormal, F.PointLaplace, F.ScaleMixture, F.Unimodal])
def test_a_mode_has_no_default(kind):
    with pytest.raises(TypeError, match="loc"):
        kind()
