"""Saved priors and fits come back exactly, and bad files are refused."""

import hashlib
import json
import os
import tracemalloc
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_fits
from scipy import stats

import ebjax as eb
from ebjax import dist, families
from ebjax._numerics import columns
from ebjax.storage import document, kinds, load, save

thorough = pytest.mark.thorough
STORED = Path(__file__).parent / "stored" / "version1.json"
RNG = np.random.default_rng(0)
Z, SE = RNG.normal(size=80), RNG.lognormal(0, 0.3, 80)
X = RNG.normal((2 + Z) * RNG.choice([0, 1, 3], 80), SE)
COVARIATES = {"z": Z, "größe": SE}
NORMAL = eb.NormalData(X, SE, covariates=COVARIATES)
LINEAR = eb.Linear("z")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.json"


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, jax.Array) == isinstance(b, jax.Array)
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def assert_same_posteriors(found, expected, data):
    found, expected = eb.posterior(found, data), eb.posterior(expected, data)
    assert_identical((found.mean(), found.sd()), (expected.mean(), expected.sd()))


def test_the_file_of_version_1_scores_new_units():
    fit = load(STORED)
    assert (fit.family, fit.status, fit.units, fit.converged) == ("Normal", eb.Status.OK, 400, True)
    assert fit.log_likelihood == pytest.approx(-627.644339276497)
    dose, age, x, se = np.array([[0.5, -1.0], [30.0, 65.0], [2.0, -4.0], [1.0, 0.3]])
    data = eb.NormalData(x, se, covariates={"age": age, "dose": dose})
    # SciPy's maximum likelihood estimates for the simulated data behind the file.
    loc = 1.0814895 + 2.0077441 * dose - 0.03158884 * age
    scale = np.exp(-1.0200260 + 0.021557075 * age)
    expected = loc + scale**2 / (scale**2 + se**2) * (x - loc)
    np.testing.assert_allclose(fit.posterior(data).mean(), expected, rtol=1e-6)
    marginal = stats.norm.logpdf(x, loc, np.hypot(scale, se))
    np.testing.assert_allclose(eb.marginal_log_prob(fit.prior, data), marginal, rtol=1e-6)


FORMAT_1 = stored_fits.cases()


# Atoms, a collapsed prior, covariates and vectors. Each takes ten seconds to compile.
WITH_INTERVALS = "npmle", "gamma_no_counts", "normal_reml_linear", "normal_vector"


@pytest.mark.parametrize(
    "name", [name if name == "npmle" else pytest.param(name, marks=thorough) for name in FORMAT_1]
)
def test_every_kind_of_fit_in_format_1_keeps_its_posteriors_and_has_intervals(name, path):
    folder, (_, data, theta) = STORED.parent / "format1", FORMAT_1[name]
    options = {"make_prior": stored_fits.make_prior} if name == "custom_covariates" else {}
    fit = load(folder / f"{name}.json", **options)
    post, expected = fit.posterior(data), json.loads((folder / "posteriors.json").read_text())[name]
    rtol = 1e-5 if name.endswith("float32") else 1e-10
    np.testing.assert_allclose(post.mean()[:5], expected["mean"], rtol, 1e-12)
    np.testing.assert_allclose(post.sd()[:5], expected["sd"], rtol, 1e-12)
    if name in WITH_INTERVALS:
        lower, upper = fit.interval(data)
        assert np.mean((lower <= theta) & (theta <= upper)) > 0.8
        assert np.isfinite(upper - lower).all()
    if theta.ndim == 1:
        with pytest.raises(ValueError, match=r"format 1.*fit again"):
            fit.select(data, above=0.5)
    save(path, fit)
    assert json.loads(path.read_text())["version"] == 2
    assert_identical(load(path, **options).predictive, fit.predictive)


def test_a_file_does_not_grow_with_the_data(path):
    sizes = []
    for size in 100, 100_000:
        save(path, eb.fit(eb.NormalData(RNG.standard_t(3, size)), families.Normal()))
        sizes.append(path.stat().st_size)
    assert max(sizes) < 8000


