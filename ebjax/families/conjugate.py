"""The conjugate priors of counts and variances."""

import math
from typing import Any, ClassVar

from .. import dist
from .._numerics.backend import xp
from .._numerics.pytree import Array
from .._reduction.estimates import SPREADS, UnitEstimates
from ..dist.beta import BetaByMean
from ..dist.gamma import GammaByMean
from ..dist.inverse_chi2 import InverseChi2BySpread
from ._links import Concentration, DegreesOfFreedom, Link, Positive, Proportion
from ._parametric import Parametric
from ._terms import Values


class _Relative(Parametric):
    """A centre, and a spread that is about the prior's sd over `_size` of that centre."""

    def _support(self) -> tuple[float, float]:
        return 0.0, math.inf

    def _size(self, centre: Array) -> Array:
        return centre

    def _centres(self, rough: UnitEstimates, spreads: Array) -> Array:
        return rough._replace(normal=False).centres(spreads)

    def _inside(self, centre: Array, rough: UnitEstimates) -> Array:
        """Estimates from a normal model can lie outside the support."""
        low, high = self._support()
        margin = xp.where(rough.bounded, 0.0, xp.minimum(rough.noise / 100, 0.01))
        return xp.clip(centre, low + margin, high - margin)

    def _pooled(self, rough: UnitEstimates) -> tuple[Array, Array]:
        given = getattr(self, self._centre)
        centre = self._inside(rough.centre(), rough) if given is None else given
        return centre, xp.where(self._size(centre) > 0, self._size(centre), 1.0)

    def _scaled_links(self, rough: UnitEstimates) -> dict[str, Link]:
        centre, size = self._pooled(rough)
        unit = xp.minimum(rough.noise / size, 1.0)
        spread = self._links[self._spread](unit=unit)
        return {self._centre: self._links[self._centre](centre), self._spread: spread}

    def _candidates(self, rough: UnitEstimates) -> Values:
        centre, size = self._pooled(rough)
        spreads = rough.spreads(centre, SPREADS)
        concentration = self._links[self._spread]().to_public(spreads / size)
        centres = self._inside(self._centres(rough, spreads), rough)
        return {self._centre: centres, self._spread: concentration[:, None]}

    def _prior(self, **inner: Any) -> dist.Distribution:
        return self._law(**inner)._published()  # type: ignore[attr-defined]


class Gamma(_Relative):
    """θ ~ Gamma(shape, rate = shape / mean). A parameter that is None is estimated.

    With Poisson data this is the negative binomial model. Without over-dispersion, `shape` is
    infinite and the prior is a point.

    >>> import ebjax as eb
    >>> data = eb.PoissonData([0, 1, 2, 9])
    >>> fit = eb.fit(data, eb.families.Gamma())
    >>> print(fit.parameters["mean"].round(3))
    3.0
    """

    _links: ClassVar = {"mean": Positive, "shape": Concentration}
    _centre, _spread, _component = "mean", "shape", GammaByMean
    mean: Array | None
    shape: Array | None

    def __init__(self, mean: Any = None, shape: Any = None) -> None:
        super().__init__(mean=mean, shape=shape)

    def _law(self, mean: Array, shape: Array) -> GammaByMean:
        return GammaByMean._unchecked(mean, shape)

    def _parameters_of(self, prior: Any) -> Values | None:
        return (
            {"mean": prior._law().mean, "shape": prior.shape}
            if isinstance(prior, dist.Gamma)
            else None
        )


class Beta(_Relative):
    """θ ~ Beta(a, b) with mean a / (a + b) and concentration a + b. None is estimated.

    With binomial data this is the beta-binomial model. Without over-dispersion, `concentration` is
    infinite and the prior is a point.

    >>> import ebjax as eb
    >>> data = eb.BinomialData([0, 1, 2], trials=2)
    >>> fit = eb.fit(data, eb.families.Beta())
    >>> print(fit.prior.a.round(3), fit.prior.b.round(3))
    1.0 1.0
    """

    _links: ClassVar = {"mean": Proportion, "concentration": Concentration}
    _centre, _spread, _component = "mean", "concentration", BetaByMean
    mean: Array | None
    concentration: Array | None

    def __init__(self, mean: Any = None, concentration: Any = None) -> None:
        super().__init__(mean=mean, concentration=concentration)

    def _support(self) -> tuple[float, float]:
        return 0.0, 1.0

    def _size(self, centre: Array) -> Array:
        return (centre * (1 - centre)) ** 0.5

    def _law(self, mean: tuple[Array, Array], concentration: Array) -> BetaByMean:
        return BetaByMean._unchecked(*mean, concentration)

    def _parameters_of(self, prior: Any) -> Values | None:
        if not isinstance(prior, dist.Beta):
            return None
        return {"mean": prior._law().mean, "concentration": prior.a + prior.b}


class ScaledInvChi2(_Relative):
    """θ ~ df · scale / χ²(df). A parameter that is None is estimated.

    With `VarianceData` this is limma's model of variances, fitted by maximum likelihood. If they
    vary no more than sampling explains, `df` is infinite and the prior is a point.

    >>> import ebjax as eb
    >>> data = eb.VarianceData([1.9, 2.1], df=5)
    >>> fit = eb.fit(data, eb.families.ScaledInvChi2())
    >>> print(fit.parameters["df"], fit.parameters["scale"].round(3))
    inf 2.0
    """

    _links: ClassVar = {"df": DegreesOfFreedom, "scale": Positive}
    _centre, _spread, _component = "scale", "df", InverseChi2BySpread
    df: Array | None
    scale: Array | None

    def __init__(self, df: Any = None, scale: Any = None) -> None:
        super().__init__(df=df, scale=scale)

    def _centres(self, rough: UnitEstimates, spreads: Array) -> Array:
        """With few degrees of freedom, the scale is near the harmonic mean."""
        harmonic = 1 / (rough.shares @ (1 / xp.where(rough.estimates > 0, rough.estimates, xp.inf)))
        return xp.concatenate(
            [super()._centres(rough, spreads), xp.full((len(spreads), 1), harmonic)], axis=1
        )

    def _law(self, df: Array, scale: Array) -> InverseChi2BySpread:
        return InverseChi2BySpread._unchecked(scale, df)

    def _parameters_of(self, prior: Any) -> Values | None:
        if not isinstance(prior, dist.ScaledInvChi2):
            return None
        return {"df": prior.df, "scale": prior.scale}
