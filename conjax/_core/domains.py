"""The sets that fields and data live in, and smooth maps onto them from unconstrained arrays."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from conjax._numerics import linalg
from conjax._numerics.elementary import epsilon


class Domain(NamedTuple):
    description: str  # completes "must be ..."
    contains: Callable[[Array], Array]  # elementwise, or one answer per matrix
    constrain: Callable[[Array], Array] = jnp.asarray
    unconstrain: Callable[[Array], Array] = jnp.asarray
    is_matrix: bool = False


def _is_bounded(value: Array) -> Array:
    """Whether value < ∞. That very comparison, beside a test of the sign, compiles to a slow branch on every zero."""
    return value <= jnp.finfo(jnp.result_type(value, float)).max


def is_symmetric(matrix: Array) -> Array:
    """Symmetric up to the rounding that an inversion or a product leaves, which grows with the condition number."""
    scale = jnp.sqrt(jnp.abs(linalg.diagonal(matrix)))
    slack = epsilon(matrix) ** 0.4 * linalg.outer(scale, scale)
    return ((matrix == matrix.mT) | (jnp.abs(matrix - matrix.mT) <= slack)).all((-2, -1))


def _is_definite(matrix: Array) -> Array:
    return is_symmetric(matrix) & linalg.is_definite(matrix)


def is_zero(matrix: Array) -> Array:
    return (matrix == 0).all((-2, -1))


def is_infinite(matrix: Array) -> Array:
    """Whether a covariance is that of a flat prior: infinite on the diagonal and 0 off it."""
    return (matrix == linalg.diagonal_matrix(jnp.full(matrix.shape[-1], jnp.inf))).all((-2, -1))


def _from_log_cholesky(raw: Array) -> Array:
    """L Lᵀ, for L with log-diagonal diag(raw) and each row's other entries in units of its diagonal."""
    root = jnp.exp(linalg.diagonal(raw))[..., None] * (jnp.tril(raw, -1) + linalg.identity_like(raw))
    return linalg.matmul(root, root.mT) * margin(raw)


def margin(matrix: Array) -> Array:
    """A factor on the diagonal, undone by the inverse map, that keeps every image definite after rounding."""
    return 1 + (4 + 2 * matrix.shape[-1]) * epsilon(matrix) * linalg.identity_like(matrix)


def _to_log_cholesky(matrix: Array) -> Array:
    root = linalg.cholesky(matrix / margin(matrix))
    pivots = linalg.diagonal(root)
    return jnp.tril(root / pivots[..., None], -1) + linalg.diagonal_matrix(jnp.log(pivots))


REAL = Domain("finite", jnp.isfinite)
POSITIVE = Domain("positive and finite", lambda v: (v > 0) & _is_bounded(v), jnp.exp, jnp.log)
NON_NEGATIVE = Domain("non-negative and finite", lambda v: (v >= 0) & _is_bounded(v), jnp.exp, jnp.log)
NON_NEGATIVE_OR_INFINITE = Domain("non-negative", lambda v: v >= 0, jnp.exp, jnp.log)
POSITIVE_OR_INFINITE = Domain("positive", lambda v: v > 0, jnp.exp, jnp.log)
SHAPE = Domain("finite", jnp.isfinite, jnp.exp, jnp.log)  # positive when proper; reference priors go below 0
PROBABILITY = Domain("between 0 and 1", lambda v: (v >= 0) & (v <= 1))
BOOLEAN = Domain("True or False", lambda v: (v == 0) | (v == 1))

DEFINITE = Domain("symmetric and positive definite", _is_definite, _from_log_cholesky, _to_log_cholesky, True)
DEFINITE_OR_ZERO = DEFINITE._replace(contains=lambda m: _is_definite(m) | is_zero(m))
DEFINITE_OR_INFINITE = DEFINITE._replace(contains=lambda m: _is_definite(m) | is_infinite(m))
SCATTER = Domain(
    "symmetric and positive semi-definite",
    lambda m: is_symmetric(m) & linalg.is_semidefinite(m),
    is_matrix=True,
)