PRIORS = [
    dist.PointMass([-0.0, 5e-324, 1.7976931348623157e308]),
    dist.Discrete([0.1, 1 / 3], [[0.3, 0.7], [1, 0]]),
    dist.Normal(np.zeros(0), 1),
    dist.Normal(jnp.array([0.1, 0.7]), jnp.array(0.3)),
    dist.Laplace(1e9 + 0.1, 0),
    dist.Exponential(-1, 2),
    dist.Uniform(0.1, [0.2, 0.3]),
    dist.Gamma(2, 0.1),
    dist.Beta(0.5, 3),
    dist.ScaledInvChi2(np.inf, 2),
    dist.Mixture([0.2, 0.8], dist.Normal([[0, 1], [2, 3], [4, 5]], [0, 1])),
    dist.Mixture([0.2, 0.8], [dist.PointMass(0), dist.Shifted(dist.Gamma(2, 1), scale=[1, 2])]),
    dist.Shifted(dist.Mixture([1], [dist.Beta(1, 2)]), 3, 2),
    dist.MultivariateNormal([0, 0.1], [[2, 0.3], [0.3, 1]]),
    dist.Discrete([[0, 1], [2, 3], [4, 5]], [0.5, 0.25, 0.25]),
    dist.Discrete([[0, 1], [2, 3]], [0.5, 0.5]),
]


@pytest.mark.parametrize("prior", PRIORS, ids=lambda prior: type(prior).__name__)
def test_distributions_round_trip_as_strict_json(prior, path):
    save(path, prior)
    assert_identical(load(str(path)), prior)
    json.loads(path.read_bytes(), parse_constant=pytest.fail)


def test_every_public_class_and_field_is_covered():
    public = {getattr(dist, name) for name in dist.__all__}
    abstract = {dist.Distribution, dist.Conditional, dist.Coefficients}
    fitted = {dist.Trended, dist.Predictive, dist.NormalMixture}
    assert public - abstract - fitted <= {type(prior) for prior in PRIORS}
    assert set(vars(load(STORED))) == set(eb.Fit._fields)
    linear = {
        kind for kind in map(families.__dict__.get, families.__all__) if hasattr(kind, "_links")
    }
    assert linear == {kind for kind, _ in kinds.FAMILIES.values()}


def test_jax_float64_is_not_narrowed(path):
    with jax.enable_x64(True):
        save(path, dist.PointMass(jnp.array(1e9 + 0.1)))
    with jax.enable_x64(False):
        assert load(path).loc == 1e9 + 0.1


def _fits():
    theta = RNG.gamma(2, 1, 80)
    counts = eb.PoissonData(RNG.poisson(3 * theta), covariates=COVARIATES)
    shares = eb.BinomialData(RNG.binomial(20, theta / (2 + theta)), 20, covariates=COVARIATES)
    variances = eb.VarianceData(RNG.chisquare(8, 80) / theta, 8, covariates=COVARIATES)
    single = eb.NormalData(jnp.asarray(X), jnp.asarray(SE), covariates=jnp.asarray(Z))
    vectors = eb.MultivariateNormalData(np.stack([X, 3 * Z], axis=1), cov=np.eye(2))
    return {
        "Adaptive": (None, eb.NormalData(X)),
        "trend": (None, NORMAL),
        "adaptive counts": (None, counts),
        "adaptive shares": (None, shares),
        "adaptive variances": (None, variances),
        "vector NPMLE": (families.NPMLE(), vectors),
        "vector Normal": (families.Normal(), vectors),
        "NPMLE": (families.NPMLE(), NORMAL),
        "SmoothNPMLE": (families.SmoothNPMLE(), NORMAL),
        "LogSpline": (families.LogSpline(), NORMAL),
        "ScaleMixture": (families.ScaleMixture(loc=0), NORMAL),
        "Unimodal": (families.Unimodal(loc=0), NORMAL),
        "REML": (families.Normal(LINEAR, reml=True), NORMAL),
        "float32": (families.Normal(eb.Linear()), single),
        "by unit": (families.Normal(loc=Z), NORMAL),
        "PointNormal": (families.PointNormal(loc=0, pi0=LINEAR), NORMAL),
        "PointLaplace": (families.PointLaplace(loc=0), NORMAL),
        "PointExponential": (families.PointExponential(loc=0, scale=LINEAR), NORMAL),
        "Gamma": (families.Gamma(LINEAR), counts),
        "no counts": (families.Gamma(), eb.PoissonData(np.zeros(5))),
        "no counts, linear": (families.Gamma(LINEAR), eb.PoissonData(0 * Z, covariates=COVARIATES)),
        "Beta": (families.Beta(LINEAR), shares),
        "collapsed Beta": (families.Beta(), eb.BinomialData([4, 5, 5, 5, 6], 10)),
        "ScaledInvChi2": (families.ScaledInvChi2(scale=LINEAR), variances),
        "LocationScale": (families.LocationScale(families.NPMLE()), NORMAL),
        "scaled counts": (families.LocationScale(families.NPMLE(), loc=0), counts),
        "held scale": (families.LocationScale(families.NPMLE(), loc=0, scale=SE), NORMAL),
    }


