"""The multivariate normal prior."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import dist
from .._numerics.arrays import Check, as_array, raise_first
from .._numerics.backend import is_traced, xp
from .._numerics.derivatives import expanded
from .._numerics.labels import check_coordinates
from .._numerics.pytree import Array, Tree
from .._numerics.status import Status
from .._numerics.triangular import applied, gram, symmetrised, whitener
from .._passes.units import Rows, fold_units, pad_like
from .._reduction.subsample import Reduced
from .._reduction.summary import DataSummary
from .._reduction.weighted_sample import SAMPLE_SIZE, draw_sample, typical
from ..bayes.vector import Convolved, as_vector_prior
from ..data import Data, MultivariateNormalData
from ..dist.base import finite
from ..dist.multivariate import covariance_checks
from ..solvers import Gradient, Newton
from ..solvers.base import Solver
from ..solvers.smooth.newton import Maximum
from ..solvers.smooth.objective import Objective, Terms
from ..solvers.smooth.search import Starts
from ._base import Estimate, Flags
from ._smooth import Diagnostics, Setup, SmoothFamily

# Starting spreads, as shares of the data's own.
_START_SCALES = np.append(0.0, 2.0 ** np.arange(-10, 2))
# A standard deviation below this share of the data's own is 0.
_COLLAPSED = 1e-6
_NAMES = "loc", "cov"


class MultivariateNormal(SmoothFamily):
    """θ ~ N(loc, cov), for `MultivariateNormalData`. A parameter that is None is estimated.

    `loc` is a number or has shape (d,), and `cov` has shape (d, d). The best `cov` may be singular,
    which `fit.boundary` reports. Fits work under `jit`, `vmap` and `grad`.

    >>> import ebjax as eb
    >>> data = eb.MultivariateNormalData([[-3, 0], [3, 0], [0, 1], [0, -1]], se=1)
    >>> fit = eb.fit(data, eb.families.MultivariateNormal())
    >>> fit.prior.sd().round(3), fit.boundary
    (array([1.871, 0.   ]), ('cov',))
    """

    _solvers = (Newton, Gradient)  # type: ignore[assignment]
    loc: Array | None
    cov: Array | None

    def __init__(self, loc: Any = None, cov: Any = None) -> None:
        check_coordinates({"loc": loc, "cov": cov}, square="cov")
        loc = None if loc is None else as_array("loc", loc, boolean=False)
        cov = None if cov is None else as_array("cov", cov, boolean=False)
        if loc is not None and loc.ndim > 1:
            raise ValueError(f"loc has shape {loc.shape}; it needs () or (d,)")
        if cov is not None and (cov.ndim != 2 or cov.shape[0] != cov.shape[1]):
            raise ValueError(f"cov has shape {cov.shape}; it needs (d, d)")
        super().__init__(loc=loc, cov=cov)
        if not is_traced(self):
            with np.errstate(all="ignore"):
                raise_first(jax.tree.map(lambda a: np.asarray(a, float), self)._checks(), "entry")

    def _checks(self) -> Iterator[Check]:
        if self.loc is not None:
            yield finite("loc", self.loc)
        if self.cov is not None:
            yield from covariance_checks(self.cov)

    def _estimate(self, data: Data, init: Any, tol: Array, solver: Any) -> Estimate:
        if not isinstance(data, MultivariateNormalData):
            raise ValueError(
                f"family: MultivariateNormal needs MultivariateNormalData, not "
                f"{type(data).__name__}; use families.Normal()"
            )
        size = data.x.shape[1]
        for name, value in self._shown().items():
            if value is not None and set(value.shape) - {size}:
                raise ValueError(f"{name} has shape {value.shape}, for data in {size} dimensions")
        if init is not None:
            if not isinstance(init, dist.MultivariateNormal):
                raise ValueError(f"init must be a prior of MultivariateNormal, not {init!r}")
            as_vector_prior(init, size, "init")
        return super()._estimate(data, init, tol, solver)

    def _initial(self, init: Any) -> Tree:
        return init

    def _terms(self, model: Data, centre: Array, frame: Array, _: Array) -> "_NormalTerms":
        return _NormalTerms._unchecked(model, self.loc, self.cov, centre, frame)

    def _objective(self, data: Data, context: Tree) -> tuple[Terms, Rows]:
        return self._terms(data._model(), *context), data._rows()

    def _setup(
        self, data: Data, rows: Rows, summary: DataSummary, init: Tree, solver: Solver
    ) -> Setup:
        model = data._model()
        sample = draw_sample(model, rows, summary.total_weight)
        centre, spread, observed = _moments(model, rows, sample)
        if self.loc is not None:
            spread += (centre - self.loc) * (centre - self.loc)[:, None]
        inverse, size = whitener(spread), len(centre)
        context = centre, spread @ inverse.T, observed
        terms = self._terms(model, *context)
        scales = _START_SCALES if self.cov is None else _START_SCALES[:1]
        starts = xp.stack([terms.packed(xp.zeros(size), scale * xp.eye(size)) for scale in scales])
        checks = list(self._checks())
        if init is not None:
            checks += [check._replace(argument="init") for check in init._checks()]
            variances, axes = xp.linalg.eigh(xp.nan_to_num(inverse @ init.cov @ inverse.T))
            root = axes * xp.sqrt(xp.maximum(variances, 0.0)) @ axes.T
            init = terms.packed(inverse @ (init.loc - centre), root)
        objective = Objective(terms, rows, summary.total_weight)
        exact = rows.size <= 2 * SAMPLE_SIZE
        few = Reduced(rows if exact else pad_like(sample, rows, terms.width), exact)
        return Setup(terms, context, objective, few, Starts(starts[:, None], 2), init, checks)

    def _diagnostics(self, setup: Setup, maximum: Maximum, summary: DataSummary) -> Diagnostics:
        terms = setup.terms
        assert isinstance(terms, _NormalTerms)
        offset, root = terms.unpacked(maximum.coordinates)
        # Taking every root positive keeps the map to the covariance invertible.
        spreads, axes = xp.linalg.eigh(xp.nan_to_num(root))
        kept = abs(spreads) > _COLLAPSED
        coordinates = terms.packed(offset, axes * (abs(spreads) * kept) @ axes.T + 0 * root)
        free = xp.asarray([self.loc is None, self.cov is None])
        boundary = free & xp.stack([xp.asarray(False), ~kept.all()]) & xp.isfinite(maximum.at.value)
        unidentified = free & ~setup.context[2].all()
        alone = free.all() & summary.single
        status = xp.where(alone, Status.SINGLE_UNIT, Status.OK)
        return Diagnostics(
            coordinates,
            xp.ones(len(coordinates), bool),
            Flags(names=_NAMES, mask=boundary),
            Flags(names=_NAMES, mask=unidentified),
            xp.where(unidentified.any(), Status.UNIDENTIFIED, status),
        )


def _add_moments(shared: Tree, totals: Tree, block: Rows) -> tuple[Tree, None]:
    model, origin, noise = shared
    columns, weights = model._screened(block)
    trust = 1 / (1 + (model._errors(*columns) / noise) ** 2)
    offsets = jnp.where(trust > 0, columns[0] - origin, 0.0)
    scaled = jnp.sqrt(trust) * offsets
    sums = weights @ trust, weights @ (trust * offsets), (scaled.T * weights) @ scaled
    return _added(totals, sums), None


def _added(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(lambda x, y: x + y, a, b)


def _moments(model: Any, rows: Rows, sample: Rows) -> tuple[Array, Array, Array]:
    """A centre and a definite spread in which noisy units count less; and what is observed."""
    origin, noise = typical(model, sample)
    size = len(origin)
    zero = xp.zeros(size), xp.zeros(size), xp.zeros((size, size))
    total, first, second = fold_units(
        _add_moments, (model, origin, noise), zero, rows, merge=_added, width=size**2, keep=False
    )[0]
    count = xp.where(total > 0, total, 1.0)
    spread = second / xp.sqrt(count * count[:, None])
    floor = noise * noise + 1e-13 * xp.diagonal(spread)
    return origin + first / count, spread + xp.diag(floor), total > 0


class _NormalTerms(Terms):
    """loc = centre + frame · offset, and cov = frame · root² · frameᵀ with `root` symmetric.

    A singular optimum is then an ordinary stationary point, whichever direction has collapsed.
    """

    generic = False
    model: Data
    loc: Array | None
    cov: Array | None
    centre: Array
    frame: Array

    @property
    def width(self) -> int:  # type: ignore[override]
        return len(self.centre) ** 2

    def packed(self, offset: Array, root: Array) -> Array:
        lower = root[np.tril_indices(len(offset))]
        parts = offset if self.loc is None else offset[:0], lower if self.cov is None else lower[:0]
        return xp.concatenate(parts)

    def unpacked(self, coordinates: Array) -> tuple[Array, Array]:
        size = len(self.centre)
        offset = coordinates[:size] if self.loc is None else xp.zeros(size)
        if self.cov is not None:
            return offset, xp.zeros((size, size))
        place = np.zeros((size, size), int)
        place[np.tril_indices(size)] = np.arange(-size * (size + 1) // 2, 0) + len(coordinates)
        return offset, coordinates[np.maximum(place, place.T)]

    def prior(self, coordinates: Array) -> dist.MultivariateNormal:
        offset, root = self.unpacked(coordinates)
        loc = self.centre + self.frame @ offset if self.loc is None else self.loc + offset
        cov = symmetrised(gram(root @ self.frame.T)) if self.cov is None else self.cov
        return dist.MultivariateNormal._unchecked(loc, cov)

    def results(self, coordinates: Array) -> Tree:
        prior = self.prior(coordinates)
        return prior, {"loc": prior.loc, "cov": prior.cov}

    def by_unit(self, coordinates: Array, block: Rows) -> tuple[Array, Array]:
        columns, weights = self.model._screened(block)
        marginal = Convolved.of(self.prior(coordinates), self.model, *columns)
        return weights, (marginal.log_kernel + self.model._log_peak(*columns))[None]

    def derivatives(self, coordinates: Array, block: Rows, order: int) -> Tree:
        """From the expansion in loc and cov, which costs one product in place of d² tangents."""
        columns, weights = self.model._screened(block)
        at, size = self.prior(coordinates), len(self.centre)
        marginal = Convolved.of(at, self.model, *columns)
        logs = marginal.log_kernel + self.model._log_peak(*columns)
        pull = applied(marginal.whitener.swapaxes(-1, -2), marginal.residual)
        precision = gram(marginal.whitener).reshape(block.size, -1)
        outer = (pull[:, None] * pull[..., None]).reshape(block.size, -1)
        total, by_loc = jnp.where(weights > 0, logs, 0.0) @ weights, weights @ pull
        by_cov = weights @ (outer - precision) / 2
        weighted = precision.T * weights
        loc_loc = (weights @ precision).reshape(size, size)
        loc_cov = (weighted @ pull).reshape((size,) * 3)
        cov_cov = (weighted @ (precision / 2 - outer)).reshape((size,) * 4)

        def near(coordinates: Array) -> Array:
            moved = self.prior(coordinates)
            loc, cov = moved.loc - at.loc, moved.cov - at.cov
            value = total + by_loc @ loc + by_cov @ cov.ravel()
            if order == 2:
                value -= loc @ loc_loc @ loc / 2 + jnp.einsum("abc,bc->a", loc_cov, cov) @ loc
                value += (jnp.einsum("abcd,bc->ad", cov_cov, cov) * cov).sum() / 2
            return value[None]

        return expanded(near, coordinates, order)
