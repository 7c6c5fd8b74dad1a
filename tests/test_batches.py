"""Data on disk and in batches."""

import tracemalloc

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from oracle import laplace, thorough

import ebjax as eb
from ebjax._numerics import columns

F, N = eb.families, 40_000
rng = np.random.default_rng(0)
SE, Z = np.exp(0.3 * rng.normal(size=N)), rng.normal(size=(N, 2))
X = rng.normal(2 * rng.standard_t(8, N) * (rng.random(N) < 0.4) + 0.3 * Z[:, 0], SE)
CUTS = [0, 0, 7, 9000, 9001, 33_000, N]
PARTS = list(map(slice, CUTS, CUTS[1:]))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(columns, "PIECE", 2**14)


@pytest.fixture
def never_joined(monkeypatch):
    monkeypatch.setattr(columns.Column, "__array__", lambda *_, **__: pytest.fail("read whole"))


def assert_same(fit, expected, source, data):
    assert fit.converged
    assert_allclose(fit.log_likelihood, expected.log_likelihood, atol=1e-8 * N, rtol=0)
    means = np.concatenate([post.mean() for post in fit.posterior(source)])
    assert_allclose(means, expected.posterior(data).mean(), atol=2e-3)


@pytest.mark.parametrize(
    "family",
    [
        F.Adaptive(),
        F.NPMLE(),
        F.Normal(eb.Linear()),
        thorough(F.PointNormal(loc=0)),
        thorough(F.ScaleMixture(loc=None, null_weight=10)),
        thorough(F.SmoothNPMLE()),
        thorough(F.LogSpline()),
        thorough(F.LocationScale(F.NPMLE())),
        thorough(F.Custom(lambda p, z: eb.dist.Normal(p[0] * z[0], p[1]), [0.0, 1.0])),
    ],
    ids=lambda family: type(family).__name__,
)
def test_batches_match_one_array(family, never_joined):
    x, weights = np.where(np.arange(N) % 97, X, np.nan), np.arange(N) % 3

    def batch(rows):
        return eb.NormalData(
            x[rows], SE[rows], weights=weights[rows], covariates=Z[rows], missing="omit"
        )

    source, data = list(map(batch, PARTS)), batch(slice(None))
    assert_same(eb.fit(source, family), eb.fit(data, family), source, data)


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["custom", "vector"])
def test_other_models_in_batches(model):
    data, family = {
        "custom": (eb.CustomData(laplace, X, SE), F.NPMLE(np.linspace(-10, 10, 41))),
        "vector": (eb.MultivariateNormalData(Z + np.sign(X)[:, None], se=1.0), F.NPMLE(Z[:100])),
    }[model]
    source = list(data.batches(9000))
    assert_same(eb.fit(source, family), eb.fit(data, family), source, data)


def test_parquet(tmp_path):
    pq.write_table(pa.table({"x": X, "se": SE}), path := tmp_path / "units.parquet")

    def source():
        with pq.ParquetFile(path) as file:
            yield from (eb.NormalData(b["x"], b["se"]) for b in file.iter_batches(7000))

    data = eb.NormalData(X, SE)
    fit, expected = eb.fit(source), eb.fit(data)
    assert_same(fit, expected, source, data)
    whole = fit.summary(eb.from_batches(source))
    assert_allclose(whole["svalue"], expected.summary(data)["svalue"], atol=1e-3)


def test_memory_maps_of_any_type_stay_on_disk(tmp_path, never_joined):
    counts = np.tile(np.random.default_rng(1).poisson(np.exp(Z[:, 0])), 50)
    np.save(path := tmp_path / "counts.npy", counts.astype(np.int16))
    expected = eb.fit(eb.PoissonData(counts[:N]))
    tracemalloc.start()
    data = eb.PoissonData(np.load(path, mmap_mode="r"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(counts)
    fit = eb.fit(eb.PoissonData(data.counts[:N]))
    assert fit.converged and abs(fit.log_likelihood - expected.log_likelihood) < 1e-2
    first = next(data.batches(100))
    assert_allclose(fit.posterior(first).mean(), expected.posterior(first).mean(), rtol=1e-3)


class Shifting:
    """Gives the data once, and `later` from then on."""

    def __init__(self, later):
        self.passes, self.later = iter([[eb.NormalData(X, SE)]]), later

    def __iter__(self):
        return iter(next(self.passes, self.later))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: iter([eb.NormalData(X)]), "is an iterator"),
        (lambda: Shifting([]), "used up"),
        (lambda: Shifting([eb.NormalData(X[:-1], SE[:-1])]), "no longer has 40000 rows"),
        (lambda: Shifting([eb.NormalData(X, SE), eb.NormalData([1.0])]), "no longer has"),
        (lambda: Shifting([eb.NormalData(-X, SE)]), "changed .* rows 0 to"),
        (lambda: Shifting([eb.NormalData(X, np.r_[SE[:-2], SE[:-3:-1]])]), "changed .* 39999"),
        (lambda: [], "no observations"),
        (lambda: [eb.NormalData([1]), eb.PoissonData([1])], "batch at row 1 has model"),
        (lambda: [eb.NormalData([1]), X], "must be NormalData"),
        (lambda: [eb.NormalData(X), eb.NormalData([1, 2], [1, 0])], "se: row 40001 is 0"),
        (lambda: lambda: (eb.NormalData(x) for x in [X, [1, np.nan]]), "x: row 40001 is missing"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(ValueError, match=message):
        eb.fit(source())


def test_bad_rows_on_disk_and_in_streamed_posteriors(tmp_path):
    np.save(path := tmp_path / "x.npy", np.where(np.arange(N) == 33_333, np.inf, X))
    with pytest.raises(ValueError, match="x: row 33333 is infinite"):
        eb.NormalData(np.load(path, mmap_mode="r"))
    source = [eb.PoissonData([0, 0, 0]), eb.PoissonData([0, 4])]
    with pytest.raises(ValueError, match="row 4 is impossible"):
        [post.mean() for post in eb.fit(source[0], F.NPMLE()).posterior(source)]
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.grad(lambda s: eb.fit([eb.NormalData(X)], F.Normal(scale=s)).log_likelihood)(1.0)