FITS = _fits()


@pytest.mark.parametrize(
    "name",
    [name if name in ("NPMLE", "trend") else pytest.param(name, marks=thorough) for name in FITS],
)
def test_fits_round_trip(name, path):
    family, data = FITS[name]
    fit = eb.fit(data, family)
    save(path, fit)
    loaded = load(path)
    assert_identical(loaded, fit.detached())
    assert repr(loaded) == repr(fit)
    assert_same_posteriors(loaded.prior, fit.prior, data)
    assert str(loaded) == str(fit)
    if name in ("trend", "REML", "vector NPMLE"):
        assert_identical(loaded.summary(data), fit.summary(data))
    if name == "REML":
        assert_identical(loaded.standard_errors(), fit.standard_errors())
    for prior in fit.predictive, fit.prior:
        save(path, prior)
        assert_identical(load(path), prior)


class Layer(NamedTuple):
    weights: Any
    activation: Any


SHIFT = np.array([0.1, 0.7])


def network(params, z):
    hidden = params["layer"].activation(params["layer"].weights * (z + SHIFT))
    return dist.Normal(hidden[params["pick"]].sum() + params["bias"], 2.0)


@pytest.mark.parametrize("array", [np.asarray, pytest.param(jnp.asarray, marks=thorough)])
def test_a_custom_prior_needs_its_function(array, path):
    params = {"layer": Layer(np.ones(2), jnp.tanh), "pick": np.array([0, 1]), "bias": 0.0}
    data = eb.NormalData(array(X), SE, covariates=COVARIATES)
    with pytest.warns(eb.FitWarning):
        solver = eb.solvers.Gradient(max_steps=2)
        fit = eb.fit(data, families.Custom(network, params), solver=solver)
    for saved in fit.prior, fit:
        save(path, saved)
        loaded = load(path, make_prior=network, params=params)
        assert_same_posteriors(getattr(loaded, "prior", loaded), fit.prior, NORMAL)
    assert loaded.status is eb.Status.STEP_LIMIT
    assert_identical(loaded.parameters["layer"].weights, fit.parameters["layer"].weights)
    with pytest.raises(ValueError, match=r"load\(path, make_prior=...\)"):
        load(path)
    with pytest.raises(ValueError, match="pass params="):
        load(path, make_prior=network)
    with pytest.raises(ValueError, match="differ at"):
        load(path, make_prior=network, params={"bias": 0.0})
    with pytest.raises(ValueError, match="does not give the prior that was saved"):
        load(path, make_prior=lambda params, z: network(params, 2 * z), params=params)


@thorough
@pytest.mark.parametrize("covariates", [None, Z])
def test_plain_custom_parameters_need_no_template(covariates, path):
    def make_prior(params, z):
        loc = params["line"][0] + (0 if z is None else params["line"][1] * z[0])
        return dist.Normal(loc, {"wide": 3.0}[params["mode"]])

    params = {"line": [0.0, 1.0 if covariates is not None else None], "mode": "wide"}
    data = eb.NormalData(X, SE, covariates=covariates)
    fit = eb.fit(data, families.Custom(make_prior, params))
    save(path, fit)
    loaded = load(path) if covariates is None else load(path, make_prior=make_prior)
    assert_identical(loaded.parameters, fit.parameters)
    assert_same_posteriors(loaded.prior, fit.prior, data)


def test_what_cannot_be_saved(path):
    fit, prior = load(STORED), dist.Normal(0, 1)
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), fit)
    failed = jax.tree.map(lambda leaf: leaf * np.nan, prior)
    cases = [
        (batch, "vmap"),
        (batch.prior, "vmap"),
        (failed, "not finite"),
        (NORMAL, "must be a Fit"),
    ]
    for value, message in cases:
        with pytest.raises(ValueError, match=message):
            save(path, value)
    with pytest.raises(ValueError, match="traced"):
        jax.jit(lambda traced: save(path, traced))(prior)
    with pytest.raises(ValueError, match="path must"):
        save(prior, path)
    with pytest.raises(ValueError, match="regular file"):
        save(path.parent, prior)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_alone(step, path, monkeypatch):
    def fail(*args):
        raise OSError("no space")

    save(path, dist.PointMass(1))
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(OSError, match="no space"):
        save(path, dist.PointMass(2))
    assert load(path).loc == 1 and list(path.parent.iterdir()) == [path]


