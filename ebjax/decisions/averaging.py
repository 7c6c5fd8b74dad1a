"""The posterior mean of G over simple shapes, with and without an atom at each threshold.

An error rate is a tail area of G at the threshold, where no number of units tells an atom from mass
just beside it. Taking the worst case would lose most true effects, and a fitted grid or conjugate
prior guesses wrong. So shapes compete on their evidence, in which an atom is the simpler account.

A shape is a mixture of skewed Student bumps on a mesh. Its coordinates have a standard normal
prior. Bumps are added while the evidence, from Laplace's method, grows.
"""

import math
from typing import NamedTuple

import numpy as np

from .._numerics.pytree import Array
from .mesh import Mesh

_MOST_BUMPS, _MOST_STEPS, _DRAWS = 8, 60, 128
# The prior log odds of a shape with atoms, and of an atom's share against a bump's.
_ATOM_ODDS, _ATOM_SHARE = 0.0, 2.0
# Where atoms are assumed, their share is weakly identified: this many extra units sit on them.
_EXTRA_NULLS = 5.0
# The atoms' share is taken this many posterior standard deviations above its mean.
_CAUTION = 0.8
_STEP_LENGTHS = np.array([2.0, 1.0, 0.5, 0.2, 0.05, 0.01])[:, None]
_MOVE = 1e-6


class Sample(NamedTuple):
    """Rows that stand for the fitted units."""

    likelihoods: Array  # at the mesh's cells, then its thresholds
    counts: Array
    mesh: Mesh
    centre: float
    spread: float  # of the estimates, and at least their error


class _Shape(NamedTuple):
    """For each bump a share, place, scale, tail and skew; then a share for each atom."""

    coordinates: Array
    atoms: int
    log_posterior: float = -math.inf
    factor: Array = None  # the Cholesky factor of the posterior's precision

    @property
    def bumps(self) -> Array:
        return self.coordinates[: len(self.coordinates) - self.atoms].reshape(-1, 5)

    @property
    def evidence(self) -> float:
        volume = np.log(np.diagonal(self.factor)).sum()
        return self.log_posterior - volume + _ATOM_ODDS * (self.atoms > 0)


def _bump_masses(sample: Sample, bumps: Array) -> Array:
    centres, widths, _ = sample.mesh
    _, place, scale, tail, skew = np.moveaxis(np.clip(bumps, -30, 30), -1, 0)[..., None]
    place = sample.centre + sample.spread * np.sinh(place)
    # A bump narrower than its cell would move in jumps.
    floor = 0.5 * np.interp(place, centres, widths)
    scale = np.hypot(sample.spread * np.exp(1.5 * scale - 0.5), floor)
    inverse_df, lean = 2 / (1 + np.exp(3.5 - 1.5 * tail)), np.exp(0.3 * skew)
    z = (centres - place) / scale
    z *= np.where(z > 0, 1 / lean, lean)
    logs = -(0.5 + 0.5 / inverse_df) * np.log1p(inverse_df * z * z)
    masses = widths * np.exp(np.maximum(logs - logs.max(axis=-1, keepdims=True), -300))
    return masses / masses.sum(axis=-1, keepdims=True)


