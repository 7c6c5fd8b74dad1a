"""The likelihood of a parametric family whose parameters are the same for every unit."""

from typing import Any

from .._numerics.backend import is_eager, xp
from .._numerics.derivatives import expanded
from .._numerics.pytree import Array, Tree
from .._passes.units import Rows
from .._reduction.subsample import sample_limit
from ..bayes.update import is_portable
from ..dist.law import Law
from ..solvers.smooth.objective import Terms
from ._links import Link
from ._smooth import Marginal

Values = dict[str, Tree]


class ParametricTerms(Marginal):
    family: Any
    links: dict[str, Link]

    @property
    def _portable(self) -> bool:
        return self.family._portable and is_portable(self.model, self.family._component)

    @property
    def usual_rows(self) -> int:  # type: ignore[override]
        return sample_limit(cheap=self.width == 1)

    def sizes(self) -> dict[str, int]:
        """The number of coordinates of each free parameter."""
        return dict.fromkeys(self.family._free(), 1)

    def parts(self, coordinates: Array) -> Values:
        return {name: coordinates[i : i + 1] for i, name in enumerate(self.family._free())}

    def inner(self, coordinates: Array) -> Values:
        given = self.family._given()
        values = {name: self.links[name].from_public(value) for name, value in given.items()}
        free = zip(self.family._free(), coordinates, strict=True)
        return values | {name: self.links[name].inner(coordinate) for name, coordinate in free}

    def law(self, coordinates: Array) -> Law:
        return self.family._law(**self.inner(coordinates))

    def sums_at(self, candidates: Array, block: Rows) -> Array:
        """Each of these laws' components has numbers for fields, so candidates broadcast."""
        if is_eager() and type(self) is ParametricTerms and candidates.size:
            return self.sums(candidates.T, block).T
        return super().sums_at(candidates, block)

    def coordinates(self, values: Values) -> Array:
        """From parameters as users give them, along a new last axis."""
        free = self.family._free()
        shape = xp.broadcast_shapes(*map(xp.shape, values.values()))
        own = [self.links[name].coordinate(xp.asarray(values[name])) for name in free]
        return stacked([xp.broadcast_to(coordinate, shape) for coordinate in own], shape)

    def nearest_boundary(self, coordinates: Array) -> Array:
        free = zip(self.family._free(), coordinates, strict=True)
        return stacked([self.links[name].nearest_boundary(at) for name, at in free])

    def precision(self, se: Array, scale: Array) -> Array:
        unit = self.links["scale"].unit
        return 1 / ((se / unit) ** 2 + (scale / unit) ** 2)

    def precisions(self, coordinates: Array, block: Rows) -> tuple[Array, Array, Array]:
        """For a normal prior and data: weights, relative precisions, and the design of `loc`."""
        (_, se), weights = self.model._screened(block)
        return weights, self.precision(se, self.inner(coordinates)["scale"]), xp.ones((len(se), 1))

    def results(self, coordinates: Array) -> Tree:
        inner = self.inner(coordinates)
        values = {name: self.links[name].to_public(inner[name]) for name in self.family._free()}
        return self.family._prior(**inner), values | self.family._given()


class Restricted(Terms):
    """A normal prior's log-likelihood with the coefficients of `loc` integrated out."""

    finished, generic = True, False
    inner: ParametricTerms

    # A determinant of several rows is left to JAX.
    _portable = property(lambda self: self.inner._portable and self.count == 2)

    @property
    def count(self) -> int:  # type: ignore[override]
        return 1 + self.inner.sizes()["loc"] ** 2

    def by_unit(self, coordinates: Array, block: Rows) -> tuple[Array, Array]:
        return self.inner.by_unit(coordinates, block)

    def _information(self, coordinates: Array, block: Rows) -> Array:
        weights, precision, design = self.inner.precisions(coordinates, block)
        return ((design.T * (weights * precision)) @ design).ravel()

    def sums(self, coordinates: Array, block: Rows) -> Array:
        return xp.append(self.inner.sums(coordinates, block), self._information(coordinates, block))

    def derivatives(self, coordinates: Array, block: Rows, order: int) -> Tree:
        """The information is constant in the coefficients of `loc`, which come first."""
        size = self.inner.sizes()["loc"]
        information = expanded(
            lambda rest: self._information(xp.concatenate([coordinates[:size], rest]), block),
            coordinates[size:],
            order,
        )
        pairs = zip(self.inner.derivatives(coordinates, block, order), information, strict=True)
        return tuple(
            xp.concatenate([own, xp.pad(part, [(0, 0), *[(size, 0)] * (part.ndim - 1)])])
            for own, part in pairs
        )

    def finish(self, coordinates: Array, sums: Array) -> Array:
        size = self.inner.sizes()["loc"]
        if size == 1:
            return sums[0] - xp.log(sums[1]) / 2
        return sums[0] - xp.log(xp.diagonal(xp.linalg.cholesky(sums[1:].reshape(size, size)))).sum()

    def nearest_boundary(self, coordinates: Array) -> Array:
        return self.inner.nearest_boundary(coordinates)

    def results(self, coordinates: Array) -> Tree:
        return self.inner.results(coordinates)


def stacked(arrays: list[Array], shape: tuple[int, ...] = ()) -> Array:
    return xp.stack(arrays, axis=-1) if arrays else xp.zeros((*shape, 0))
