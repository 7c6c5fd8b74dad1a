"""How a fit ended."""

import enum


class Status(enum.IntEnum):
    """The value of `fit.status`; a traced fit holds the integer."""

    OK = 0
    STEP_LIMIT = 1
    STALLED = 2
    INVALID_INPUT = 3
    IMPOSSIBLE_DATA = 4
    GRID_TOO_COARSE = 5
    GRID_MISSES_DATA = 6
    UNIDENTIFIED = 7
    SINGLE_UNIT = 8
    COARSE_INPUT = 9

    @property
    def message(self) -> str:
        """The likely cause and what to try next."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "the fit converged",
    Status.STEP_LIMIT: (
        "the fit did not converge within the solver's max_steps; raise it or use the default solver"
    ),
    Status.STALLED: (
        "the fit did not converge, since rounding error or a likelihood that is not smooth "
        "stopped its progress; see whether gap is small enough, or raise tol"
    ),
    Status.INVALID_INPUT: "the input is invalid; run it outside jit and vmap to see which row",
    Status.IMPOSSIBLE_DATA: "a unit's likelihood is NaN, infinite, or zero under every prior",
    Status.GRID_TOO_COARSE: (
        "the grid has too few points to resolve the data; ask for more, "
        "or use grid=None outside jit, which takes the size from the data"
    ),
    Status.GRID_MISSES_DATA: (
        "the grid does not cover the data: a unit lies about 10 standard errors or more "
        "from every grid point; widen or refine the grid, or use grid=None"
    ),
    Status.UNIDENTIFIED: (
        "a parameter is not identified: every value of it fits these data equally well, yet gives "
        "other posteriors; it is in fit.unidentified, or else is the prior's spread, and a named "
        "family can hold it fixed"
    ),
    Status.SINGLE_UNIT: (
        "one unit cannot show the spread of a prior, nor can as many units as the prior's centre "
        "has coefficients; fit more units, or hold the spread fixed"
    ),
    Status.COARSE_INPUT: (
        "the estimates' float type rounds them by more than their standard errors; subtract their "
        "offset before they become floats of that type, or keep them in float64"
    ),
}
