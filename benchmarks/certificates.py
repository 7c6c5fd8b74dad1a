"""A fit's log-likelihood, and how much higher its objective can go, recomputed without ebjax.

Each check takes a problem and its fit, and returns each unit's log marginal and that total gain.
"""

import likelihoods as lk
import numpy as np
from scipy import interpolate, optimize, special

_BLOCK = 2**18  # likelihoods held at once
_EVALUATIONS = 60  # of a local search, for each parameter


def _weights_gap(problem, matrix_of, weights, null=0, extra=0.0):
    """N · log max gradient, where `extra` units that only component `null` explains are added."""
    counts, marginals, gradient = problem.weights, [], np.zeros(len(weights))
    if weights.min() < 0 or abs(weights.sum() - 1) > 1e-12:
        return np.full(len(counts), np.nan), np.inf
    for rows in np.array_split(np.arange(len(counts)), 1 + len(counts) * len(weights) // _BLOCK):
        matrix = matrix_of(rows)
        marginals.append(special.logsumexp(matrix + np.log(weights), axis=1))
        used = counts[rows] > 0
        gradient += counts[rows][used] @ np.exp(matrix - marginals[-1][:, None])[used]
    gradient[null] += extra / weights[null] if extra else 0.0
    total = counts.sum() + extra
    return np.concatenate(marginals), total * np.log(gradient.max() / total)


def _local_gain(problem, objective, size):
    """What Nelder–Mead adds to `objective` at 0, from steps that each move it by 1e-4 a unit."""
    total, start = problem.weights.sum(), objective(np.zeros(size))

    def loss(move):
        value = objective(move)
        return (start - value) / total if np.isfinite(value) else np.inf

    def step(axis):
        for length in 0.1 * 8.0 ** -np.arange(12):
            if abs(loss(length * axis)) < 1e-4:
                break
        return length * axis

    steps = np.array([step(axis) for axis in np.eye(size)])
    options = {"maxfev": _EVALUATIONS * size, "xatol": 1e-2, "fatol": 1e-10, "adaptive": size > 3}
    options["initial_simplex"] = np.vstack([np.zeros(size), np.eye(size)])
    found = optimize.minimize(
        lambda u: loss(u @ steps), np.zeros(size), method="Nelder-Mead", options=options
    )
    return -found.fun * total


def _smooth(problem, marginals, size):
    """`marginals` takes a move of `size` coordinates away from the fit."""
    gain = _local_gain(problem, lambda move: problem.total(marginals(move)), size)
    return marginals(np.zeros(size)), gain


def _reach(problem, spread):
    return np.hypot(spread, np.median(problem.units.estimates()[1]))


def _line(problem, coefficients):
    return np.asarray(coefficients) @ np.stack([np.ones(len(problem.dose)), problem.dose])


def discrete(problem, fit):
    units, atoms = problem.units, fit.prior.atoms

    def matrix(rows):
        if units.model == "vector":
            return lk.vector_normal(units.at(rows), atoms, 0.0)
        return lk.point(units.at(rows[:, None]), atoms)

    return _weights_gap(problem, matrix, fit.prior.weights)


def mixture(problem, fit):
    parts, extra = fit.prior.components, getattr(problem.family, "null_weight", 1) - 1
    if hasattr(parts, "low"):
        law, values, widths = lk.uniform, (parts.low, parts.high), parts.high - parts.low
    else:
        law, values, widths = lk.normal, (parts.loc, parts.scale), parts.scale

    def matrix(rows):
        return law(problem.units.at(rows[:, None]), *values)

    return _weights_gap(problem, matrix, fit.prior.weights, np.argmin(widths), extra)


def location_scale(problem, fit):
    """Both stages: the normal prior that places each unit, then the weights of the base."""
    moved = fit.prior.given({"dose": problem.dose})
    loc, scale, reach = moved.loc, moved.scale, _reach(problem, np.median(moved.scale))
    centred = problem.units._replace(observed=problem.units.observed - loc)

    def first_stage(move):
        stretch = np.exp(_line(problem, move[2:]))
        return lk.normal(centred, reach * _line(problem, move[:2]), scale * stretch)

    def matrix(rows):
        return lk.point(centred.at(rows[:, None]), scale[rows, None] * moved.base.atoms)

    marginals, gap = _weights_gap(problem, matrix, moved.base.weights)
    return marginals, np.maximum(gap, _smooth(problem, first_stage, 4)[1])


def normal(problem, fit):
    units, linear = problem.units, problem.dose is not None
    prior = fit.prior.given({"dose": problem.dose}) if linear else fit.prior
    reach = _reach(problem, prior.scale)

    def marginals(move):
        shift = _line(problem, move[1:]) if linear else move[1]
        return lk.normal(units, prior.loc + reach * shift, abs(prior.scale + reach * move[0]))

    def restricted(move):
        precision = problem.total(1 / (units.known**2 + (prior.scale + reach * move[0]) ** 2))
        return problem.total(marginals(move)) - np.log(precision) / 2

    if getattr(problem.family, "reml", False):
        return marginals(np.zeros(2)), _local_gain(problem, restricted, 2)
    return _smooth(problem, marginals, 2 + linear)


def spiked(problem, fit):
    units, values, free = problem.units, fit.parameters, problem.family.loc is None
    slab = getattr(lk, fit.family.removeprefix("Point").lower())
    reach = _reach(problem, values["scale"])

    def marginals(move):
        loc = values["loc"] + (reach * move[2] if free else 0.0)
        share = 1 - abs(1 - abs(fit.prior.weights[1] + move[0]) % 2)  # Reflected at 0 and 1.
        spread = slab(units, loc, abs(values["scale"] + reach * move[1]))
        return np.logaddexp(np.log1p(-share) + lk.point(units, loc), np.log(share) + spread)

    return _smooth(problem, marginals, 2 + free)


def conjugate(problem, fit):
    law, centre, tightness = {
        "Gamma": (lk.gamma, "mean", "shape"),
        "Beta": (lk.beta, "mean", "concentration"),
        "ScaledInvChi2": (lk.inverse_chi2, "scale", "df"),
    }[fit.family]
    link, inverse = (special.logit, special.expit) if law is lk.beta else (np.log, np.exp)
    linear, spread = problem.dose is not None, float(fit.parameters[tightness] ** -0.5)
    natural = _line(problem, fit.parameters[centre]) if linear else link(fit.parameters[centre])

    def marginals(move):
        shift = _line(problem, move[1:]) if linear else move[1]
        return law(problem.units, inverse(natural + shift), abs(spread + (1 + spread) * move[0]))

    return _smooth(problem, marginals, 2 + linear)


def vector_normal(problem, fit):
    units, size = problem.units, len(fit.prior.loc)
    frame = np.linalg.cholesky(fit.prior.cov + units.known.mean(axis=0))
    variances, axes = np.linalg.eigh(
        np.linalg.solve(frame, np.linalg.solve(frame, fit.prior.cov).T)
    )
    root, lower = np.diag(np.sqrt(np.maximum(variances[::-1], 0))), np.tril_indices(size)
    frame = frame @ axes[:, ::-1]

    def marginals(move):
        moved = root.copy()
        moved[lower] += move[size:]
        loc, factor = fit.prior.loc + frame @ move[:size], frame @ moved
        return lk.vector_normal(units, loc[None], factor @ factor.T)[:, 0]

    return _smooth(problem, marginals, size + len(lower[0]))


def _natural_splines(places, df):
    x = (places - places.min()) / np.ptp(places)
    knots = np.concatenate([np.zeros(4), np.quantile(x, np.arange(1, df) / df), np.ones(4)])
    splines = interpolate.BSpline(knots, np.eye(df + 3)[:, 1:], 3)
    straight = np.linalg.qr(splines([0.0, 1.0], nu=2).T, mode="complete")[0][:, 2:]
    basis = splines(x) @ straight
    basis -= basis.mean(axis=0)
    return basis / np.linalg.norm(basis, axis=0)


def log_spline(problem, fit):
    family, atoms, alpha = problem.family, fit.prior.atoms, fit.parameters["alpha"]
    places, widths = atoms, np.ones(len(atoms))
    if family.atoms is None:
        steps = np.diff(atoms)
        spacing = np.minimum(np.append(steps[0], steps), np.append(steps, steps[-1]))
        widths = spacing if spacing.min() > 0 else widths
        places = np.cumsum(widths) - widths / 2
    basis, used = _natural_splines(places, family.df), problem.weights > 0
    matrix = lk.point(problem.units.at((slice(None), None)), atoms)
    marginals = special.logsumexp(matrix + np.log(fit.prior.weights), axis=1)
    ratios, counts = np.exp(matrix - marginals[:, None])[used], problem.weights[used]

    def loss(alpha):
        weights, length = special.softmax(np.log(widths) + basis @ alpha), np.linalg.norm(alpha)
        density = ratios @ weights
        slope = basis.T @ (weights * (counts / density @ ratios - counts.sum()))
        value = family.penalty * length - counts @ np.log(density)
        return value, family.penalty * alpha / max(length, 1e-300) - slope

    found = optimize.minimize(loss, alpha, jac=True, method="BFGS", options={"maxiter": 50})
    return marginals, family.penalty * np.linalg.norm(alpha) - found.fun
