"""Data as people hold it, and mistakes that people make."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import assert_close

import conjax as cj

VALUES = [3, 0, 4, 1]


@pytest.fixture
def prior():
    return cj.NormalGamma(0, 1, 2, 2)


@pytest.mark.float32
@pytest.mark.parametrize(
    "hold",
    [
        list, tuple, np.uint8, np.float16, pd.Series, pl.Series, pd.Categorical, np.ma.array,
        lambda v: pd.array(v, "Int64"), lambda v: pd.Series(v, dtype=object), lambda v: jnp.array(v, jnp.bfloat16),
        lambda v: np.array(v, ">f8"),
    ],
)  # fmt: skip
def test_every_container_gives_the_clean_result(prior, hold):
    posterior = prior.update(hold(VALUES))
    assert_close((posterior.loc, posterior.beta), (1.6, 8.6), rtol=1e-6)
    assert posterior.loc.dtype == np.float32


@pytest.mark.parametrize(
    "x",
    [pd.array([3, None, 4], "Int64"), pl.Series([3, None, 4]), np.ma.array([3, 9, 4], mask=[0, 1, 0]), [3, None, 4]],
)
def test_missing_values_point_to_where(prior, x):
    with pytest.raises(ValueError, match=r"`x`.*nan at index \[1\].*where="):
        prior.update(x)
    assert_close(prior.update(x, where=[True, False, True]).loc, 7 / 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.update(["1", "2"]), TypeError, "text '1'"),
        (lambda p: p.update(VALUES, groups=pd.Series(list("abab"))), TypeError, "`groups`.*factorize"),
        (lambda p: p.update(pd.Series(pd.date_range("2020", periods=2))), TypeError, "`x`"),
        (lambda p: p.update([[1, 2], [3]]), ValueError, "different lengths"),
        (lambda p: p.update(1.0), ValueError, r"x\[None\]"),
        (lambda p: p.update(VALUES, weight=VALUES), TypeError, "`weight`"),
        (lambda p: p.update(VALUES, weights=[1, 2]), ValueError, "4 rows, but `weights`"),
        (lambda p: p.update(VALUES, weights=[1, -2, 1, 1]), ValueError, "`weights`.*-2"),
        (lambda p: p.update(VALUES, where=VALUES), TypeError, "`where`"),
        (lambda p: p.update(VALUES, groups=[0, 0.5, 1, 1]), ValueError, "0.5"),
        (lambda p: p.update(VALUES, groups=VALUES, num_groups=4), ValueError, "0 to 3, but holds 4"),
        (lambda p: p.update(VALUES, groups=[0, 1, 2, 10**9]), ValueError, "factorize"),
        (lambda p: jax.jit(lambda g: p.update(VALUES, groups=g))(np.arange(4)), ValueError, "num_groups"),
        (lambda p: p.broadcast_to(4).update(VALUES), ValueError, r"x\[:, None\].*x\[None, :\]"),
        (lambda p: p.broadcast_to(4)[4], ValueError, "shape"),
        (lambda p: list(p), TypeError, "not a batch"),
        (lambda p: dataclasses.replace(p, beta=-1), ValueError, "`beta`.*-1"),
        (lambda p: dataclasses.replace(p, alpha=-1), ValueError, "`alpha`"),
        (lambda p: p.reference().marginals(), ValueError, "improper"),
        (lambda p: cj.BetaProbability(1, 1).update([2, 1]), ValueError, "exceed `trials`"),
        (lambda p: cj.GammaRate(1, 1).update([2, -1]), ValueError, "`counts`.*-1"),
        (lambda p: cj.GammaRate(1, 1).update(p.statistics(VALUES)), TypeError, "Totals"),
    ],
)
def test_mistakes_are_explained(prior, call, error, message):
    with pytest.raises(error, match=message):
        call(prior)


@pytest.mark.float32
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_timestamps_are_refused_unless_constant(prior, dtype):
    with pytest.raises(ValueError, match=r"offset.*jax_enable_x64"):
        prior.update(1_700_000_001 + np.array(VALUES, dtype))
    assert_close(prior.statistics(np.full(4, 1_700_000_001, dtype)).scatter, 0.0)


def test_python_numbers_do_not_widen_float32(prior):
    posterior, evidence = prior.condition(np.float32(VALUES), weights=np.arange(4))
    assert {leaf.dtype for leaf in jax.tree.leaves((posterior, evidence))} == {np.dtype("float32")}
    assert prior.update(VALUES).loc.dtype == np.float64


def test_a_group_by_goes_in_and_a_summary_comes_out(prior):
    frame = pd.DataFrame({"x": VALUES, "id": [0, 2, 0, 0]})
    totals = frame.groupby("id").x.agg(["count", "mean", "var"]).reindex(range(3)).fillna({"count": 0})
    posterior = prior.update(cj.Moments.from_variance(totals["count"], totals["mean"], totals["var"]))
    assert_close(posterior, prior.update(frame.x, groups=frame.id))
    table = pd.DataFrame(posterior.summary()).set_index(["batch", "parameter"])
    assert_close(table.loc[(0, "mean"), "mean"], 2.0)
    assert repr(posterior[1]) == "NormalGamma(loc=0.0, kappa=1.0, alpha=2.0, beta=2.0)"


@pytest.mark.parametrize("cls", [cj.NormalGamma, cj.NormalInverseGamma, cj.NormalInverseChiSquared])
def test_the_sum_of_squares_survives_zero_degrees_of_freedom(cls):
    halfway = cls.reference().update([1.0, 3.0], weights=[0.5, 0.5])
    assert_close(halfway.update([2.0, 2.0], weights=[1.0, 1.0]).to(cj.NormalGamma).beta, 0.5)


def test_other_forms_of_normal_mean():
    assert_close(cj.NormalMean.from_precision(1, 4, 2), cj.NormalMean(1, 0.25, 0.5))
    assert_close(cj.NormalMean.from_kappa(1, 0, 2).update(VALUES), cj.NormalMean(2, 0.5, 2))


def test_masks_and_missing_values_inside_lists(prior):
    for x in ([[np.ma.array(VALUES, mask=[0, 0, 1, 0])]], [3, pd.NA, 4]):
        with pytest.raises(ValueError, match="where="):
            prior.update(x)


def test_large_integers_keep_their_digits_beside_float32(prior):
    assert_close(prior.statistics(1_700_000_000 + np.array(VALUES), weights=np.ones(4, "f")).scatter, 10.0)


def test_lists_of_python_numbers_do_not_widen_float32():
    assert cj.DirichletProbabilities([1, 1]).update(np.ones((2, 2), "f")).concentration.dtype == np.float32
    assert cj.NormalRegression.reference(2, 1.0).update(np.eye(2, dtype="f"), np.ones(2, "f")).loc.dtype == np.float32


@pytest.mark.float32
def test_nearly_constant_exposures_are_not_timestamps():
    assert_close(cj.GammaRate(1, 1).update([1, 2, 3], np.diff(np.arange(4) * 0.1)).beta, 1.3, rtol=1e-6)


def test_the_slope_at_a_count_of_zero():
    slope = jax.jit(jax.grad(cj.GammaRate(2.0, 1.0).log_marginal_likelihood))
    assert_close(slope(np.array([0.0, 2, 3])), slope(np.array([1e-9, 2, 3])), atol=1e-5)


def test_a_posterior_keeps_the_shapes_and_types_that_a_loop_needs(prior):
    step = jax.jit(chex.assert_max_traces(lambda family, x: family.update(x), n=1))
    first = prior.update(np.ones((2, 3)))
    chex.assert_trees_all_equal_shapes_and_dtypes(first, step(step(first, np.ones((2, 3))), np.zeros((2, 3))))
