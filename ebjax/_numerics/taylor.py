"""Forward derivatives on NumPy, to second order in a few variables, by one chain rule."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .pytree import Array

# The derivatives by variable (i,), and by variables (i, j) with i <= j. An absent one is 0.
Derivatives = dict[tuple[int, ...], Array]


class Taylor(np.lib.mixins.NDArrayOperatorsMixin):
    """An array with its derivatives up to `order`, each of which broadcasts to its shape."""

    def __init__(self, value: Array, derivatives: Derivatives, order: int) -> None:
        self.value, self.derivatives, self.order = np.asarray(value), derivatives, order
        self.shape, self.ndim = self.value.shape, self.value.ndim

    @classmethod
    def variables(cls, values: Array, order: int) -> "Taylor":
        """One variable for each index of the first axis."""
        unit = np.eye(len(values)).reshape(len(values), len(values), *[1] * (values.ndim - 1))
        return cls(values, {(i,): row for i, row in enumerate(unit)}, order)

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError("a conversion would drop the derivatives")

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Taylor"]:
        """A variable keeps only its own derivative, so that the others cost nothing."""
        for i, value in enumerate(self.value):
            parts = {k: d[i % len(d)] if np.ndim(d) == self.ndim else d for k, d in self._items()}
            yield Taylor(value, {k: d for k, d in parts.items() if np.any(d)}, self.order)

    def _items(self) -> Any:
        return self.derivatives.items()

    def __getitem__(self, index: Any) -> "Taylor":
        return _linear(lambda array: array[index], self)

    def sum(self, axis: int | None = None) -> "Taylor":
        return _linear(lambda array: array.sum(axis), self)

    def max(self) -> "Taylor":
        return self.ravel()[self.value.argmax()]

    def ravel(self) -> "Taylor":
        return _linear(np.ravel, self)

    T = property(lambda self: _linear(np.transpose, self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if ufunc is np.matmul:
            return bilinear(ufunc, *args)
        if ufunc in (np.minimum, np.maximum):
            first = value_of(args[0])
            return np.where((first == ufunc(*map(value_of, args))) | np.isnan(first), *args)
        values = list(map(value_of, args))
        result = ufunc(*values)
        if ufunc in _STEPWISE or result.dtype == bool:
            return result
        return chained(result, args, *_PARTIALS[ufunc](result, *values))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in (np.shape, np.ndim, np.round):
            return function(self.value)
        if function is np.where:
            return _jointly(lambda *sides: np.where(args[0], *sides), args[1:], whole=False)
        if function in (np.stack, np.concatenate):
            return _jointly(lambda *parts: function(parts, *args[1:], **options), args[0])
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        if function is np.append:
            return np.concatenate([np.atleast_1d(part) for part in args])
        if function in _REARRANGING:
            return _linear(lambda array: function(array, *args[1:], **options), self)
        return NotImplemented


def value_of(array: Array) -> Array:
    return array.value if type(array) is Taylor else array


def derivative(array: Array, *variables: int) -> Array:
    """With the shape of `array`, which may be a constant."""
    found = array.derivatives.get(tuple(sorted(variables)), 0.0) if type(array) is Taylor else 0.0
    return found if np.shape(found) == np.shape(array) else np.broadcast_to(found, np.shape(array))


def _order(arrays: Sequence[Array]) -> int:
    return max(array.order for array in arrays if type(array) is Taylor)


def _own(array: Array) -> Derivatives:
    return array.derivatives if type(array) is Taylor else {}


def _jointly(function: Callable[..., Array], arrays: Sequence[Array], whole: bool = True) -> Taylor:
    """For a `function` that is linear in all `arrays` jointly, and may need them `whole`."""
    moved = {
        key: function(*(derivative(a, *key) if whole else _own(a).get(key, 0.0) for a in arrays))
        for key in dict.fromkeys(itertools.chain(*map(_own, arrays)))
    }
    return Taylor(function(*map(value_of, arrays)), moved, _order(arrays))


def _linear(function: Callable[[Array], Array], array: Taylor) -> Taylor:
    return _jointly(function, [array])


def _add(totals: Derivatives, key: tuple[int, ...], term: Array) -> None:
    totals[key] = totals[key] + term if key in totals else term


def _add_products(totals: Derivatives, a: Array, b: Array, product: Callable[..., Array]) -> None:
    """∂i a · ∂j b + ∂j a · ∂i b, for the derivative by (i, j)."""
    firsts = ([key for key in _own(array) if len(key) == 1] for array in (a, b))
    for i, j in itertools.product(*firsts):
        term = product(i, j)
        _add(totals, min(i, j) + max(i, j), 2 * term if i == j else term)


def chained(value: Array, args: Sequence[Array], firsts: Any, seconds: Any) -> Taylor:
    """The chain rule, for a function's partial derivatives by argument and by pairs a <= b.

    Each partial is a function without arguments, called only if it is needed.
    """
    order, totals = _order(args), {}  # type: int, Derivatives
    for arg, partial in zip(args, firsts, strict=True):
        if own := _own(arg):
            slope = partial and partial()
            for key, moved in own.items():
                _add(totals, key, moved if slope is None else slope * moved)
    for (a, b), partial in seconds.items() if order > 1 else ():
        if (left := _own(args[a])) and (right := _own(args[b])):
            bend = partial and partial()
            if a == b:
                keys = [key for key in left if len(key) == 1]
                for i, j in itertools.combinations_with_replacement(sorted(keys), 2):
                    _add(totals, i + j, bend * left[i] * left[j])
            else:
                product = functools.partial(_product, bend, left, right)
                _add_products(totals, args[a], args[b], product)
    return Taylor(value, totals, order)


def _product(bend: Array | None, left: Derivatives, right: Derivatives, i: Any, j: Any) -> Array:
    return left[i] * right[j] if bend is None else bend * left[i] * right[j]


def bilinear(function: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """The product rule, for a `function` such as a matrix product."""
    if Taylor not in (type(a), type(b)):
        return function(a, b)
    totals = {key: function(derivative(a, *key), value_of(b)) for key in _own(a)}
    for key in _own(b):
        _add(totals, key, function(value_of(a), derivative(b, *key)))
    if _order([a, b]) > 1:
        _add_products(totals, a, b, lambda i, j: function(derivative(a, *i), derivative(b, *j)))
    return Taylor(function(value_of(a), value_of(b)), totals, _order([a, b]))


def _of_one(first: Callable[..., Array], second: Callable[..., Array] | None = None) -> Any:
    """From the derivatives as functions of the result y and the argument x."""
    return lambda y, x: ([lambda: first(y, x)], {(0, 0): lambda: second(y, x)} if second else {})


_REARRANGING = np.broadcast_to, np.moveaxis, np.atleast_1d, np.atleast_2d, np.reshape, np.take
_STEPWISE = np.sign, np.floor, np.rint
# By ufunc, `firsts` and `seconds` of `chained` from the result and the arguments. None is 1.
_PARTIALS: dict[Any, Any] = {
    np.add: lambda y, a, b: ([None, None], {}),
    np.subtract: lambda y, a, b: ([None, lambda: -1.0], {}),
    np.multiply: lambda y, a, b: ([lambda: b, lambda: a], {(0, 1): None}),
    np.divide: lambda y, a, b: (
        [lambda: 1 / np.asarray(b), lambda: -y / b],
        {(0, 1): lambda: -1 / (b * b), (1, 1): lambda: 2 * y / (b * b)},
    ),
    np.power: lambda y, a, p: (
        [lambda: p * a ** (p - 1), lambda: y * np.log(a)],
        {
            (0, 0): lambda: p * (p - 1) * a ** (p - 2),
            (0, 1): lambda: a ** (p - 1) * (1 + p * np.log(a)),
            (1, 1): lambda: y * np.log(a) ** 2,
        },
    ),
    np.negative: _of_one(lambda y, x: -1.0),
    np.absolute: _of_one(lambda y, x: np.where(x < 0, -1.0, 1.0)),
    np.sqrt: _of_one(lambda y, x: 0.5 / y, lambda y, x: -0.25 / (y * x)),
    np.exp: _of_one(lambda y, x: y, lambda y, x: y),
    np.expm1: _of_one(lambda y, x: y + 1, lambda y, x: y + 1),
    np.log: _of_one(lambda y, x: 1 / x, lambda y, x: -1 / (x * x)),
    np.log2: _of_one(lambda y, x: 1 / (np.log(2) * x), lambda y, x: -1 / (np.log(2) * x * x)),
    np.log1p: _of_one(lambda y, x: 1 / (1 + x), lambda y, x: -1 / (1 + x) ** 2),
    np.sin: _of_one(lambda y, x: np.cos(x), lambda y, x: -y),
    np.sinh: _of_one(lambda y, x: np.cosh(x), lambda y, x: y),
}
