"""Where evidence maximisation starts for a regression."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from conjax._numerics import linalg
from conjax._numerics.elementary import ratio
from conjax._statistics.overview import typical
from conjax._statistics.regression import Observations


def _batch_mean(values: Array, event_axes: int) -> Array:
    return values.mean(tuple(range(values.ndim - event_axes)))


def column_sizes(columns: Array) -> Array:
    """Each column's positive sum of squares in an average member."""
    sizes = _batch_mean((columns**2).sum(-1), 1)
    return jnp.where(sizes > 0, sizes, typical(sizes))


def _definite(matrix: Array, share: float) -> Array:
    scale = linalg.diagonal(matrix)
    return matrix + linalg.diagonal_matrix(jnp.where(scale > 0, share * scale, typical(scale)))


def noise_covariance(data: Observations) -> Array:
    """That of the least-squares residuals or, failing those, a share of the targets'."""
    (design, *_), (p, k) = data.rows(data.mean()), data.sizes
    targets = design.columns()[1]
    residual = _batch_mean(data.residual.high * jnp.ones((k, k), targets.dtype), 2)
    within = ratio(residual, jnp.maximum(data.count - p - 1, 0).mean())
    total = ratio(residual + _batch_mean(design.products((targets, targets))[0], 2), data.count.mean())
    return _definite(jnp.where((linalg.diagonal(within) > 0).all(), within, total / 4), 1e-2)


def for_family(family: Any, data: Observations) -> list[dict[str, Array]]:
    """The pooled least-squares coefficients, under g-priors of several widths."""
    first, design = int(family.fit_intercept), data.rows(data.mean() if family.fit_intercept else None)[0]
    x, y = design.columns()
    xx, xy = (_batch_mean(product, 2) for product in design.products((x[..., first:, :],) * 2, (x[..., first:, :], y)))
    precision, noise = _definite(xx, 1e-4), noise_covariance(data)
    inverse = linalg.inverse_root(linalg.cholesky(precision))
    covariance, unit = linalg.gram(inverse, inverse), 1 if family._noise_weight() is None else noise[0, 0]
    shared = {
        "loc": family._outputs(linalg.matmul(covariance, xy)),
        "unit": family._outputs(jnp.sqrt(linalg.outer(linalg.diagonal(covariance), linalg.diagonal(noise)))),
    }
    return [
        shared
        | {family._covariance_name: g * unit * covariance, family._precision_name: precision / (g * unit)}
        | family._noise_start(noise, strength)
        for g, strength in ((0.3, 3.0), (3.0, 3.0), (30.0, 3.0), (1e3, 3.0), (1e5, 3.0), (10.0, 0.5), (10.0, 30.0))
    ]
