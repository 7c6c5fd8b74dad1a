"""A mixture with few components in place of one with many that are nearly equal."""

from ..._numerics.backend import constant, xp
from ..._numerics.pytree import Array
from ..._numerics.staging import while_loop
from ...dist.conjugate import Conjugate

MOST_COMPONENTS = 28
# Components stay apart while count · log(1 + D)² exceeds `_LOSS`. Counts level off at `_ENOUGH`, so
# that those within D = 0.1, which one unit cannot tell apart, are merged however many units there
# are. A small data set counts as `_FEW` units, since its wide components matter to its outliers.
_LOSS, _ENOUGH, _FEW = 0.05, 5.0, 200.0
# A shift matters less than a change of width, which decides what counts as null.
_SHIFT = 0.15
# Components this far apart share nothing. One too light for a group of its own adds only weight.
_UNLIKE = 100.0


def merged(
    weights: Array, centres: Array, sds: Array, noise: Array, units: Array, conjugate: Conjugate
) -> tuple[Array, Array, Array]:
    """Groups of components, each replaced by one with its weight, mean and variance.

    That leaves an error of second order in D, the divergence between two components as a precise
    unit sees them. The component that would lose most starts each new group.
    """
    counts, places, variances = constant(
        (xp.maximum(units, _FEW) * weights, centres, sds**2 + (noise / 2) ** 2)
    )
    # Symmetric components tie, and their order must decide between them where rounding would.
    counts = counts / (1 + counts / _ENOUGH) * (1 + 1e-8 * xp.arange(len(weights)))

    def divergence(index: Array) -> Array:
        """Jeffreys', between normals, with shifts discounted."""
        ratio, square = variances / variances[index], (places - places[index]) ** 2
        return (ratio + 1 / ratio - 2 + _SHIFT * square / variances * (1 + ratio)) / 2

    def losses(state: tuple[Array, ...]) -> Array:
        return counts * xp.log1p(xp.minimum(state[1], _UNLIKE)) ** 2

    def split(state: tuple[Array, ...]) -> tuple[Array, ...]:
        groups, nearest, count = state
        own = divergence(losses(state).argmax())
        return (
            xp.where(own < (1 - 1e-8) * nearest, count, groups),
            xp.minimum(own, nearest),
            count + 1,
        )

    start = xp.zeros(len(weights), int), divergence(counts.argmax()), xp.ones((), int)
    groups, nearest, count = while_loop(
        lambda state: (losses(state).max() > _LOSS) & (state[2] < MOST_COMPONENTS), split, start
    )
    # Spare places repeat the first group, without weight.
    used = xp.arange(MOST_COMPONENTS) < count
    members = weights * (groups == (xp.arange(MOST_COMPONENTS) * used)[:, None])
    totals = members.sum(axis=1)
    members = members * (nearest < _UNLIKE)
    members = members / members.sum(axis=1, keepdims=True)
    origin = centres[members.argmax(axis=1)]
    offsets = centres - origin[:, None]
    shift = (members * offsets).sum(axis=1)
    between = (members * (offsets - shift[:, None]) ** 2).sum(axis=1)
    # θ's mean is kept to second order. Exactly, a far component of no weight could dominate it.
    centre = origin + shift + conjugate.skew(origin + shift) * xp.log1p(between) / 2
    return totals * used, centre, xp.sqrt(between + members @ sds**2)