def test_permissions_are_ordinary_and_links_are_followed(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    save(path, dist.PointMass(1))
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    save(link, dist.PointMass(2))
    assert load(path).loc == 2 and path.stat().st_mode & 0o777 == 0o600


def test_damaged_foreign_and_newer_files(path):
    text = STORED.read_bytes()
    cases = [(text[:end], "damaged") for end in range(0, len(text) - 1, 97)]
    cases += [
        (text.replace(b"627.6", b"627.7"), "checksum"),
        (text.replace(b"400.0", b"NaN"), "checksum"),
        (text.replace(b'"version": 1', b'"version": 3'), "newer"),
        (text.replace(b'"version": 1', b'"version": "1"'), "damaged"),
    ]
    others = [b"[1]", b'{"a": 1}', b"\x80\x04\x95\xff", b"[" * 100_000]
    for content, message in cases + [(other, "not a file from ebjax") for other in others]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load(path)
    path.write_text(json.dumps(json.loads(text), indent=2, sort_keys=True), newline="\r\n")
    assert_identical(load(path), load(STORED))


def write_signed(path, content, version=1):
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    checksum = hashlib.sha256(text.encode()).hexdigest()
    path.write_text(
        json.dumps({"format": "ebjax", "version": version, "sha256": checksum, "content": content})
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[0.25, 0.75]", "[0.25, 0.5]", "do not sum to 1"),
        ("[0.25, 0.75]", "[1.0]", "1 values for shape"),
        ("[3.0]", "[-3.0]", "scale: entry 0 is negative"),
        ("[3.0]", '["nan"]', "scale: entry 0 is not finite"),
        ("[3.0]", '["3"]', "not of type float64"),
        ('"normal"', '"Normal"', "not a known kind"),
        ('"float64"', '"float128"', "known dtype"),
        ('"scale"', '"sd"', "'scale' is missing"),
    ],
)
def test_invalid_content_with_a_right_checksum(old, new, message, path):
    save(path, dist.Mixture([0.25, 0.75], dist.Normal([0, 1], 3)))
    write_signed(path, json.loads(path.read_text().replace(old, new))["content"])
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        load(path)


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=thorough)])
def test_any_misplaced_value_gives_a_value_error_or_a_fit(version, path):
    if version == 2:
        save(path, eb.fit(NORMAL, families.Normal(LINEAR)))
    content = json.loads((path if version == 2 else STORED).read_bytes())["content"]

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    for index, (node, key) in enumerate(places(content)):
        original, node[key] = node[key], [None, 7, "a", [], {}, -1.5, [[0]]][index % 7]
        write_signed(path, content, version)
        node[key] = original
        try:
            assert isinstance(load(path), eb.Fit)
        except ValueError as error:
            assert "damaged" in str(error)


def test_a_read_only_file_is_kept(path):
    save(path, dist.PointMass(1))
    path.chmod(0o444)
    (link := path.with_name("link.json")).symlink_to(path)
    for name in path, link:
        with pytest.raises(PermissionError, match="read-only"):
            save(name, dist.PointMass(2))
    assert load(path).loc == 1


@pytest.mark.parametrize(
    "respelt",
    [
        {"parse_float": lambda text: int(float(text)) if float(text) % 1 == 0 else float(text)},
        {"parse_int": float},
    ],
    ids=["1.0 as 1", "1 as 1.0"],
)
def test_a_tool_may_respell_numbers_and_sort_keys(respelt, path):
    prior = dist.Discrete(np.r_[-0.0, 1e22, np.arange(998.0)], np.full(1000, 1e-3))
    save(path, prior)
    for text, expected in (path.read_text(), prior), (STORED.read_text(), load(STORED)):
        path.write_text(json.dumps(json.loads(text, **respelt), sort_keys=True, indent=1))
        assert load(path) == expected


@pytest.mark.parametrize("start", [b"x,se\n", b'{"version": 2, "content": ['])
def test_a_large_foreign_file_is_not_read(start, path):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(600_000_000)
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"not a file from ebjax\.save"):
        load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


@pytest.mark.parametrize(
    ("name", "value"),
    [("units", -5.0), ("units", "nan"), ("gap", -1.0), ("steps", -1), ("converged", False)],
)
def test_numbers_that_no_fit_gives_are_refused(name, value, path):
    content = json.loads(STORED.read_text())["content"]
    content[name]["values"] = [value]
    document.write(path, kinds.from_version_1(content))
    with pytest.raises(ValueError, match=f"damaged: .*{name}"):
        load(path)


def test_a_source_that_has_changed_is_not_hidden_by_saving(path, monkeypatch):
    monkeypatch.setattr(columns, "PIECE", 64)
    x = X.copy()
    fit = eb.fit(lambda: [eb.NormalData(x)], families.NPMLE())
    x[0] += 1
    with pytest.raises(ValueError, match="data changed"):
        save(path, fit)
