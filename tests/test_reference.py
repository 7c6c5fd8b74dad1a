"""Other packages' answers on real data, where a copy of them lies beside the checkout."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import make_data

import ebjax as eb
from ebjax import Linear, dist, families

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"


def paths(pattern):
    return sorted(REFERENCE.glob(f"answers/{pattern}.json"))


def stem(path):
    return getattr(path, "stem", "")


def answers(pattern, wanted=bool):
    chosen = [path for path in paths(pattern) if wanted(json.loads(path.read_text()))]
    return pytest.mark.parametrize("path", chosen, ids=stem)


def table_of(answer):
    return pd.read_csv(REFERENCE / "data" / f"{answer['dataset']}.csv")


def load(path):
    answer = json.loads(path.read_text())
    table = table_of(answer)
    roles = dict(answer["likelihood"])
    model = roles.pop("family").replace("scaled_chi2", "variance")
    weights = table[roles.pop("weight")] if "weight" in roles else None
    names = (answer["prior"] or {}).get("covariates")
    options = {"weights": weights, "covariates": table[names] if names else None}
    return answer, make_data(model, *(table[name] for name in roles.values()), **options)


@answers("*npmle_grid")
def test_maximum_on_the_stored_grid(path):
    answer, data = load(path)
    fit = eb.fit(data, eb.families.NPMLE(answer["prior"]["grid"]))
    assert fit.converged
    assert abs(fit.log_likelihood - answer["loglik"]) < 1e-4


@answers("*.npmle")
def test_default_grid_nears_free_atoms(path):
    answer, data = load(path)
    assert -1e-4 < answer["loglik"] - eb.fit(data, eb.families.NPMLE()).log_likelihood < 0.1


def stored_prior(answer, data):
    prior = answer["prior"]
    get = {name: np.asarray(value) for name, value in prior.items()}.get
    spike = lambda slab: dist.Mixture(  # noqa: E731
        [get("pi0"), 1 - get("pi0")], [dist.PointMass(get("mode")), slab]
    )
    by_unit = data.se[:, None] if "scaled_by" in prior else 1
    return {
        "discrete": lambda: dist.Discrete(get("grid"), get("weights")),
        "normal": lambda: dist.Normal(get("mean"), get("sd")),
        "gamma": lambda: dist.Gamma(get("shape"), get("rate")),
        "beta": lambda: dist.Beta(get("a"), get("b")),
        "scaled_inv_chi2": lambda: dist.ScaledInvChi2(get("df"), get("scale")),
        "point_normal": lambda: spike(dist.Normal(get("mode"), get("sd"))),
        "point_laplace": lambda: spike(dist.Laplace(get("mode"), get("scale"))),
        "normal_mixture": lambda: dist.Mixture(
            get("weights"), dist.Normal(get("means") * by_unit, get("sds") * by_unit)
        ),
        "uniform_mixture": lambda: dist.Mixture(
            get("weights"), dist.Uniform(get("lower"), get("upper"))
        ),
    }[prior["family"]]()


def assert_posterior(post, answer, atol):
    for name in {"mean", "sd", "lfsr", "lfdr"} & answer["posterior"].keys():
        found = getattr(post, name)()[answer["index"]]
        assert_allclose(found, answer["posterior"][name], atol=atol, err_msg=name)


@answers("*", lambda answer: answer["prior"] and "covariates" not in answer["prior"])
def test_posterior_under_the_stored_prior(path):
    answer, data = load(path)
    prior = stored_prior(answer, data)
    counts = 1 if data.weights is None else data.weights
    assert abs(np.sum(counts * eb.marginal_log_prob(prior, data)) - answer["loglik"]) < 1e-6
    assert_posterior(eb.posterior(prior, data), answer, 1e-6)


FAMILIES = {
    "normal": lambda _: families.Normal(),
    "normal_reml": lambda _: families.Normal(reml=True),
    "gamma": lambda _: families.Gamma(),
    "beta": lambda _: families.Beta(),
    "point_normal": lambda loc: families.PointNormal(loc=loc),
    "point_laplace": lambda loc: families.PointLaplace(loc=loc),
    "ash_normal_unpenalized": lambda loc: families.ScaleMixture(loc=loc),
    "normal_scale_mixture": lambda loc: families.ScaleMixture(loc=loc),
    "unimodal_unpenalized": lambda loc: families.Unimodal(loc=loc),
}


@pytest.mark.parametrize("path", [p for name in FAMILIES for p in paths(f"*.{name}")], ids=stem)
def test_fits_reach_the_stored_likelihood(path):
    answer, data = load(path)
    fit = eb.fit(
        data, FAMILIES[path.stem.split(".")[1]](None if answer.get("mode_estimated") else 0)
    )
    assert fit.converged
    assert fit.log_likelihood > answer["loglik"] - 1e-4
    if "mixture" not in answer["prior"]["family"]:
        assert fit.log_likelihood < answer["loglik"] + 1e-4
        assert_posterior(fit.posterior(data), answer, 1e-4)


@answers("*", lambda answer: "null_weight" in answer)
def test_penalised_adaptive_shrinkage(path):
    answer, data = load(path)
    prior = answer["prior"]
    if prior["family"] == "normal_mixture":
        family = families.ScaleMixture(loc=0, scales=prior["sds"], null_weight=10)
    else:
        family = families.Unimodal(loc=prior["lower"][0], null_weight=10)
    fit = eb.fit(data, family)
    assert len(fit.prior.weights) == len(prior["weights"])
    assert abs(fit.log_likelihood - answer["loglik"]) < 1e-4
    assert abs(fit.parameters["pi0"] - prior["weights"][0]) < 1e-4
    assert_posterior(fit.posterior(data), answer, 1e-4)
    if answer.get("mode_estimated"):
        free = eb.fit(data, families.Unimodal(loc=None, null_weight=10))
        objectives = [f.log_likelihood + 9 * np.log(f.parameters["pi0"]) for f in (free, fit)]
        assert objectives[0] > objectives[1] - 1e-4


@answers("*.g_model")
def test_g_model(path):
    answer, data = load(path)
    spike = 0 if len(answer["extra"]["alpha"]) == 6 else None
    fit = eb.fit(data, families.LogSpline(answer["prior"]["grid"], spike=spike))
    assert_allclose(fit.parameters["alpha"], answer["extra"]["alpha"], atol=1e-4)
    assert_allclose(fit.prior.weights, answer["prior"]["weights"], atol=1e-5)
    assert abs(fit.log_likelihood - answer["loglik"]) < 1e-4


@answers("*.james_stein")
def test_james_stein(path):
    answer, data = load(path)
    found = eb.james_stein(data.x, data.se, loc=None)[answer["index"]]
    assert_allclose(found, answer["posterior"]["mean"], atol=1e-9)


@answers("*.robbins")
def test_robbins(path):
    answer, data = load(path)
    found = eb.robbins(data.counts, data.weights)[answer["index"]]
    assert_allclose(found, answer["posterior"]["mean"], atol=1e-9)


@answers("*.squeeze_var")
def test_moderated_variances_and_t(path):
    answer, data = load(path)
    prior, rows, stored = stored_prior(answer, data), answer["index"], answer["posterior"]
    assert_allclose(eb.moderated_variance(data, prior)[rows], stored["var_post"], rtol=1e-8)
    effects = table_of(answer)["diff"]
    test = eb.moderated_t(effects, data, prior, unscaled_se=np.sqrt(1 / 6 + 1 / 7))
    assert_allclose(test.t[rows], stored["moderated_t"], rtol=1e-8)
    assert_allclose(test.p_value[rows], stored["p_value"], rtol=1e-7)
    best, fit = answer["extra"]["ml_fit_by_scipy"], eb.fit(data, families.ScaledInvChi2())
    assert abs(fit.log_likelihood - best["loglik"]) < 1e-6
    assert_allclose([fit.prior.df, fit.prior.scale], [best["df"], best["scale"]], rtol=1e-5)


@answers("*", lambda answer: "covariates" in (answer["prior"] or {}))
def test_covariates(path):
    answer, data = load(path)
    prior = answer["prior"]
    scale = Linear() if "log_variance_coef" in prior else None
    family = {
        "normal": lambda: families.Normal(Linear(), scale, reml=answer["estimator"] == "reml"),
        "beta": lambda: families.Beta(Linear()),
        "discrete": lambda: families.LocationScale(families.NPMLE(prior["grid"])),
    }[prior["family"]]()
    fit = eb.fit(data, family)
    centre = fit.parameters["mean" if prior["family"] == "beta" else "loc"]
    assert fit.converged
    assert list(centre) == ["intercept", *prior["covariates"]]
    assert_allclose(np.asarray(centre), prior["coef"], rtol=1e-5)
    if scale:
        assert_allclose(
            2 * np.asarray(fit.parameters["scale"]), prior["log_variance_coef"], rtol=1e-5
        )
    assert abs(fit.log_likelihood - answer["loglik"]) < 1e-5
    assert_posterior(fit.posterior(data), answer, 1e-5)


@answers("*", lambda answer: "scaled_by" in (answer["prior"] or {}))
def test_effects_in_proportion_to_their_errors(path):
    answer, data = load(path)
    base = families.ScaleMixture(loc=0, scales=answer["prior"]["sds"])
    fit = eb.fit(data, families.LocationScale(base, loc=0, scale=data.se))
    assert abs(fit.log_likelihood - answer["loglik"]) < 1e-5
    assert_posterior(fit.posterior(data), answer, 1e-4)


@answers("prostate.ash_normal")
def test_s_values_and_q_values(path):
    answer, data = load(path)
    post = eb.posterior(stored_prior(answer, data), data)
    fit = eb.fit(data, families.ScaleMixture(loc=0, null_weight=10))
    own, tables = fit.posterior(data), [fit.summary(data, margin=m) for m in (0.5, 0)]
    for name in "svalue", "qvalue":
        expected = answer["posterior"][name]
        assert_allclose(getattr(post, name)()[answer["index"]], expected, atol=1e-6)
        assert_allclose(getattr(own, name)()[answer["index"]], expected, atol=1e-3)
        usual, exact = ((table[name] < 0.1).sum() for table in tables)
        assert 0 < usual <= exact <= (getattr(own, name)() < 0.1).sum() < 1.2 * exact


@answers("bcg.*")
def test_standard_errors(path):
    answer, data = load(path)
    loc = Linear() if data.covariates is not None else None
    fit = eb.fit(data, families.Normal(loc, reml=answer["estimator"] == "reml"))
    errors, extra = fit.standard_errors(), answer["extra"]
    assert_allclose(
        list(errors["loc"].values()) if loc else [errors["loc"]], extra["coef_se"], 1e-6
    )
    assert_allclose(2 * fit.parameters["scale"] * errors["scale"], extra["tau2_se"], 1e-6)
