"""The standard normal distribution, with relative accuracy in its tails and their derivatives.

Everything rests on I_k(z), the integral of t**k · exp(−z·t − t²/2) over t > 0. I_0 is the Mills
ratio. The ratios r_k = I_k / I_(k−1) obey r_k = k / (z + r_(k+1)) and I_0 = 1 / (z + r_1), which
cancel nothing for z >= 0. So one approximation, of r_3, gives the rest.
"""

import math

from .._numerics.backend import where, xp
from .._numerics.derivatives import with_gradient, with_partials
from .._numerics.pytree import Array
from .elementary import exp, log, polynomial

ROOT_2PI = math.sqrt(2 * math.pi)
# The density underflows this many standard deviations out.
UNDERFLOW = 40.0
# From here on, r_3 is lost in rounding beside z.
FLAT_RATIO = 1e15

# A least-squares fit of r_3 on [0, inf), whose error in r_2, r_1 and I_0 is 1e-16.
# fmt: off
_NUMERATOR = [
    15102089.670890547, 15001575.590620622, 7797066.316829077, 2680778.9619586673,
    661437.2345214052, 120495.5871077857, 16164.575139982286, 1542.8938660844228,
    95.79954298882282, 3.0,
]
_DENOMINATOR = [
    9463831.243766757, 12090483.9504468, 7882357.202855683, 3380146.6052536517,
    1044190.291685242, 241393.09562594126, 42202.38962067917, 5515.924403767594,
    518.2979556688344, 31.933180995088957, 1.0,
]
# fmt: on


def _third_ratio_slope(z: Array) -> Array:
    value, near = third_ratio(z), z < 1e3
    # The exact slope cancels far out, where its leading term is enough.
    return where(near, value * (value + where(near, z, 0.0)) - 3, value * value * (-1 / 3))


@with_partials(_third_ratio_slope)
def third_ratio(z: Array) -> Array:
    """r_3 for z >= 0, held constant beyond `FLAT_RATIO`."""
    z = xp.minimum(z, FLAT_RATIO)
    return polynomial(z, _NUMERATOR) / polynomial(z, _DENOMINATOR)


def mills_ratios(z: Array) -> tuple[Array, Array, Array]:
    """I_0, r_1 and r_2 for z >= 0."""
    second = 2 / (z + third_ratio(z))
    first = 1 / (z + second)
    return 1 / (z + first), first, second


def _mills_slope(z: Array) -> Array:
    value, first, _ = mills_ratios(z)
    return -(value * first)


@with_partials(_mills_slope)
def mills(z: Array) -> Array:
    """The upper tail over the density, for z >= 0: `mills_ratios(z)[0]` in one division."""
    near = xp.minimum(z, FLAT_RATIO)
    i2 = polynomial(near, _DENOMINATOR)
    i1 = 0.5 * (near * i2 + polynomial(near, _NUMERATOR))
    i0 = near * i1 + i2
    # The factor keeps the product with z from overflowing.
    return (2.0**-600 * i0) / (z * (2.0**-600 * i0) + 2.0**-600 * i1)


def bell(z: Array) -> Array:
    """exp(−z²/2), with finite derivatives for any z."""
    z = where(xp.abs(z) > UNDERFLOW, UNDERFLOW, z)
    return exp(-0.5 * z * z)


def _tail_slopes(z: Array) -> tuple[Array, Array]:
    density = bell(z) * (1 / ROOT_2PI)
    return density, -density


@with_partials(_tail_slopes)
def normal_tails(z: Array) -> tuple[Array, Array]:
    """P(Z <= z) and P(Z > z)."""
    smaller = bell(z) * mills(xp.abs(z)) * (1 / ROOT_2PI)
    smaller = where(z == 0, 0.5, smaller)
    negative, larger = z < 0, 1 - smaller
    return where(negative, smaller, larger), where(negative, larger, smaller)


def magnitude(x: Array) -> Array:
    """|x|, on the branch x at 0, so that `x < 0` elsewhere selects the matching derivative."""
    return where(x < 0, -x, x)


def _narrow_moment(order: int, tilt: Array, half: Array) -> Array:
    """The average of y**order · exp(−tilt·y − (half·y)²/2) over |y| < 1, for small arguments."""
    odd = order % 2

    def coefficient(i: int, j: int) -> float:
        power = 2 * i + odd
        return (-0.5) ** j / math.factorial(power) / math.factorial(j) / (power + 2 * j + order + 1)

    rows = [polynomial(half * half, [coefficient(i, j) for j in range(5 - i)]) for i in range(5)]
    total = polynomial(tilt * tilt, rows)
    return -tilt * total if odd else total


