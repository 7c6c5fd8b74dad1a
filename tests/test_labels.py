"""What a container says beyond its numbers: labels, masks and nulls."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ebjax as eb
from ebjax import dist, families

A = pd.Series([1.0, 2.0, 3.0], index=list("abc"))
B = A[::-1]
FRAME = pd.DataFrame(np.random.default_rng(0).normal(0, 2, (60, 2)), columns=["u", "v"])
SWAPPED = FRAME[["v", "u"]]
STANDARD = dist.Normal(0, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: eb.NormalData(A, B),
        lambda: eb.PoissonData(A, weights=B),
        lambda: eb.NormalData(A, covariates=B.to_frame()),
        lambda: eb.NormalData([1, 2, 3], covariates={"p": A, "q": B}),
        lambda: eb.CustomData(lambda theta, p, q: theta * p * q, A, B),
        lambda: eb.MultivariateNormalData(A.to_frame(), se=B.to_frame()),
        lambda: eb.moderated_t(B, eb.VarianceData(A, 3), dist.ScaledInvChi2(3, 1)),
        lambda: eb.james_stein(A, loc=B),
        lambda: eb.fit(eb.NormalData(A), families.Normal(loc=B)),
        lambda: eb.fit(eb.NormalData(A), families.LocationScale(families.NPMLE(), 0, B)),
        lambda: eb.posterior(dist.Normal(B, 1), eb.NormalData(A)),
        lambda: eb.posterior(STANDARD, eb.NormalData(A)).cdf(B),
        lambda: eb.mixture_weights(A.to_frame(), B),
        lambda: eb.plot.intervals(STANDARD, eb.NormalData(A), labels=B),
        lambda: dist.Discrete(A, B / 6),
    ],
)
def test_labels_in_another_order_are_refused(call):
    with pytest.raises(ValueError, match=r"row 0 has the label 'c' in its index, where .* has 'a'"):
        call()


def test_which_labels_contradict_positions():
    numbered = A.reset_index(drop=True)
    for other in numbered, A.set_axis(list("xyz")), A.to_numpy():
        assert_array_equal(eb.NormalData(B, other).se, A)
    assert_array_equal(eb.NormalData(A.set_axis([0, 2, 5]), numbered).se, A)
    pairs = A.set_axis(pd.MultiIndex.from_arrays([[1, 1, 2], list("aba")]))
    for x, se in (numbered, numbered[::-1]), (A, A.set_axis(list("bcd"))), (pairs, pairs[::-1]):
        with pytest.raises(ValueError, match="has the label"):
            eb.NormalData(x, se)


@pytest.mark.parametrize(
    "call",
    [
        lambda: eb.MultivariateNormalData(FRAME, se=SWAPPED.abs()),
        lambda: eb.MultivariateNormalData(pl.from_pandas(FRAME), se=pl.from_pandas(SWAPPED.abs())),
        lambda: eb.MultivariateNormalData(FRAME, se=SWAPPED.std()),
        lambda: eb.MultivariateNormalData(FRAME, SWAPPED.cov()),
        lambda: dist.MultivariateNormal(FRAME.mean(), SWAPPED.cov()),
        lambda: eb.fit(eb.MultivariateNormalData(FRAME, se=1), families.Normal()).posterior(
            eb.MultivariateNormalData(SWAPPED, se=1)
        ),
    ],
)
def test_coordinates_in_another_order_are_refused(call):
    with pytest.raises(ValueError, match=r"coordinate 0 is labelled 'v', where .* has 'u'"):
        call()


def test_coordinates_with_other_names_go_by_position():
    data = eb.MultivariateNormalData(FRAME, se=FRAME.abs().add_suffix("_se"))
    assert_allclose(data.cov[:, 1, 1], FRAME["v"] ** 2)


def test_columns_labelled_by_numbers():
    def slopes(labels, columns):
        data = eb.NormalData(2 * FRAME["u"], covariates=FRAME.set_axis(labels, axis=1))
        return dict(eb.fit(data, families.Normal(eb.Linear(columns), 1)).parameters["loc"])

    with pytest.raises(ValueError, match="position of the column labelled 0, and the label of"):
        slopes([1, 0], [1])
    assert_allclose([slopes([1, 0], ["1"])["1"], slopes([2019, 2020], [2019])["2019"]], 2)
    with pytest.raises(ValueError, match="column 'intercept' has the name"):
        slopes(["intercept", "v"], None)
    with pytest.raises(ValueError, match="names or positions"):
        eb.Linear([True, False])


def test_a_covariate_may_have_the_name_of_the_default_trend():
    fit = eb.fit(eb.NormalData(2 * FRAME["u"], covariates={"log se": FRAME["u"]}))
    assert_allclose([*fit.parameters["loc"].values()], [0, 2], atol=0.05)


MASKED = np.ma.array([1.0, 99.0], mask=[False, True])
CODED = pa.array([1.0, None]).dictionary_encode()


@pytest.mark.parametrize(
    "table",
    [
        [MASKED, MASKED],
        [list(MASKED), list(MASKED)],
        pd.Series([MASKED, MASKED]),
        [pa.chunked_array([CODED])] * 2,
        [list(pa.array([1, None]))] * 2,
        pa.array([[1, None]] * 2, pa.list_(pa.int64(), 2)),
        pl.Series([[1, None]] * 2),
        pa.table({"a": [1, 1], "b": pa.chunked_array([CODED[1:], CODED[1:]])}),
    ],
)
def test_nulls_inside_containers_are_missing(table):
    data = eb.MultivariateNormalData(table, se=1, missing="omit")
    assert_array_equal(data.x, [[1, np.nan]] * 2)


def test_a_null_in_a_chunked_column_is_named():
    with pytest.raises(ValueError, match="x: row 1 is missing"):
        eb.NormalData(pa.chunked_array([CODED, CODED]))