def _shares(coordinates: Array, atoms: int) -> Array:
    cut = coordinates.shape[-1] - atoms
    logits = 1.2 * np.concatenate([coordinates[..., :cut:5], coordinates[..., cut:]], axis=-1)
    logits[..., cut // 5 :] += _ATOM_SHARE
    shares = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


def _masses(sample: Sample, coordinates: Array, atoms: int) -> Array:
    """G on the mesh, for each row of `coordinates`."""
    count, shares = (coordinates.shape[1] - atoms) // 5, _shares(coordinates, atoms)
    bumps = _bump_masses(sample, coordinates[:, : 5 * count].reshape(len(shares), count, 5))
    points = shares[:, count:] if atoms else np.zeros((len(shares), len(sample.mesh.thresholds)))
    return np.concatenate([(shares[:, None, :count] @ bumps)[:, 0], points], axis=1)


def _log_posteriors(sample: Sample, coordinates: Array, masses: Array, extra: float) -> Array:
    values = np.log(masses @ sample.likelihoods.T + 1e-300) @ sample.counts
    if extra:
        values += extra * np.log(masses[:, len(sample.mesh.centres) :].sum(axis=1))
    return values - (coordinates * coordinates).sum(axis=1) / 2


def _climbed(sample: Sample, shape: _Shape, extra: float) -> _Shape:
    """The posterior mode, by scoring steps."""
    at, atoms, value = shape.coordinates, shape.atoms, -math.inf
    identity, cells = np.eye(len(at)), len(sample.mesh.centres)
    for _ in range(_MOST_STEPS):
        masses = _masses(sample, np.vstack([at, at + _MOVE * identity]), atoms)
        masses[1:] = (masses[1:] - masses[0]) / _MOVE
        densities = masses @ sample.likelihoods.T
        scores = densities[1:] / (densities[0] + 1e-300)
        slope = scores @ sample.counts - at
        if extra:
            slope += extra * masses[1:, cells:].sum(axis=1) / masses[0, cells:].sum()
        precision = (scores * sample.counts) @ scores.T
        precision += identity * (1 + 1e-12 * precision.diagonal())
        step = np.linalg.solve(precision, slope)
        trials = at + np.vstack([0 * step, _STEP_LENGTHS * step / max(1, np.abs(step).max() / 2)])
        values = _log_posteriors(sample, trials, _masses(sample, trials, atoms), extra)
        at, value = trials[values.argmax()], values.max()
        if value - values[0] < 0.01:
            break
    return _Shape(at, atoms, value, np.linalg.cholesky(precision))


def _with_bump(sample: Sample, shape: _Shape) -> _Shape:
    """With the one more bump that most raises the likelihood, the rest held still."""
    places = np.arcsinh((sample.mesh.centres[::4] - sample.centre) / sample.spread)
    scales = [np.full_like(places, -1.0), *(np.abs(places) / 1.5 + more for more in (0.0, 0.7))]
    bumps = np.zeros((3 * len(places), 5))
    bumps[:, 1], bumps[:, 2] = np.tile(places, 3), np.concatenate(scales)
    density = sample.likelihoods @ _masses(sample, shape.coordinates[None], shape.atoms)[0]
    own = _bump_masses(sample, bumps) @ sample.likelihoods[:, : len(sample.mesh.centres)].T
    ratios, shares = own / (density + 1e-200), np.full(len(bumps), 0.1)
    for _ in range(6):
        shares = (1 - 1 / (1 + (shares / (1 - shares))[:, None] * ratios)) @ sample.counts
        shares = np.clip(shares / sample.counts.sum(), 1e-12, 0.95)
    gains = np.log1p(shares[:, None] * (ratios - 1)) @ sample.counts
    best = (gains - (bumps * bumps).sum(axis=1) / 2).argmax()
    # The first share's coordinate and value give the scale of all the logits.
    first = shape.coordinates[0] + _ATOM_SHARE / 1.2 * (not len(shape.bumps))
    odds = shares[best] / (1 - shares[best]) / _shares(shape.coordinates, shape.atoms)[0]
    bumps[best, 0] = first + math.log(odds) / 1.2
    return _Shape(np.append(bumps[best], shape.coordinates), shape.atoms)


def _with_atoms(sample: Sample, shape: _Shape) -> _Shape:
    """With atoms in place of the bump that is most like them."""
    centres, _, thresholds = sample.mesh
    distances = _bump_masses(sample, shape.bumps) @ np.abs(centres[:, None] - thresholds)
    nearest = distances.min(axis=1).argmin()
    shares = np.full(len(thresholds), shape.bumps[nearest, 0] - _ATOM_SHARE / 1.2)
    return _Shape(np.append(np.delete(shape.bumps, nearest, axis=0), shares), len(thresholds))


def _shapes(sample: Sample, extra: float) -> list[_Shape]:
    atoms = len(sample.mesh.thresholds)
    spiked = [_climbed(sample, _Shape(np.zeros(atoms), atoms), extra)]
    plain = [_climbed(sample, _Shape(np.zeros(5), 0), 0.0)]
    while len(spiked) <= _MOST_BUMPS:
        best = max(shape.evidence for shape in (*spiked, *plain))
        plain.append(_climbed(sample, _with_bump(sample, plain[-1]), 0.0))
        starts = _with_bump(sample, spiked[-1]), _with_atoms(sample, plain[-1])
        spiked.append(max((_climbed(sample, s, extra) for s in starts), key=lambda s: s.evidence))
        if max(plain[-1].evidence, spiked[-1].evidence) < best + 1:
            break
    return spiked if extra else spiked + plain


def _posterior_mean(sample: Sample, shape: _Shape, extra: float) -> Array:
    """By importance sampling around the mode, with fixed draws and bounded weights."""
    half = np.random.default_rng(0).standard_normal((_DRAWS // 2, len(shape.coordinates)))
    draws = np.vstack([0 * half[:1], half, -half])
    coordinates = shape.coordinates + np.linalg.solve(shape.factor.T, draws.T).T
    masses = _masses(sample, coordinates, shape.atoms)
    logs = _log_posteriors(sample, coordinates, masses, extra) + (draws * draws).sum(axis=1) / 2
    weights = np.exp(np.minimum(logs - logs[0], 2.0))
    share = masses[:, len(sample.mesh.centres) :].sum(axis=1)
    share -= np.average(share, weights=weights)
    lean = share / (np.sqrt(np.average(share * share, weights=weights)) + 1e-300)
    weights *= np.exp(_CAUTION * np.clip(lean, -3, 3))
    return weights @ masses / weights.sum()


def averaged_prior(sample: Sample, *, spiked: bool) -> Array:
    """Masses on the mesh's cells and thresholds. If `spiked`, every shape has the atoms."""
    extra = _EXTRA_NULLS * spiked
    shapes = _shapes(sample, extra)
    evidence = np.array([shape.evidence for shape in shapes])
    odds = np.exp(evidence - evidence.max())
    masses = sum(
        o * _posterior_mean(sample, s, extra) for o, s in zip(odds, shapes, strict=True) if o > 1e-6
    )
    return masses / np.sum(masses)
