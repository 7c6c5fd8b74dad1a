"""Closed-form posteriors for counts and variances. Each marginal is made of negative binomials."""

from .._numerics.backend import where, xp
from .._numerics.pytree import Array
from .._special.elementary import log
from .._special.log_gamma import log_negative_binomial_peak, negative_binomial_deviance
from ..data.binomial import BinomialData, _failures
from ..data.poisson import PoissonData
from ..data.variance import VarianceData
from ..dist.beta import BetaByMean
from ..dist.gamma import GammaByMean
from ..dist.inverse_chi2 import InverseChi2BySpread


def _log_negative_binomial(count: Array, mean: Array, dispersion: Array, excess: Array) -> Array:
    """`excess` is mean · dispersion, which stays finite as a beta's mean, and shape, go to 0."""
    impossible = (mean == 0) & (count > 0)
    deviance = negative_binomial_deviance(count, where(impossible, 1.0, mean), excess)
    return where(impossible, -xp.inf, log_negative_binomial_peak(count, dispersion) - deviance)


def poisson_gamma(prior: GammaByMean, count: Array, exposure: Array) -> tuple[Array, GammaByMean]:
    """The negative binomial log probability of the count, and the gamma posterior."""
    dispersion, expected = prior.spread**2, prior.mean * exposure
    excess, gain = expected * dispersion, 1 + count * dispersion
    mean, spread = prior.mean * (gain / (1 + excess)), prior.spread / xp.sqrt(gain)
    log_marginal = _log_negative_binomial(count, expected, dispersion, excess)
    return log_marginal, GammaByMean._unchecked(mean, spread)


def binomial_beta(prior: BetaByMean, successes: Array, trials: Array) -> tuple[Array, BetaByMean]:
    """Successes and failures are negative binomials of shapes a and b, given their total."""
    dispersion = prior.spread**2
    excess = trials * dispersion
    log_marginal, shares = -log_negative_binomial_peak(trials, dispersion), []
    for count, share in (successes, prior.mean), (_failures(successes, trials), prior.complement):
        own = dispersion / where(share > 0, share, 1.0)
        log_marginal = log_marginal + _log_negative_binomial(count, trials * share, own, excess)
        shares.append(share + count * dispersion)
    # Rounding must not lift a share above 1.
    mean, complement = (where(s > 1 + excess, 1.0, s / (1 + excess)) for s in shares)
    return log_marginal, BetaByMean._unchecked(mean, complement, prior.spread / xp.sqrt(1 + excess))


def variance_inverse_chi2(
    prior: InverseChi2BySpread, s2: Array, df: Array
) -> tuple[Array, InverseChi2BySpread]:
    """As a function of 1 / θ, the likelihood is that of a Poisson count df / 2."""
    dispersion, count, positive = prior.spread**2, df / 2, where(s2 > 0, s2, prior.scale)
    expected, gain = count * positive / prior.scale, 1 + count * dispersion
    log_marginal = _log_negative_binomial(count, expected, dispersion, expected * dispersion)
    # At s2 = 0 the density is 0 or infinite, except that df = 2 gives the mean of 1 / θ.
    at_zero = where(df > 2, -xp.inf, where(df < 2, xp.inf, 0.0))
    log_marginal = where(s2 > 0, log_marginal, at_zero) + log(count / positive)
    scale = (prior.scale + count * dispersion * s2) / gain
    return log_marginal, InverseChi2BySpread._unchecked(scale, prior.spread / xp.sqrt(gain))


PAIRS = {
    (PoissonData, GammaByMean): poisson_gamma,
    (BinomialData, BetaByMean): binomial_beta,
    (VarianceData, InverseChi2BySpread): variance_inverse_chi2,
}
