"""The families and data behind `stored/format1`, which ebjax 0.3.0 wrote.

`stored/format1/posteriors.json` holds each fit's posterior means and sds, from that release, for
the first five rows. The data come from formulas, so no generator's stream has to stay the same.
"""

import jax.numpy as jnp
import numpy as np
from scipy import stats

import ebjax as eb
from ebjax import families as F

SIZE = 80


def _levels(prime):
    return np.arange(1, SIZE + 1) * prime**0.5 % 1


Z, SE, ERROR = stats.norm.ppf(_levels(2)), np.exp(_levels(3) - 0.5), stats.norm.ppf(_levels(5))
EFFECT = (2 + Z) * np.floor(3 * _levels(7))
RATE = stats.gamma.ppf(_levels(7), 2)
X, COVARIATES, LINEAR = EFFECT + SE * ERROR, {"z": Z, "größe": SE}, eb.Linear("z")
START = {"line": np.array([0.0, 1.0]), "log_scale": 0.0}


def laplace(theta, x):
    return -jnp.abs(x - theta) - jnp.log(2.0)


def make_prior(params, z):
    loc = params["line"][0] + (0 if z is None else params["line"][1] * z[0])
    return eb.dist.Normal(loc, jnp.exp(params["log_scale"]))


def cases():
    """For each file's name, its family, its data and the θ behind them."""
    known = {"covariates": COVARIATES}
    normal = eb.NormalData(X, SE, **known), EFFECT
    counts = eb.PoissonData(stats.poisson.ppf(_levels(5), 3 * RATE), 3, **known), RATE
    share = RATE / (2 + RATE)
    shares = eb.BinomialData(stats.binom.ppf(_levels(5), 20, share), 20, **known), share
    variances = eb.VarianceData(stats.chi2.ppf(_levels(5), 8) / 8 / RATE, 8, **known), 1 / RATE
    theta = np.stack([EFFECT, 3 * Z], axis=1)
    errors = np.stack([ERROR, stats.norm.ppf(_levels(11))], axis=1)
    vectors = eb.MultivariateNormalData(theta + errors, se=1.0), theta
    student = eb.StudentData(EFFECT + SE * stats.t.ppf(_levels(5), 5), SE, 5), EFFECT
    custom = eb.CustomData(laplace, EFFECT + stats.laplace.ppf(_levels(5))), EFFECT
    single = eb.NormalData(jnp.asarray(X, "float32"), jnp.asarray(SE, "float32")), EFFECT
    return {
        "npmle": (F.NPMLE(), *normal),
        "npmle_float32": (F.NPMLE(), *single),
        "npmle_poisson": (F.NPMLE(), *counts),
        "npmle_binomial": (F.NPMLE(), *shares),
        "npmle_variance": (F.NPMLE(), *variances),
        "npmle_student": (F.NPMLE(), *student),
        "npmle_custom": (F.NPMLE(np.linspace(-3, 10, 40)), *custom),
        "npmle_vector": (F.NPMLE(), *vectors),
        "smooth_npmle": (F.SmoothNPMLE(), *normal),
        "log_spline": (F.LogSpline(), *normal),
        "scale_mixture": (F.ScaleMixture(loc=0, null_weight=10), *normal),
        "unimodal": (F.Unimodal(loc=0), *normal),
        "normal": (F.Normal(), *normal),
        "normal_reml_linear": (F.Normal(LINEAR, reml=True), *normal),
        "normal_by_unit": (F.Normal(loc=Z), *normal),
        "normal_vector": (F.MultivariateNormal(), *vectors),
        "point_normal_linear": (F.PointNormal(loc=0, pi0=LINEAR), *normal),
        "point_laplace": (F.PointLaplace(loc=0), *normal),
        "point_exponential": (F.PointExponential(loc=0), *normal),
        "gamma": (F.Gamma(), *counts),
        "gamma_linear": (F.Gamma(LINEAR), *counts),
        "gamma_no_counts": (F.Gamma(), eb.PoissonData(0 * Z), 0 * Z + 1e-3),
        "beta": (F.Beta(), *shares),
        "beta_linear": (F.Beta(LINEAR), *shares),
        "beta_collapsed": (F.Beta(), eb.BinomialData(5 + np.round(Z / 3), 10), 0 * Z + 0.5),
        "scaled_inv_chi2": (F.ScaledInvChi2(), *variances),
        "scaled_inv_chi2_linear": (F.ScaledInvChi2(scale=LINEAR), *variances),
        "location_scale": (F.LocationScale(F.NPMLE()), *normal),
        "location_scale_poisson": (F.LocationScale(F.NPMLE(), loc=0), *counts),
        "location_scale_held": (F.LocationScale(F.NPMLE(), loc=0, scale=SE), *normal),
        "custom": (F.Custom(make_prior, START), eb.NormalData(X, SE), EFFECT),
        "custom_covariates": (F.Custom(make_prior, START), *normal),
    }
