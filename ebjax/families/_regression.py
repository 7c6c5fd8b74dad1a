"""The likelihood of a parametric family whose parameters vary from unit to unit."""

import itertools
from typing import Any

from .._numerics.backend import where, xp
from .._numerics.broadcasting import over_units
from .._numerics.derivatives import expanded
from .._numerics.pytree import Array, Tree
from .._passes.units import Rows
from ..bayes.update import log_marginal
from ..dist import Distribution
from ..dist.conditional import Coefficients, Conditional, Rule
from ._terms import ParametricTerms, Values, stacked
from .linear import Design


class LinearRule(Rule):
    family: Any  # without its values
    values: Values  # as users read them

    def __call__(self, covariates: Array) -> Distribution:
        inner = {}
        for name, value in self.values.items():
            link = self.family._links[name]()
            if isinstance(value, Coefficients):
                inner[name] = link.from_natural(value._at(covariates))
            else:
                inner[name] = link.from_public(xp.asarray(value))
        return self.family._prior(**inner)

    def _shown(self) -> dict[str, Any]:
        return {"family": type(self.family).__name__} | self.values


class RegressionTerms(ParametricTerms):
    """Each free parameter has a predictor: one coordinate, or a design times several.

    Rows are the data's columns, the covariates or None, and fixed values that vary by unit.
    """

    generic = False
    designs: dict[str, Design]
    frame: Conditional | None  # the fitted prior, without its rule
    varying: Values  # for `results`; passes take them from their rows

    def sizes(self) -> dict[str, int]:
        designs = self.designs
        return {n: 1 + len(designs[n].columns) if n in designs else 1 for n in self.family._free()}

    def parts(self, coordinates: Array) -> Values:
        ends = itertools.pairwise([0, *itertools.accumulate(self.sizes().values())])
        return {name: coordinates[a:b] for name, (a, b) in zip(self.sizes(), ends, strict=True)}

    def nearest_boundary(self, coordinates: Array) -> Array:
        own = [
            xp.nan * part if name in self.designs else self.links[name].nearest_boundary(part)
            for name, part in self.parts(coordinates).items()
        ]
        return xp.concatenate([xp.zeros(0), *own])

    def coordinates(self, values: Values) -> Array:
        own = []
        shape = xp.broadcast_shapes(
            *(xp.shape(v) for v in values.values() if not isinstance(v, Coefficients))
        )
        for name, size in self.sizes().items():
            link, value, slopes = self.links[name], values[name], xp.zeros(size - 1)
            if isinstance(value, Coefficients):
                design = self.designs.get(name)
                if design is None or design.columns != value.columns:
                    raise ValueError(
                        f"init: its {name} depends on other covariates than this fit's"
                    )
                level = value.level + (design.centre - value.centre) @ value.slopes
                first = (level - link.natural(0.0)) / link.stretch
                slopes = xp.linalg.solve(design.whitening, value.slopes) / link.stretch
            else:
                first = (link.predictor if name in self.designs else link.coordinate)(
                    xp.asarray(value)
                )
            own += [
                xp.broadcast_to(first, shape)[..., None],
                xp.broadcast_to(slopes, (*shape, size - 1)),
            ]
        return xp.concatenate([xp.zeros((*shape, 0)), *own], axis=-1)

    def units(self, block: Rows) -> tuple[Tree, Array, Values, Values]:
        """The screened columns and weights, each free parameter's design, and the fixed values."""
        (columns, covariates, varying), weights = block
        columns, weights = self.model._screened(Rows(columns, weights))
        counted = weights > 0
        if self.frame is not None:
            covariates = where(counted[:, None], covariates, self.frame.centre)
        ones = xp.ones((len(weights), 1))
        designs = {
            n: self.designs[n].matrix(covariates) if n in self.designs else ones
            for n in self.sizes()
        }
        return (
            columns,
            weights,
            designs,
            {n: where(counted, v, 0.5) for n, v in varying.items()},
        )

    def predictors(self, coordinates: Array, designs: Values, rows: int) -> Array:
        own = [designs[name] @ part for name, part in self.parts(coordinates).items()]
        return stacked(own, (rows,))

    def unit_values(self, predictors: Array, varying: Values) -> Values:
        given = self.family._given() | varying
        inner = {name: self.links[name].from_public(value) for name, value in given.items()}
        for name, predictor in zip(self.sizes(), predictors, strict=True):
            link = self.links[name]
            linear = name in self.designs
            inner[name] = (
                link.from_natural(link.natural(predictor)) if linear else link.inner(predictor)
            )
        return inner

    def _log_marginal(self, _: None, predictors: Array, varying: Values, row: Tree) -> Array:
        law = self.family._law(**self.unit_values(predictors, varying))
        return log_marginal(law, self.model, *row)

    def by_unit(self, coordinates: Array, block: Rows) -> tuple[Array, Array]:
        columns, weights, designs, varying = self.units(block)
        predictors = self.predictors(coordinates, designs, len(weights))
        return weights, over_units(self._log_marginal, None, predictors, varying, columns)[None]

    def derivatives(self, coordinates: Array, block: Rows, order: int) -> Tree:
        """Autodiff in each unit's few predictors, then products with the designs."""
        if not len(coordinates):
            return super().derivatives(coordinates, block, order)
        columns, weights, designs, varying = self.units(block)

        def of_unit(_: None, predictors: Array, *unit: Tree) -> Tree:
            return expanded(lambda at: self._log_marginal(None, at, *unit), predictors, order)

        predictors = self.predictors(coordinates, designs, len(weights))
        each = over_units(of_unit, None, predictors, varying, columns, axis=-1)
        # Ending on a division keeps XLA from recomputing these for each column of a design.
        one = where(weights > 0, 1.0, 2.0)
        value, slopes, *bends = (where(weights > 0, part, 0.0) * weights / one for part in each)
        matrices = list(enumerate(designs.values()))
        sums = [value @ xp.ones_like(value), xp.concatenate([slopes[i] @ a for i, a in matrices])]
        for bend in bends:
            lower = {(i, j): (b.T * bend[i, j]) @ a for i, a in matrices for j, b in matrices[i:]}
            blocks = [
                [lower[i, j].T if i <= j else lower[j, i] for j, _ in matrices] for i, _ in matrices
            ]
            sums.append(xp.block(blocks))
        return tuple(total[None] for total in sums)

    def precisions(self, coordinates: Array, block: Rows) -> tuple[Array, Array, Array]:
        columns, weights, designs, varying = self.units(block)
        predictors = self.predictors(coordinates, designs, len(weights))
        scale = over_units(
            lambda _, *own: self.unit_values(*own)["scale"], None, predictors, varying
        )
        return weights, self.precision(columns[1], scale), designs.get("loc")

    def results(self, coordinates: Array) -> Tree:
        values = self.family._given() | self.varying
        for name, part in self.parts(coordinates).items():
            link = self.links[name]
            if (design := self.designs.get(name)) is None:
                values[name] = link.to_public(link.inner(part[0]))
            else:
                slopes = link.stretch * design.whitening @ part[1:]
                fields = design.names, design.columns, link.natural(part[0]), slopes, design.centre
                values[name] = Coefficients._unchecked(*fields)
        rule = LinearRule._unchecked(self.family._replace(**dict.fromkeys(values)), values)
        return rule(None) if self.frame is None else self.frame._replace(rule=rule), values
