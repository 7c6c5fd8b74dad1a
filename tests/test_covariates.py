"""Priors that depend on covariates: linear parameters, LocationScale and Custom."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracle import FAMILY_LIKELIHOODS, make_data
from scipy import optimize, special

import ebjax as eb
from ebjax import Linear, dist
from ebjax import families as F
from ebjax.solvers import Gradient

FREE = {
    "normal": ["loc", "scale"],
    "gamma": ["mean", "shape"],
    "inverse_chi2": ["df", "scale"],
    "point_normal": ["pi0", "scale"],
}


def regression(n=200, seed=0):
    rng = np.random.default_rng(seed)
    z, se = rng.normal(size=(n, 2)), np.exp(0.3 * rng.normal(size=n))
    theta = 1 + z @ [2, -1] + np.exp(0.5 * z[:, 0]) * rng.normal(size=n)
    return theta + se * rng.normal(size=n), se, z


def simulated(name, n):
    """The model, its columns, covariates, the family, and its parameters from coefficients."""
    rng, (x, se, z) = np.random.default_rng(1), regression(n)
    line = lambda b: b[0] + z @ b[1:3]  # noqa: E731
    rate = np.exp(0.5 * z[:, 0]) * rng.gamma(3, 1 / 3, n)
    if name == "normal":
        read = lambda b: {"loc": line(b), "scale": np.exp(line(b[3:]))}  # noqa: E731
        return "normal", (x, se), z, F.Normal(Linear(), Linear()), read
    if name == "gamma":
        read = lambda b: {"mean": np.exp(line(b)), "shape": b[3]}  # noqa: E731
        return "poisson", (rng.poisson(5 * rate * se), se), z, F.Gamma(Linear()), read
    if name == "inverse_chi2":
        read = lambda b: {"df": b[0], "scale": np.exp(line(b[1:]))}  # noqa: E731
        columns = rng.chisquare(5, n) / rate, np.full(n, 5.0)
        return "variance", columns, z, F.ScaledInvChi2(scale=Linear()), read
    x = (rng.random(n) > special.expit(z[:, 0])) * 3 * rng.normal(size=n) + se * rng.normal(size=n)
    read = lambda b: {"loc": 0, "pi0": special.expit(line(b)), "scale": b[3]}  # noqa: E731
    return "normal", (x, se), z, F.PointNormal(loc=0, pi0=Linear()), read


@pytest.mark.parametrize(
    ("name", "n"),
    [
        ("normal", 200),
        ("normal", 6000),
        ("gamma", 200),
        ("inverse_chi2", 200),
        ("point_normal", 200),
    ],
)
def test_linear_parameters_against_scipy(name, n):
    model, columns, z, family, read = simulated(name, n)
    data = make_data(model, *columns, covariates=z)
    fit = eb.fit(data, family)
    found = np.hstack([np.asarray(fit.parameters[key]) for key in FREE[name]])

    def loss(coefficients):
        return -FAMILY_LIKELIHOODS[name](*columns, **read(coefficients)).sum()

    assert fit.status == eb.Status.OK
    assert_allclose(fit.log_likelihood, -loss(found), rtol=1e-11)
    assert_allclose(eb.marginal_log_prob(fit.prior, data).sum(), -loss(found), rtol=1e-11)
    assert_allclose(optimize.minimize(loss, 1.05 * found).x, found, rtol=1e-3, atol=1e-4)
    assert eb.fit(data, family, init=fit).steps <= 2 + 4 * (n > 4096)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, dict])
def test_named_and_badly_scaled_covariates(frame):
    x, se, z = regression()
    plain = eb.fit(eb.NormalData(x, se, covariates=z), F.Normal(Linear()))
    columns = {"time": 1e9 + 1e3 * z[:, 0], "dose": 1e-12 * z[:, 1]}
    fit = eb.fit(eb.NormalData(x, se, covariates=frame(columns)), F.Normal(Linear()))
    loc, expected = fit.parameters["loc"], plain.parameters["loc"]
    assert list(loc) == ["intercept", "time", "dose"]
    assert_allclose([loc["time"], loc["dose"]], [expected["z0"] / 1e3, expected["z1"] * 1e12])

    # New units, with their columns in another order and one more.
    new = frame({"extra": z[:3, 0], **{name: columns[name][:3] for name in ("dose", "time")}})
    centre, variance = (
        expected["intercept"] + z[:3] @ np.asarray(expected)[1:],
        plain.parameters["scale"] ** 2,
    )
    post = fit.posterior(eb.NormalData([0, 0, 0], covariates=new))
    assert_allclose(post.mean(), centre / (1 + variance))
    assert_allclose(fit.prior.given(new).loc, centre)


def test_a_subset_of_covariates_and_missing_ones():
    x, se, z = regression()
    expected = eb.fit(eb.NormalData(x[1:], se[1:], covariates=z[1:, 1]), F.Normal(Linear()))
    data = eb.NormalData(
        x, se, covariates={"a": z[:, 0], "b": np.r_[np.nan, z[1:, 1]]}, missing="omit"
    )
    fit = eb.fit(data, F.Normal(Linear("b")))
    assert_allclose(fit.log_likelihood, expected.log_likelihood)
    typical = fit.prior.given({"b": [z[1:, 1].mean()]})
    assert_allclose(
        fit.posterior(data).mean()[0], eb.posterior(typical, next(data.batches(1))).mean()
    )


def test_a_parameter_held_at_one_value_a_unit():
    x, se, z = regression()
    fit = eb.fit(eb.NormalData(x, se), F.Normal(loc=z[:, 0]))
    centred = eb.fit(eb.NormalData(x - z[:, 0], se), F.Normal(loc=0))
    assert_allclose(
        [fit.prior.scale, fit.log_likelihood], [centred.prior.scale, centred.log_likelihood]
    )


def test_a_linear_scale_that_vanishes():
    _, se, z = regression()
    data = eb.NormalData(0.3 * se * np.sin(np.arange(200)), se, covariates=z)
    fit = eb.fit(data, F.Normal(Linear(), Linear()))
    assert fit.status == eb.Status.OK
    assert tuple(fit.boundary) == ("scale",)
    assert_allclose(fit.log_likelihood, eb.fit(data, F.Normal(Linear(), 0)).log_likelihood)


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (lambda z: None, r"loc=Linear\(\) needs data with covariates"),
        (lambda z: {"a": z[:, 0], "one": np.full(200, 0.1)}, "column 'one' is constant"),
        (lambda z: np.c_[z, 5 + z @ [1, 3]], "column 2 is collinear"),
        (lambda z: pd.DataFrame({"a": z[:, 0], "kind": "x"}), "column 'kind': row 0 is 'x'"),
        (lambda z: {"a": np.r_[z[1:, 0], np.inf]}, "column 'a': row 199"),
        (lambda z: np.tile(z, 200), "past the limit"),
    ],
)
def test_bad_covariates(covariates, message):
    x, se, z = regression()
    with pytest.raises(ValueError, match=message):
        eb.fit(eb.NormalData(x, se, covariates=covariates(z)), F.Normal(Linear()))


def test_new_units_need_the_covariates_of_the_fit():
    x, se, z = regression()
    fit = eb.fit(eb.NormalData(x, se, covariates={"a": z[:, 0], "b": z[:, 1]}), F.Normal(Linear()))
    for covariates, message in (
        (None, "no covariates"),
        (z[:, 0], "1 columns"),
        ({"a": x}, "no column 'b'"),
    ):
        with pytest.raises(ValueError, match=message):
            fit.posterior(eb.NormalData(x, covariates=covariates))
    with pytest.raises(ValueError, match="given"):
        fit.prior.mean()


def test_traced_regression_and_its_collinear_neighbour():
    x, se, z = regression()

    def run(z):
        fit = eb.fit(eb.NormalData(x, se, covariates=z), F.Normal(Linear()))
        return fit.parameters["loc"]["z1"], fit.status

    slope, status = jax.vmap(run)(jnp.stack([z, z[:, [0, 0]]]))
    assert status.tolist() == [0, eb.Status.INVALID_INPUT]
    assert_allclose(slope, [run(z)[0], np.nan], rtol=1e-5)


def test_location_scale_is_its_two_stages():
    x, se, z = regression()
    data = eb.NormalData(x, se, covariates=z)
    normal = eb.fit(data, F.Normal(Linear(), Linear())).prior.given(z)
    standard = eb.NormalData((x - normal.loc) / normal.scale, se / normal.scale)
    second, fit = eb.fit(standard, F.NPMLE()), eb.fit(data, F.LocationScale(F.NPMLE()))
    assert_allclose(fit.log_likelihood, second.log_likelihood - np.log(normal.scale).sum())
    assert_allclose(eb.marginal_log_prob(fit.prior, data).sum(), fit.log_likelihood)
    expected = normal.loc + normal.scale * second.posterior(standard).quantile(0.3)
    assert_allclose(fit.posterior(data).quantile(0.3), expected)
    assert_allclose(fit.prior.given(z).sd(), normal.scale * second.prior.sd())


def test_location_scale_of_rates():
    model, columns, z, family, _ = simulated("gamma", 200)
    data = make_data(model, *columns, covariates=z)
    fit, direct = eb.fit(data, F.LocationScale(F.Gamma(), loc=0)), eb.fit(data, family)
    assert_allclose(fit.log_likelihood, direct.log_likelihood)
    assert_allclose(fit.posterior(data).mean(), direct.posterior(data).mean(), rtol=1e-6)
    with pytest.raises(ValueError, match="loc must be 0"):
        eb.fit(data, F.LocationScale(F.NPMLE()))


def linear_normal(params, z):
    return dist.Normal(params["level"] + z @ params["slopes"], jnp.exp(params["log_scale"]))


START = {"level": 0, "slopes": np.zeros(2), "log_scale": 0.0, "label": "kept as it is"}


@pytest.mark.parametrize("solver", [None, Gradient(optax.adam(0.05))], ids=repr)
def test_custom_matches_the_built_in_family(solver):
    x, se, z = regression()
    data = eb.NormalData(x, se, covariates=z)
    fit, expected = (
        eb.fit(data, F.Custom(linear_normal, START), solver=solver),
        eb.fit(data, F.Normal(Linear())),
    )
    assert fit.converged
    assert fit.parameters["label"] == START["label"]
    assert_allclose(fit.parameters["slopes"], np.asarray(expected.parameters["loc"])[1:])
    assert_allclose(fit.posterior(data).mean(), expected.posterior(data).mean(), atol=1e-8)
    assert_allclose(fit.prior.given(z).loc, expected.prior.given(z).loc, atol=1e-8)
    assert eb.fit(data, F.Custom(linear_normal, START), init=fit).steps == 0


def test_minibatches_come_close_and_say_that_they_did_not_converge():
    x, se, z = regression(2000)
    data = eb.NormalData(x, se, covariates=z)
    solver = Gradient(optax.adam(optax.cosine_decay_schedule(0.1, 600)), 600, batch_size=100)
    with pytest.warns(eb.FitWarning, match="max_steps"):
        fit = eb.fit(data, F.Custom(linear_normal, START), solver=solver)
    assert_allclose(
        eb.fit(data, F.Normal(Linear())).log_likelihood - fit.log_likelihood, fit.gap, rtol=0.2
    )
    assert fit.gap < 2


def test_many_parameters_and_their_derivative():
    """One mean for each of 70 groups, which has a closed form."""
    x, groups = np.random.default_rng(0).normal(size=210), np.arange(210) % 70

    def total(x):
        family = F.Custom(lambda means, z: dist.Normal(z @ means, 1.0), np.zeros(70))
        return eb.fit(
            eb.NormalData(x, covariates=np.eye(70)[groups]), family, tol=1e-16
        ).parameters[0]

    with jax.enable_x64(True):
        value, gradient = jax.value_and_grad(total)(x)
    assert_allclose(value, x[groups == 0].mean(), atol=1e-5)
    assert_allclose(gradient, (groups == 0) / 3, atol=1e-6)


def test_custom_without_covariates_and_with_bad_priors():
    data = eb.NormalData(*regression()[:2])
    fit = eb.fit(data, F.Custom(lambda p, _: dist.Normal(p[0], jnp.exp(p[1])), [0.0, 0.0]))
    assert_allclose(fit.prior.scale, eb.fit(data, F.Normal()).prior.scale)
    with pytest.raises(ValueError, match="make_prior must return"):
        eb.fit(data, F.Custom(lambda p, _: p, 1.0))
    with pytest.raises(ValueError, match="row 0 gets a prior from make_prior that is invalid"):
        eb.fit(data, F.Custom(lambda p, _: dist.Normal(0, p), -1.0))


def test_a_custom_fit_of_many_rows_ends_at_the_optimum_of_all():
    x, _, z = regression(140_000)

    def make_prior(params, z):
        return dist.Normal(params[0] + params[1:3] @ z, jnp.exp(params[3]))

    fit = eb.fit(eb.NormalData(x, covariates=z), F.Custom(make_prior, np.zeros(4)))
    slopes, squares = np.linalg.lstsq(np.c_[np.ones(len(x)), z], x)[:2]
    assert_allclose(fit.parameters, [*slopes, np.log(squares[0] / len(x) - 1) / 2], rtol=1e-8)