class Window:
    """The standard normal density between `start` and `end`.

    `width` is end − start, given apart because that difference may round. It can be negative.
    """

    def __init__(self, start: Array, end: Array, width: Array) -> None:
        self._distances = magnitude(start), magnitude(end)
        self.straddles = (start < 0) != (end < 0)
        self.negative, self._reversed = start < -end, width < 0
        self._start_is_near = self.negative == self._reversed
        self._near, self._far = self._near_first(*self._distances)
        self._width = magnitude(width)
        self._middle = where(self.negative, -0.5, 0.5) * (start + end)
        self.gap = where(self.straddles, 0.0, self._near)

        # A difference of tails cancels over a narrow window, so a series about its middle is used.
        self._narrow = self._width * (1 + self._middle) < 0.2345
        self._half = where(self._narrow, 0.5 * self._width, 0.0)
        # Heights over the peak: at the near end, and at the far end or a narrow window's middle.
        outer = where(self._narrow, self._middle, self._far)
        beyond_near = where(self._narrow, self._half, self._width)
        fall = where(self.straddles, outer, beyond_near) * (outer + self.gap)
        self._near_height = bell(where(self.straddles, self._near, 0.0))
        self._outer_height = exp(-0.5 * fall)

    def _near_first(self, of_start: Array, of_end: Array) -> tuple[Array, Array]:
        ordered = self._start_is_near
        return where(ordered, of_start, of_end), where(ordered, of_end, of_start)

    def _wide_mass(self, near_mills: Array, far_mills: Array) -> Array:
        near_tail = self._near_height * near_mills
        mass = where(self.straddles, ROOT_2PI - near_tail, near_tail)
        return where(self._narrow, 1.0, mass - self._outer_height * far_mills)

    def _mass(self) -> Array:
        # Taken before the ends are ordered, the ratio at an end that windows share is shared too.
        return self._wide_mass(*self._near_first(*map(mills, self._distances)))

    def _series(self, order: int) -> Array:
        return _narrow_moment(order, self._middle * self._half, self._half)

    def _narrow_moments(self) -> tuple[Array, Array]:
        """E[y] and E[y²], where y runs from −1 at the near end to 1 at the far one."""
        per_total = 1 / self._series(0)
        return self._series(1) * per_total, self._series(2) * per_total

    def average(self) -> Array:
        """The average of the density, over its value at `gap`."""
        total = where(self._narrow, self._outer_height * self._series(0), self._mass())
        return total / where(self._narrow, 1.0, self._width)

    def log_slopes(self) -> tuple[Array, Array, Array]:
        """The derivatives of `log_average_bell` in `start`, `end` and `width`."""
        per_mass, (lean, square) = 1 / self._mass(), self._narrow_moments()
        shared = -0.5 * (self._middle + self._half * lean)
        near = -self._near_height * per_mass
        # Swapping twice restores the order.
        by_ends = self._near_first(near, self._outer_height * per_mass)
        by_start, by_end = (where(self._narrow, shared, slope) for slope in by_ends)
        wide = -1 / where(self._narrow, 1.0, self._width)
        by_width = where(self._narrow, -0.5 * (self._middle * lean + self._half * square), wide)
        side = where(self.negative, -1.0, 1.0)
        return side * by_start, side * by_end, where(self._reversed, -by_width, by_width)

    def moments(self, unit: Array) -> tuple[Array, Array]:
        """For z · `unit`: the mean, measured from the point nearest to 0, and the variance."""
        ratios = zip(*map(mills_ratios, self._distances), strict=True)
        (near0, far0), (near1, far1), (near2, far2) = (self._near_first(*pair) for pair in ratios)
        per_mass = 1 / self._wide_mass(near0, far0)
        near, far = self._near_height * per_mass, self._outer_height * per_mass
        width = where(far > 0, self._width, 0.0)

        # With 0 outside: the whole tail beyond the near end, less that beyond the far one.
        whole, cut = near * near0 * near1, far * far0
        first = whole - cut * (width + far1)
        second = whole * near2 - cut * (width * (width + 2 * far1) + far1 * far2)
        first = where(self.straddles, near - far, first)
        second = where(self.straddles, 1 - self._near * near - self._far * far, second)

        lean, square = self._narrow_moments()
        centre = where(self.straddles, self._middle, self._half)
        mean = where(self._narrow, centre + self._half * lean, first)
        spread = (unit * self._half) ** 2 * (square - lean * lean)
        variance = where(self._narrow, spread, unit * (unit * (second - first * first)))
        return unit * where(self.negative, -mean, mean), variance


@with_gradient(lambda *ends: Window(*ends).log_slopes())
def log_average_bell(start: Array, end: Array, width: Array) -> Array:
    """The log of the average of exp(−z²/2) over a `Window`."""
    window = Window(start, end, width)
    return log(window.average()) - 0.5 * window.gap * window.gap


def split_window(
    start: Array, cut: Array, end: Array, before: Array, after: Array
) -> tuple[Array, Array]:
    """The shares of a window's mass on each side of `cut`, where its widths are as given."""
    first, second = Window(start, cut, before), Window(cut, end, after)
    # The part further from 0 is scaled by the density at the cut, over the largest in the window.
    rising = cut < 0
    gap = where(rising, second.gap, first.gap)
    straddles = where(rising, second.straddles, first.straddles)
    distance = where(straddles, magnitude(cut), where(rising, after, before))
    height = exp(-0.5 * distance * (magnitude(cut) + gap))
    below = before * first.average() * where(rising, height, 1.0)
    above = after * second.average() * where(rising, 1.0, height)
    # Only the smaller share has a derivative with relative accuracy.
    lower = below < above
    smaller = where(lower, below, above) / (below + above)
    return where(lower, smaller, 1 - smaller), where(lower, 1 - smaller, smaller)
