"""Rough figures for a whole batch of moments, from which evidence maximisation starts."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from conjax._core.domains import POSITIVE
from conjax._numerics import linalg
from conjax._numerics.elementary import expand, ratio


class Overview(NamedTuple):
    """Per coordinate. The variances are positive, whatever the data."""

    mean: Array
    within: Array  # the pooled variance within members
    between: Array  # the variance of the members' means
    typical_within: Array  # geometric means, which heavy tails do not dominate
    typical_between: Array


def typical(values: Array, axes: Any = None, otherwise: Array | float = 1.0) -> Array:
    """The geometric mean of the positive, finite values."""
    usable = POSITIVE.contains(values)
    mean = jnp.log(jnp.where(usable, values, 1)).sum(axes) / jnp.maximum(usable.sum(axes), 1).astype(values.dtype)
    return jnp.where(usable.any(axes), jnp.exp(mean), otherwise)


def overview(moments: Any) -> Overview:
    moments = moments._full()
    axes = tuple(range(len(moments.batch_shape)))
    count, squares = expand(moments.count, moments._axes), moments._squares(moments.scatter)
    seen, spare = jnp.minimum(count, 1), jnp.maximum(count - 1, 0)
    average = lambda values: ratio((seen * values).sum(axes), seen.sum(axes))
    mean = average(moments.mean)
    gaps = seen * (moments.mean - mean) ** 2
    within, between = ratio(squares.sum(axes), spare.sum(axes)), average(gaps)
    first_positive = lambda a, b: jnp.where(a > 0, a, b)
    between = first_positive(between, first_positive(within, first_positive(mean**2, 1)))
    within = first_positive(within, between)
    # The geometric mean of a χ² with one degree of freedom is 0.28.
    return Overview(
        mean, within, between, typical(ratio(squares, spare), axes, within), typical(gaps / 0.28, axes, between)
    )


def covariances(moments: Any) -> tuple[Array, Array]:
    """Positive definite counterparts of `within` and `between`, for vector moments."""
    seen, moments = overview(moments), moments._full()
    d, count = len(seen.mean), moments.count.reshape(-1)
    gaps = jnp.minimum(count, 1)[:, None] * (moments.mean.reshape(-1, d) - seen.mean)
    within = ratio(moments.scatter.reshape(-1, d, d).sum(0), jnp.maximum(count - 1, 0).sum())
    between = ratio(linalg.gram(gaps, gaps), jnp.minimum(count, 1).sum())
    mend = lambda matrix, fallback: 0.99 * matrix + linalg.diagonal_matrix(fallback - 0.99 * linalg.diagonal(matrix))
    return mend(within, seen.within), mend(between, seen.between)
