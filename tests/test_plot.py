"""What the plots draw, against SciPy and closed forms."""

import io
import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import ebjax as eb
from ebjax import dist, families, plot

thorough = pytest.mark.thorough
X = np.array([-2.0, -1, 0, 1, 4])


def new_axes():
    return Figure().subplots()


def rendered(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return ax


def curve(ax, index=0):
    return map(np.asarray, ax.lines[index].get_data())


def points(ax):
    return np.concatenate([collection.get_offsets().data for collection in ax.collections])


def segments(ax):
    """Lower ends, upper ends and ranks."""
    ends = np.array(ax.collections[0].get_segments())
    return ends[:, 0, 0], ends[:, 1, 0], ends[:, 0, 1]


def draw_all(fit, data):
    yield plot.prior(fit, new_axes())
    for draw in plot.marginal, plot.shrinkage, plot.intervals:
        yield draw(fit, data, ax=new_axes())


def test_a_spike_stands_beside_its_density():
    ax = plot.prior(dist.Mixture([0.999, 0.001], dist.Normal(1e9, [0, 2])), new_axes())
    theta, density = curve(ax)
    np.testing.assert_allclose(density, 0.001 * stats.norm.pdf(theta, 1e9, 2), rtol=1e-3)
    assert 10 < np.ptp(theta) < 14
    np.testing.assert_allclose(list(curve(ax, 1)), [[1e9], [0.999]])


def test_atoms_are_merged_and_averaged_over_units():
    prior = dist.Discrete([3, 0, 3, 7], [[0.5, 0.25, 0.25, 0], [0, 1, 0, 0]])
    assert [list(a) for a in curve(plot.prior(prior, new_axes()))] == [[0, 3], [0.625, 0.375]]


def test_the_marginal_mixes_over_weighted_precisions():
    data = eb.NormalData(
        [0, 1, np.nan, 50, 9], [0.5, 3, 1, 1, np.inf], weights=[3, 1, 1, 0, 1], missing="omit"
    )
    ax = plot.marginal(dist.Discrete([0, 1], [0.5, 0.5]), data, new_axes())
    x, density = curve(ax)
    exact = sum(w * stats.norm.pdf(x, t, se) / 8 for w, se in [(3, 0.5), (1, 3)] for t in (0, 1))
    np.testing.assert_allclose(density, exact, atol=0.01)
    heights, edges, _ = ax.patches[0].get_data()
    np.testing.assert_allclose((heights * np.diff(edges))[heights > 0], [0.75, 0.25])


def test_counts_with_one_exposure_are_shown_as_counts():
    data = eb.PoissonData([0, 1, 2, 6], 2.0, weights=[4, 3, 2, 1])
    ax = plot.marginal(dist.Discrete([0.2, 1.5], [0.6, 0.4]), data, new_axes())
    k, probability = curve(ax)
    exact = 0.6 * stats.poisson.pmf(k, 0.4) + 0.4 * stats.poisson.pmf(k, 3)
    np.testing.assert_allclose(probability, exact, atol=2e-3)
    np.testing.assert_allclose(ax.patches[0].get_data().values[:3], [0.4, 0.3, 0.2])


@thorough
def test_unequal_trials_are_shown_as_rates():
    trials = np.array([3, 10, 41, 200])
    ax = plot.marginal(dist.Beta(2, 5), eb.BinomialData([0, 4, 9, 77], trials), new_axes())
    edges = ax.patches[0].get_data().edges
    exact = 0
    for n in trials:
        k = np.arange(n + 1)
        exact += np.histogram(k / n, edges, weights=stats.betabinom.pmf(k, n, 2, 5))[0] / 4
    np.testing.assert_allclose(ax.lines[0].get_ydata() * np.diff(edges), exact, atol=2e-3)


@thorough
def test_variances_are_on_a_log_axis():
    prior, data = dist.ScaledInvChi2(6, 2), eb.VarianceData([0.1, 1, 2, 30], 4)
    axes = list(draw_all(prior, data))
    assert [ax.get_xscale() for ax in axes] == ["log"] * 4
    laws = stats.invgamma(3, scale=6), stats.f(4, 6, scale=2)
    for ax, law in zip(axes, laws, strict=False):
        at, density = curve(ax)
        np.testing.assert_allclose(density, law.pdf(at) * at * np.log(10), atol=0.02)


def test_many_units_are_thinned_and_an_outlier_leaves_room():
    x = np.append(np.random.default_rng(0).normal(0, 2, 100_000), 1e6)
    prior, data = dist.Normal(0, 1), eb.NormalData(x)
    ax = rendered(plot.shrinkage(prior, data, new_axes()))
    raw, shrunk = points(ax).T
    np.testing.assert_allclose(shrunk, raw / 2, atol=1e-12)
    assert len(raw) < 2000 and (raw.min(), raw.max()) == (x.min(), 1e6)
    left, middle, outlier = ax.transLimits.transform(
        ax.transScale.transform([[-6, 0], [6, 0], [1e6, 0]])
    )[:, 0]
    assert middle - left > 0.4 and 0 < left < outlier < 1

    lower, upper, ranks = segments(plot.intervals(prior, data, 0.9, ax=new_axes()))
    assert len(ranks) == 300 and (ranks[0], ranks[-1]) == (1, len(x))
    exact = stats.norm.interval(0.9, np.sort(x)[::-1][ranks.astype(int) - 1] / 2, 0.5**0.5)
    np.testing.assert_allclose([lower, upper], exact, atol=1e-8)


def test_a_second_cluster_is_not_taken_for_outliers():
    data = eb.NormalData(np.repeat([0, 20], [180, 20]) + np.linspace(-2, 2, 200))
    ax = plot.intervals(dist.Discrete([0, 20], [0.9, 0.1]), data, ax=new_axes())
    assert ax.get_xscale() == "linear"


def test_intervals_of_a_collapsed_fit_have_plain_labels_and_touch_no_settings():
    data = eb.NormalData([3, np.nan, 28, -3, 7], [15, 1, 16, 11, 9], missing="omit")
    fit, before = eb.fit(data, families.Normal()), dict.copy(matplotlib.rcParams)
    labels = pd.Series([r"$\bad{$", "gone", "$5 to $6", "_a", 7], index=[4, 3, 2, 1, 0])
    ax = new_axes()
    assert rendered(plot.intervals(fit, data, labels=labels, ax=ax)) is ax
    assert [text.get_text() for text in ax.get_yticklabels()] == ["$5 to $6", "7", r"$\bad{$", "_a"]
    expected = np.array(fit.interval(data))[:, [2, 4, 0, 3]]
    np.testing.assert_allclose(segments(ax)[:2], expected)
    assert dict.copy(matplotlib.rcParams) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, d: plot.prior(families.Normal()), "fit_or_prior must be"),
        (lambda p, d: plot.marginal(p, X), "data must be"),
        (lambda p, d: plot.marginal(p, eb.NormalData([])), "no units"),
        (lambda p, d: plot.marginal(dist.Discrete([-1], [1]), eb.PoissonData([1])), "outside"),
        (lambda p, d: plot.shrinkage(p, eb.CustomData(lambda t, x: -abs(x - t), X)), "CustomData"),
        (lambda p, d: plot.intervals(p, d, labels=["a"]), "labels needs"),
        (lambda p, d: plot.intervals(p, d, level=95), "level must"),
        (lambda p, d: plot.prior(dist.MultivariateNormal(0, np.eye(2))), "vector"),
        (lambda p, d: plot.intervals(p, eb.MultivariateNormalData([X], se=[X + 3])), "vector"),
        (lambda p, d: plot.prior(p, ax=[1]), "ax must"),
        (lambda p, d: jax.jit(plot.prior)(p), "traced"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(dist.Discrete([0, 1], [0.5, 0.5]), eb.NormalData(X))


@thorough
def test_matplotlib_is_imported_only_for_plots():
    code = (
        "import sys, ebjax as eb; assert 'matplotlib' not in sys.modules; import ebjax.plot;"
        "assert eb.plot.prior(eb.dist.Discrete([0], [1])).figure.number == 1"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def _cases():
    rng = np.random.default_rng(1)
    z, se = rng.normal(size=60), rng.lognormal(0, 0.3, 60)
    x = rng.normal(z + rng.choice([-2, 2], 60), se)
    normal, linear = eb.NormalData(x, se), eb.NormalData(x, se, covariates={"z": z})
    gaps = eb.NormalData(x, se, covariates=np.where(z > 1.5, np.nan, z), missing="omit")
    custom = families.Custom(lambda p, z: dist.Normal(p[0] * z[0], jnp.exp(p[1])), np.ones(2))
    return {
        "unimodal": (families.Unimodal(loc=0), normal),
        "location-scale": (families.LocationScale(families.NPMLE()), linear),
        "missing covariates": (families.Normal(loc=eb.Linear()), gaps),
        "custom": (custom, linear),
        "by unit": (families.Normal(loc=z), normal),
        "no counts": (families.Gamma(), eb.PoissonData(np.zeros(5))),
        "huge counts": (families.Gamma(), eb.PoissonData(10**9 + 10**5 * np.arange(-2, 3))),
        "all equal": (families.Normal(), eb.NormalData(np.full(5, 3.0))),
        "tiny": (families.Normal(), eb.NormalData(X * 1e-12, 1e-12)),
        "outlier": (families.Normal(), eb.NormalData(np.append(X, 1e6))),
        "float32": (families.Normal(), eb.NormalData(jnp.asarray(X))),
        "student": (dist.Discrete([-2, 2], [0.5, 0.5]), eb.StudentData(X, 1, [1, 2, 3, 9, np.inf])),
        "one exact unit": (dist.Normal(0, 1), eb.NormalData([1.0], 0.0)),
        "zero variance": (dist.ScaledInvChi2(4, 2), eb.VarianceData([0.0, 1, 2, 4], 4)),
        "booleans": (dist.PointMass(0.3), eb.BinomialData([True, False, False], 1)),
    }


@thorough
@pytest.mark.parametrize("name", _cases())
def test_every_plot_renders(name):
    source, data = _cases()[name]
    fit = eb.fit(data, source) if isinstance(source, families.Family) else source
    for ax in draw_all(fit, data):
        assert np.isfinite([ax.get_xlim(), ax.get_ylim()]).all() and rendered(ax).has_data()


@thorough
def test_intervals_of_custom_data():
    data = eb.CustomData(lambda theta, x: -((x - theta) ** 2) / 2, X)
    lower, upper, _ = segments(rendered(plot.intervals(dist.Normal(0, 1), data, ax=new_axes())))
    np.testing.assert_allclose((lower + upper) / 2, X[::-1] / 2, atol=1e-6)
