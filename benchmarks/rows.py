"""The rows of `interface.py`, by name. To profile one:

>>> from rows import ROWS
>>> call = ROWS["fit/Gamma/huge_counts"].call(1_000_000)  # or mode="jit" or "grad"
>>> fit = call()
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import baselines
import hard_inputs as inputs
import jax
import jax.numpy as jnp
import numpy as np
import posterior_baselines as closed
from peers import PythonPeer, RPeer, nothing
from problems import laplace

import ebjax as eb
from ebjax import Linear, dist, families
from ebjax.families._spline import natural_spline_basis


@dataclass(frozen=True)
class Row:
    name: str
    simulate: Callable
    run: Callable  # from the columns to a fit, or to a tuple of arrays
    peers: list
    random: bool = False  # so that no two answers are equal

    def columns(self, n, seed=0):
        return self.simulate(np.random.default_rng(seed), n)

    def call(self, n, mode="eager", seed=0):
        """A function of no arguments that goes from NumPy arrays to the result."""
        transformed = {"eager": self.run, "jit": jax.jit(self.run)}
        transformed["grad"] = jax.jit(jax.grad(self._loss))
        return partial(transformed[mode], *self.columns(n, seed))

    def _loss(self, *columns):
        """Depends on the fitted prior or the posterior, so no derivative comes for free."""
        result = self.run(*columns)
        leaves = jax.tree.leaves(result.prior if isinstance(result, eb.Fit) else result)
        return sum(jnp.sum(jnp.square(a)) for a in leaves if jnp.result_type(a).kind == "f")


def with_covariates(model):
    return lambda first, second, z: model(first, second, covariates=z)


MODELS = {
    inputs.heavy_tails: eb.NormalData,
    inputs.wide_se: eb.NormalData,
    inputs.nearly_null: eb.NormalData,
    inputs.one_sided_tail: eb.NormalData,
    inputs.student_noise: lambda x, se, df: eb.StudentData(x, se, df=df),
    inputs.laplace_noise: partial(eb.CustomData, laplace),
    inputs.huge_counts: eb.PoissonData,
    inputs.rare_counts: eb.PoissonData,
    inputs.huge_trials: eb.BinomialData,
    inputs.few_trials: eb.BinomialData,
    inputs.wide_variances: eb.VarianceData,
    inputs.regression_wide_se: with_covariates(eb.NormalData),
    inputs.regression_spread: with_covariates(eb.NormalData),
    inputs.regression_null_share: with_covariates(eb.NormalData),
    inputs.regression_counts: with_covariates(eb.PoissonData),
    inputs.vector_ring: eb.MultivariateNormalData,
    inputs.vector_cloud: eb.MultivariateNormalData,
}
ROWS = {}


def add_fit(label, family, simulate, *peers):
    name = f"fit/{label}/{simulate.__name__}"
    ROWS[name] = Row(name, simulate, lambda *c: eb.fit(MODELS[simulate](*c), family), [*peers])


# A peer that needs a grid or components gets those of our fit, free of charge.
def atoms(fit):
    return [fit.prior.atoms]


def bumps(fit):
    return np.broadcast_arrays(fit.prior.components.loc, fit.prior.components.scale)


def widths(attribute, fit):
    values = getattr(fit.prior.components, attribute)
    return [values[values > 0]]


def standardised_atoms(fit):
    return [fit.prior.given(np.zeros((1, inputs.COVARIATES))).base.atoms]


def scipy(function, extras=nothing):
    return PythonPeer("SciPy", function, extras)


def mixsqp(model, extras=atoms):
    return RPeer("mixsqp", f"mixsqp_{model}", extras)


def metafor(method):
    return RPeer("metafor", f"metafor_{method}", most_units=1000)  # It holds N by N matrices.


for simulate, model in (
    (inputs.heavy_tails, "normal"),
    (inputs.wide_se, "normal"),
    (inputs.student_noise, "student"),
    (inputs.huge_counts, "poisson"),
    (inputs.few_trials, "binomial"),
    (inputs.wide_variances, "variance"),
    (inputs.vector_ring, "plane"),
):
    add_fit("NPMLE", families.NPMLE(), simulate, mixsqp(model))
LAPLACE_GRID = np.sinh(np.linspace(-5, 5, 200))
add_fit("NPMLE", families.NPMLE(LAPLACE_GRID), inputs.laplace_noise, mixsqp("laplace"))
add_fit("SmoothNPMLE", families.SmoothNPMLE(), inputs.nearly_null, mixsqp("bumps", bumps))
add_fit(
    "ScaleMixture",
    families.ScaleMixture(loc=0),
    inputs.wide_se,
    RPeer("ashr", "ashr_normal", partial(widths, "scale")),
    mixsqp("bumps", bumps),
)
add_fit(
    "Unimodal",
    families.Unimodal(loc=0),
    inputs.heavy_tails,
    RPeer("ashr", "ashr_uniform", partial(widths, "high")),
)
add_fit(
    "LogSpline",
    families.LogSpline(np.linspace(0.005, 0.995, 100)),
    inputs.few_trials,
    scipy(baselines.log_spline, lambda fit: [*atoms(fit), natural_spline_basis(*atoms(fit), 5)]),
    RPeer("deconvolveR", "deconvolve_binomial", atoms),
)

VGAM_GAMMA, VGAM_BETA = RPeer("VGAM", "vgam_gamma"), RPeer("VGAM", "vgam_beta")
add_fit("Normal", families.Normal(), inputs.wide_se, scipy(baselines.normal), metafor("ml"))
add_fit("Gamma", families.Gamma(), inputs.huge_counts, scipy(baselines.gamma))
add_fit("Gamma", families.Gamma(), inputs.rare_counts, scipy(baselines.gamma), VGAM_GAMMA)
add_fit("Beta", families.Beta(), inputs.huge_trials, scipy(baselines.beta))
add_fit("Beta", families.Beta(), inputs.few_trials, scipy(baselines.beta), VGAM_BETA)
add_fit(
    "ScaledInvChi2", families.ScaledInvChi2(), inputs.wide_variances, scipy(baselines.inverse_chi2)
)
for family, simulate, baseline in (
    (families.PointNormal, inputs.nearly_null, baselines.point_normal),
    (families.PointLaplace, inputs.heavy_tails, baselines.point_laplace),
    (families.PointExponential, inputs.one_sided_tail, baselines.point_exponential),
):
    add_fit(family.__name__, family(loc=0), simulate, scipy(baseline))
add_fit(
    "MultivariateNormal",
    families.MultivariateNormal(),
    inputs.vector_cloud,
    scipy(baselines.multivariate_normal),
)

for label, reml in ("Normal-Linear", False), ("Normal-Linear-REML", True):
    add_fit(
        label,
        families.Normal(loc=Linear(), reml=reml),
        inputs.regression_wide_se,
        scipy(partial(baselines.meta_regression, reml=reml)),
        metafor("reml" if reml else "ml"),
    )
add_fit(
    "Gamma-Linear",
    families.Gamma(mean=Linear()),
    inputs.regression_counts,
    scipy(baselines.gamma_regression),
    VGAM_GAMMA,
)
add_fit(
    "PointNormal-Linear",
    families.PointNormal(loc=0, pi0=Linear()),
    inputs.regression_null_share,
    scipy(baselines.point_normal_regression),
)
add_fit(
    "LocationScale-NPMLE",
    families.LocationScale(families.NPMLE()),
    inputs.regression_spread,
    mixsqp("standardised", standardised_atoms),
)


def linear_normal(params, z):
    loc, log_scale = params[:, 0] + params[:, 1:] @ z
    return dist.Normal(loc, jnp.exp(log_scale))


add_fit(
    "Custom",
    families.Custom(linear_normal, np.zeros((2, 1 + inputs.COVARIATES))),
    inputs.regression_spread,
    scipy(baselines.normal_regression),
)


def smooth_size(theta):
    return (1 + theta * theta) ** 0.5


KEY, GENERATOR = jax.random.key(0), np.random.default_rng(0)
# Each applies to our posterior and to the peer's alike.
METHODS = {
    "mean-sd": lambda post, null: (post.mean(), post.sd()),
    "cdf": lambda post, null: (post.cdf(null + 0.1),),
    "interval": lambda post, null: tuple(post.interval(0.95)),
    "lfsr": lambda post, null: (post.lfsr(null),),
    "lfdr": lambda post, null: (post.lfdr(null),),
    "expect": lambda post, null: (post.expect(smooth_size),),
}
ALL_METHODS = [*METHODS, "sample", "marginal_log_prob"]
WITHOUT_SPIKE = [method for method in ALL_METHODS if method != "lfdr"]


def our_answer(method, prior, null, model, *columns):
    data = model(*columns)
    if method == "marginal_log_prob":
        return (eb.marginal_log_prob(prior, data),)
    post = eb.posterior(prior, data)
    if method == "sample":
        return (post.sample(KEY),)
    return METHODS[method](post, null)


def peer_answer(method, baseline, parameters, null, *columns):
    def answer(*block):
        post = baseline(*block, *parameters)
        if method == "marginal_log_prob":
            return (post.marginal_log_prob(),)
        return (post.sample(GENERATOR),) if method == "sample" else METHODS[method](post, null)

    holds_matrix = method == "expect" or issubclass(baseline, closed.Weighted)
    return closed.in_blocks(answer, columns) if holds_matrix else answer(*columns)


def add_posteriors(label, make_prior, baseline, parameters, simulate, methods, null=0.0):
    prior = make_prior(*parameters)
    for method in methods:
        name = f"{method}/{label}/{simulate.__name__}"
        run = partial(our_answer, method, prior, null, MODELS[simulate])
        peer = PythonPeer("NumPy", partial(peer_answer, method, baseline, parameters, null))
        ROWS[name] = Row(name, simulate, run, [peer], random=method == "sample")


def falling(places):
    weights = 1 / (1 + places**2)
    return places, weights / weights.sum()


def scale_mixture(scales, weights):
    return dist.Mixture(weights, dist.Normal(0, scales))


ATOMS, SCALES = (
    falling(np.sinh(np.arange(-30, 31) / 4)),
    falling(np.append(0, 2.0 ** np.arange(-4, 7))),
)
add_posteriors(
    "Discrete", dist.Discrete, closed.DiscreteNormal, ATOMS, inputs.heavy_tails, ALL_METHODS
)
add_posteriors(
    "Mixture", scale_mixture, closed.ScaleMixtureNormal, SCALES, inputs.wide_se, ALL_METHODS
)
add_posteriors(
    "Normal", dist.Normal, closed.NormalNormal, (0.1, 0.8), inputs.nearly_null, WITHOUT_SPIKE
)
add_posteriors(
    "Gamma", dist.Gamma, closed.GammaPoisson, (2.2, 1.7), inputs.huge_counts, WITHOUT_SPIKE, 1.0
)
add_posteriors(
    "Beta",
    dist.Beta,
    closed.BetaBinomial,
    (1.8, 6.5),
    inputs.huge_trials,
    ["mean-sd", "cdf", "interval"],
    0.1,
)
add_posteriors(
    "ScaledInvChi2",
    dist.ScaledInvChi2,
    closed.InverseChi2Variance,
    (4.5, 0.05),
    inputs.wide_variances,
    ["mean-sd"],
)
