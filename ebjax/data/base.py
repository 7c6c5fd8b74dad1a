"""What every sampling model shares: columns, weights, missing values and checks."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import (
    Check,
    as_column,
    as_count,
    as_table,
    made_whole,
    raise_first,
    resolution,
    rows_from,
)
from .._numerics.backend import constant, is_eager, is_traced, where, xp
from .._numerics.broadcasting import over_components
from .._numerics.columns import derived, is_mapped, stretches
from .._numerics.devices import on_host, to_host, with_automatic_axes
from .._numerics.labels import shared_labels
from .._numerics.pytree import Array, Record
from .._numerics.staging import branch, float64_scope
from .._passes.threads import is_repeated
from .._passes.units import Rows
from ..dist.conjugate import CONJUGATES, Conjugate

Missing = Literal["raise", "omit"]
LEAVE_OUT = "weight 0 leaves the row out of the fit"
# No normal unit among 1e20 is this many standard errors away; and the log kernel there.
FAR_SDS = 10.0
FAR_LOG_KERNEL = -(FAR_SDS**2) / 2
_CHECKED_ROWS = 2**15


class Display(NamedTuple):
    """How plots show a sampling model, whose second column sets a unit's precision.

    - `label`: the name of a unit's own estimate of θ.
    - `estimate(*columns)`: that estimate, from NumPy arrays.
    - `draw(generator, theta, *other columns)`: a new first column, from a NumPy generator.
    - `counts`: whether the first column holds whole numbers.
    - `log`: whether estimates go on a log axis.
    """

    label: str
    estimate: Callable[..., Array]
    draw: Callable[..., Array]
    counts: bool = False
    log: bool = False


class Data(Record):
    """Observations of N units.

    Every subclass also takes:

    - `weights`: how many units each row stands for (frequencies, never precisions). A row of
      weight 0 is left out of a fit and still gets its posterior.
    - `covariates`: an N by p array or data frame, for families that use it.
    - `missing`: "raise", or "omit" to leave rows with NaN, None, NA or a mask out of a fit. A
      row without its observation keeps its place: its posterior is the prior, its log marginal 0.

    Arguments are matched by position, and row labels that contradict that are an error.

    The underscored methods define a model. They take one unit's `*row` and ignore the columns of
    `self`, so that compiled code depends on `_model()` alone.

    >>> import ebjax as eb
    >>> data = eb.NormalData([1, None, 4], weights=[2, 1, 1], missing="omit")
    >>> print(len(data), eb.fit(data, eb.families.Normal()).units)
    3 3.0
    """

    _static: ClassVar[tuple[str, ...]] = ("names", "covariate_names", "missing")
    names: tuple[str, ...]
    columns: tuple[Array, ...]
    weights: Array | None
    covariates: Array | None
    covariate_names: tuple[str, ...] | None
    missing: Missing
    _kept: Array | None  # in a fit, 0 for the rows that `examined` leaves out

    # The values that θ can take.
    _domain: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    # The columns that hold whole numbers.
    _counts: ClassVar[tuple[str, ...]] = ()
    # The θ against which `summary` gives sign rates by default.
    _null: ClassVar[float | None] = None
    _display: ClassVar[Display | None] = None
    # The class whose likelihood this one has. Closed forms belong to that class alone.
    _likelihood: ClassVar[type]
    # Whether the likelihood is known to be smooth, with one peak.
    _regular: ClassVar[bool] = False
    # The relative spacing of the floats in which the first column was given.
    _resolution: ClassVar[float] = 0.0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()

        def depth(name: str) -> int:
            """How many classes up it is defined."""
            return next((i for i, base in enumerate(cls.__mro__) if name in vars(base)), 2**30)

        derived_forms = "_log_kernels", "_log_kernel_parts"
        cls._likelihood = cls.__mro__[min(map(depth, ("_log_kernel", "_log_peak", *derived_forms)))]
        # What was written for a likelihood that has been replaced no longer holds.
        for name in derived_forms:
            if depth(name) > depth("_log_kernel"):
                setattr(cls, name, getattr(Data, name))
        for name in "_display", "_standardised":
            if depth(name) > cls.__mro__.index(cls._likelihood):
                setattr(cls, name, getattr(Data, name))
        cls._regular = depth("_locate") <= depth("_log_kernel")

    def __init__(
        self,
        columns: dict[str, Any],
        weights: Any,
        covariates: Any,
        missing: Missing,
        **fields: Any,
    ) -> None:
        if missing not in ("raise", "omit"):
            raise ValueError(f"missing must be 'raise' or 'omit', not {missing!r}")
        fields["_labels"] = shared_labels(
            self._by_unit(columns) | {"weights": weights, "covariates": covariates}
        )
        fields["_resolution"] = resolution(next(iter(columns.values())))
        columns = self._converted(columns)
        weights = None if weights is None else as_column("weights", weights)
        table, labels = (None, None) if covariates is None else as_table("covariates", covariates)
        self._check_shapes(columns if weights is None else columns | {"weights": weights})
        super().__init__(
            names=tuple(columns),
            columns=tuple(columns.values()),
            weights=weights,
            covariates=table,
            covariate_names=labels,
            missing=missing,
            _kept=None,
            **fields,
        )
        if table is not None and len(table) != len(self):
            raise ValueError(f"covariates has shape {table.shape}; it needs ({len(self)}, p)")
        if not is_traced(self):
            self._raise_for_bad_rows(fitting=False)

    def _by_unit(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Those of the given columns whose row labels are those of units."""
        return columns

    def _converted(self, columns: dict[str, Any]) -> dict[str, Array]:
        """Only the observation, which comes first, may be boolean."""
        arrays = {
            name: as_column(name, values, boolean=index == 0)
            for index, (name, values) in enumerate(columns.items())
        }
        kinds = {n: getattr(getattr(columns[n], "dtype", None), "kind", "f") for n in self._counts}
        return arrays | {n: made_whole(arrays[n]) for n, kind in kinds.items() if kind not in "biu"}

    def _check_shapes(self, arrays: dict[str, Array]) -> None:
        (first, leading), *others = arrays.items()
        for name, array in others:
            if array.shape not in ((), leading.shape):
                raise ValueError(
                    f"{first} has shape {leading.shape} and {name} has shape {array.shape}; "
                    f"each needs shape (N,), or {name} can be one number"
                )
        if leading.ndim != 1:
            raise ValueError(f"{first} has shape {leading.shape}; it needs (N,), one value a unit")

    def __len__(self) -> int:
        return self.columns[0].shape[0]

    def batches(self, rows: int = 2**20) -> Iterator[Self]:
        """The data in order, as in-memory data of at most `rows` rows each.

        >>> import ebjax as eb
        >>> [len(batch) for batch in eb.NormalData([1, 2, 3, 4, 5]).batches(2)]
        [2, 2, 1]
        """
        rows = as_count("rows", rows, 1)
        for _, part in stretches((self.columns, self.weights, self.covariates), len(self), rows):
            columns, weights, covariates = jax.tree.map(_in_memory, part)
            yield self._replace(columns=columns, weights=weights, covariates=covariates)

    def _take(self, rows: Any) -> Self:
        """These rows alone. Only columns have one entry a unit; other arrays are the model's."""
        own = {name: getattr(self, name) for name in ("columns", "weights", "covariates")}
        return self._replace(**jax.tree.map(lambda a: a[rows] if a.ndim else a, own))

    def _shown(self) -> dict[str, Any]:
        optional = {"weights": self.weights, "covariates": self.covariates}
        shown = dict(zip(self.names, self.columns, strict=True))
        shown |= {name: value for name, value in optional.items() if value is not None}
        return shown | ({"missing": "omit"} if self.missing == "omit" else {})

    # The model.

    def _is(self, *kinds: type) -> bool:
        """Whether the likelihood is that of one of these classes, which a subclass's may not be."""
        return self._likelihood in kinds

    def _joined_with(self, other: Self) -> Self | None:
        """The model of two batches together, or None if theirs differ."""
        return self if self == other else None

    def _checks(self, *row: Array) -> Iterator[Check]:
        """Faults that make a row invalid. A NaN fails none. Runs on NumPy and JAX arrays."""
        yield from ()

    def _fit_checks(self, *row: Array) -> Iterator[Check]:
        """Faults that keep a valid row out of a fit."""
        yield from ()

    def _informative(self, *row: Array) -> Array:
        """False where the likelihood is flat in θ."""
        return True

    def _exact(self, *row: Array) -> Array:
        """Whether the first column is θ itself."""
        return False

    def _errors(self, *row: Array) -> Array:
        """The standard errors of the first column, for a model in which that estimates θ."""
        raise NotImplementedError

    @property
    def _has_errors(self) -> bool:
        return type(self)._errors is not Data._errors

    def _spread(self, *row: Array) -> tuple[Array, Array] | None:
        """The column that cannot be fitted at 0, and a ratio to its usual size.

        Under that ratio, an entry is rounding error. Runs on NumPy and JAX arrays.
        """
        return None

    def _shows_spread(self, finest: Array) -> Array:
        """Whether units with this least standard error can tell priors of one mean apart."""
        return True

    def _stand_in(self, column: Array) -> Array:
        """A harmless value for one row of this column."""
        return 1.0

    def _log_kernel(self, theta: Array, *row: Array) -> Array:
        """The log-likelihood less `_log_peak`."""
        raise NotImplementedError

    def _to_scale(self, theta: Array) -> Array:
        """θ on the scale of `ScaledData`, or as it is."""
        return theta

    def _from_scale(self, position: Array) -> Array:
        return position

    def _log_kernels(self, atoms: Array, *row: Array) -> Array:
        return over_components(lambda theta: self._log_kernel(theta, *row), atoms)

    def _log_peak(self, *row: Array) -> Array:
        """The largest log-likelihood over θ where that is known, or else 0."""
        return xp.zeros(())

    def _log_kernel_parts(self, theta: Array, hull: Array, *row: Array) -> tuple[Array, Array]:
        """`_log_kernel` as a part in θ and a constant, for θ in the interval `hull`.

        A model overrides this to keep the first part accurate for a unit far outside `hull`.
        """
        return self._log_kernel(theta, *row), xp.zeros(())

    def _standardised(self, loc: Array, scale: Array, *row: Array) -> tuple[Array, Array, Array]:
        """The first two columns as data about (θ − loc) / scale, and the log of the Jacobian.

        That is the row's log density less the new row's. `loc` is 0 unless θ can be negative.
        """
        raise NotImplementedError

    def _outside_domain(self, name: str) -> str:
        low, high = self._domain
        return (
            f"the support of {name} goes outside [{low}, {high}], which {type(self).__name__} needs"
        )

    def _check_support(self, family: Any, low: float = -math.inf, high: float = math.inf) -> None:
        if low < self._domain[0] or high > self._domain[1]:
            raise ValueError(f"family: {self._outside_domain(type(family).__name__)}")

    def _unsuitable(self, theta: Array, argument: str) -> Check:
        low, high = self._domain
        cause = f"is not a finite value in [{low}, {high}], which {type(self).__name__} needs"
        return Check(~((theta >= low) & (theta <= high) & (abs(theta) < math.inf)), argument, cause)

    def _conjugate(self) -> Conjugate | None:
        """The components of a smooth prior on θ's range, if there are any."""
        return next((kind for kind in CONJUGATES.values() if kind.domain == self._domain), None)

    # The model's view of the rows.

    def _model(self) -> Self:
        by_row = "columns", "weights", "covariates", "covariate_names", "_kept"
        return self._replace(**dict.fromkeys(by_row))

    def _rows(self) -> Rows:
        """Full-length columns. A row with an invalid covariate gets an invalid weight."""

        def full(array: Array) -> Array:
            return array if np.ndim(array) else xp.broadcast_to(xp.asarray(array), len(self))

        weights = full(1.0 if self.weights is None else self.weights)
        if self.covariates is not None:
            weights = derived(self._unless_invalid, weights.shape, weights, self.covariates)
        if self._kept is not None:
            weights = derived(operator.mul, weights.shape, weights, self._kept)
        return Rows(tuple(map(full, self.columns)), weights)

    def _unless_invalid(self, weights: Array, covariates: Array) -> Array:
        on_device = isinstance(covariates, jax.Array) or isinstance(weights, jax.Array)
        if not on_device and np.isfinite(covariates.sum()):
            return weights
        if on_device and is_repeated(weights):
            weights = weights[0]
        invalid = self._invalid_covariates(covariates).any(axis=1)
        return (jnp if on_device else np).where(invalid, -1.0, weights)

    def _invalid_covariates(self, covariates: Array) -> Array:
        size = abs(covariates)
        return size == math.inf if self.missing == "omit" else ~(size < math.inf)

    def _observed(self, *row: Array) -> Array:
        """Whether the row says anything about its θ. Runs on NumPy and JAX arrays."""
        return ~_any(map(_is_nan, row)) & self._informative(*row)

    def _row_checks(self, rows: Rows, *, fitting: bool) -> Iterator[Check]:
        columns, weights = rows
        if self.missing == "raise":
            for name, column in zip([*self.names, "weights"], [*columns, weights], strict=True):
                yield Check(_is_nan(column), name, "is missing; missing='omit' leaves it out")
        yield Check((weights < 0) | (weights == math.inf), "weights", "is negative or infinite")
        present = ~_any(map(_is_nan, columns)) if self.missing == "omit" else True
        named = dict(zip(self.names, columns, strict=True))
        for check in self._checks(*columns):
            yield check._replace(failed=check.failed & present, values=named.get(check.argument))
        if fitting:
            for check in self._fit_checks(*columns):
                yield check._replace(failed=check.failed & present & (weights > 0))

    def _invalid(self, rows: Rows, *, fitting: bool) -> Array:
        return _any(check.failed for check in self._row_checks(rows, fitting=fitting))

    def _raise_for_bad_rows(self, *, fitting: bool) -> None:
        arrays: Any = (
            Rows(self.columns, np.ones(()) if self.weights is None else self.weights),
            self.covariates,
        )
        if not all(map(on_host, jax.tree.leaves(arrays))):
            with jax.core.eval_context(), float64_scope(), jax.set_mesh(None):
                arrays = jax.tree.map(
                    lambda a: to_host(a) if on_host(a) else with_automatic_axes(a), arrays
                )
                if not _any_invalid(self._model(), *arrays, fitting=fitting):
                    return
        with jax.core.eval_context():
            arrays = jax.tree.map(lambda a: to_host(a) if isinstance(a, jax.Array) else a, arrays)
        # Stretches that stay in cache are quicker, and so are contiguous columns.
        for start, part in stretches(arrays, max(len(self), 1), _CHECKED_ROWS):
            rows, covariates = jax.tree.map(lambda array: np.asarray(array, np.float64, "F"), part)
            with np.errstate(invalid="ignore"), rows_from(start):
                raise_first(self._covariate_checks(covariates))
                raise_first(self._row_checks(rows, fitting=fitting))

    def _covariate_checks(self, covariates: Array | None) -> Iterator[Check]:
        if covariates is None:
            return
        bad = self._invalid_covariates(covariates)
        for index, name in enumerate(self.covariate_names or ()):
            yield Check(bad[:, index], f"covariates column {name!r}", "is missing or infinite")
        if not self.covariate_names:
            yield Check(bad, "covariates", "is missing or infinite")

    def _screened(self, block: Rows) -> Rows:
        """The block with missing and uninformative rows made weightless and harmless.

        Masking a result is not enough, since a NaN behind the mask still reaches gradients. So
        these rows borrow the values of a usable row.
        """
        columns, weights = block
        usable = (weights > 0) & self._observed(*columns)
        if is_eager() and usable.all():
            return block
        donor = branch(usable[0], lambda: xp.zeros((), int), lambda: xp.argmax(usable))

        def replace(column: Array) -> Array:
            borrowed = constant(column[donor])
            stand_in = where(usable[donor], borrowed, self._stand_in(column))
            return where(usable.reshape(-1, *[1] * (column.ndim - 1)), column, stand_in)

        return Rows(tuple(map(replace, columns)), where(usable, weights, 0.0))


