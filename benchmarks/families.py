"""Times the parametric and adaptive shrinkage families. `--help` lists the parts."""

import tempfile
from pathlib import Path

import baselines
import numpy as np
from problems import best_time, make_data, simulate
from running import has_r_package, numbers_from, run_parts

import ebjax as eb
from ebjax import families

SMOOTH = {
    "Normal": ("normal", families.Normal(), baselines.normal),
    "Gamma": ("poisson", families.Gamma(), baselines.gamma),
    "Beta": ("binomial", families.Beta(), baselines.beta),
    "ScaledInvChi2": ("variance", families.ScaledInvChi2(), baselines.inverse_chi2),
    "PointNormal": ("normal", families.PointNormal(loc=0), baselines.point_normal),
    "PointLaplace": ("normal", families.PointLaplace(loc=0), baselines.point_laplace),
    "PointExponential": ("normal", families.PointExponential(loc=0), baselines.point_exponential),
}


def scipy(options):
    """Each fit beside SciPy's L-BFGS-B with analytic gradients, from NumPy arrays to the result."""
    print("| Family | first call, s | warm, s | SciPy, s | ratio | log-likelihood above SciPy's |")
    print("|---|---|---|---|---|---|")
    for name, (model, family, baseline) in SMOOTH.items():
        columns = simulate(model, "sparse", int(options.units), options.seed)

        def fit(model=model, family=family, columns=columns):
            return eb.fit(make_data(model, columns), family)

        first, (warm, found) = best_time(fit, 1)[0], best_time(fit, 7)
        seconds, total = best_time(lambda b=baseline, c=columns: b(*c))
        gain = found.log_likelihood - total
        print(
            f"| {name} | {first:.1f} | {warm:.3f} | {seconds:.3f} "
            f"| {seconds / warm:.1f} | {gain:.1e} |"
        )


def ashr(options):
    """Fit, means, sds and lfsr beside ashr on the same components."""
    n = int(options.units)
    x, se = simulate("normal", "sparse", n, options.seed)
    print(
        "| Family | components | first call, s | warm, s | ashr, s | ratio | log-likelihood above |"
    )
    print("|---|---|---|---|---|---|---|")
    for family, kind in (
        (families.ScaleMixture(loc=0), "normal"),
        (families.Unimodal(loc=0), "halfuniform"),
    ):

        def analyse(family=family):
            data = eb.NormalData(x, se)
            fit = eb.fit(data, family)
            post = fit.posterior(data)
            return fit, post.mean(), post.sd(), post.lfsr()

        first, (warm, (fit, *_)) = best_time(analyse, 1)[0], best_time(analyse)
        parts = fit.prior.components
        scales = parts.scale if kind == "normal" else parts.high
        seconds, total = np.nan, np.nan
        if not options.alone and has_r_package("ashr"):
            with tempfile.NamedTemporaryFile() as file:
                np.concatenate([x, se, scales[scales > 0]]).tofile(file.name)
                script = Path(__file__).with_name("ashr.R")
                [(seconds, total)] = numbers_from("Rscript", script, file.name, n, kind)
        print(
            f"| {type(family).__name__} | {len(scales)} | {first:.1f} | {warm:.3f} | {seconds:.1f} "
            f"| {seconds / warm:.0f} | {fit.log_likelihood - total:.2g} |"
        )


if __name__ == "__main__":
    run_parts(__doc__, [scipy, ashr], units=1e6, alone=False)