class ScaledData(Data):
    """A model with a scale for θ on which its likelihood has a near constant width."""

    def _locate(self, *row: Array) -> tuple[Array, Array]:
        """The unit's own estimate of θ and its standard error, on that scale."""
        raise NotImplementedError

    def _kind(self, *row: Array) -> Array:
        """A whole number below 256 that sets apart rows which differ in a third column."""
        return 0

    def _slope(self, theta: Array) -> Array:
        """The derivative of θ by its position on that scale."""
        return 1.0


def check_data(data: Any) -> None:
    if not isinstance(data, Data):
        raise ValueError(f"data must be NormalData(x, se) or the like, not {type(data).__name__}")


def count_checks(counts: Array, name: str) -> Iterator[Check]:
    yield Check((counts < 0) | (counts == math.inf), name, "is negative or infinite")
    yield Check((counts != counts.round()) & (counts == counts), name, "is not a whole number")


def _is_nan(column: Array) -> Array:
    nan = column != column
    return nan.any(axis=tuple(range(1, nan.ndim))) if nan.ndim > 1 else nan


def _in_memory(array: Array) -> Array:
    return np.array(array, np.float64) if is_mapped(array) else array


def _any(masks: Any) -> Array:
    return functools.reduce(operator.or_, masks)


@functools.partial(jax.jit, static_argnames="fitting")
def _any_invalid(model: Data, rows: Rows, covariates: Array | None, *, fitting: bool) -> Array:
    rows = jax.tree.map(lambda array: array.astype(jnp.float64), rows)
    checks = *model._covariate_checks(covariates), *model._row_checks(rows, fitting=fitting)
    return _any(jnp.any(check.failed) for check in checks)
