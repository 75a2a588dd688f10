"""The matrix counterpart of `log_gamma_mixture`, and the factorisation that it needs."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg, twofold
from conjax._numerics.elementary import accumulate, accumulate_product, divide, epsilon, expand, log1p, total
from conjax._numerics.gamma import log_gamma_mixture
from conjax._numerics.kernels import across_batch
from conjax._numerics.transforms import anywhere, loop
from conjax._numerics.twofold import Twofold, is_delicate


def quick_cholesky(*terms: Array) -> tuple[Array, Array]:
    """The Cholesky factor of the rounded sum, and which of its pivots are delicate."""
    root = linalg.cholesky(functools.reduce(jnp.add, terms))
    return root, is_delicate(root, functools.reduce(jnp.add, map(linalg.diagonal, terms)))


@jax.custom_jvp
def cholesky_of_sum(*terms: Twofold) -> Array:
    """The Cholesky factor of a sum, whose small directions survive even if rounding would lose them.

    Collinear data makes such a sum, and so does a prior mean far from the data.
    """
    quick, delicate = quick_cholesky(*(term.high for term in terms))

    def exact() -> Array:
        matrix = functools.reduce(Twofold.plus, terms)
        if quick.shape[-1] <= 8:
            return _compensated_cholesky(matrix)
        lost = is_delicate(quick, 2**-10 * linalg.diagonal(matrix.high))
        return lax.cond(anywhere(lost), _compensated_cholesky, functools.partial(_refined_cholesky, quick), matrix)

    return lax.cond(anywhere(delicate), exact, lambda: quick)


@cholesky_of_sum.defjvp
def _cholesky_of_sum_jvp(primals: tuple[Twofold, ...], tangents: tuple[Twofold, ...]) -> tuple[Array, Array]:
    root = cholesky_of_sum(*primals)
    return root, linalg.cholesky_tangent(root, functools.reduce(jnp.add, (change.high for change in tangents)))


def _refined_cholesky(near: Array, matrix: Twofold) -> Array:
    """From a factor that has a digit or more of every pivot. For a large matrix it is many times quicker."""
    residual = matrix.low - twofold.gram(near.mT, near.mT).beyond(matrix.high)
    return linalg.matmul(near, linalg.cholesky(linalg.identity_like(near) + linalg.whiten(near, residual)))


def _compensated_cholesky(matrix: Twofold) -> Array:
    index = jnp.arange(matrix.high.shape[-1])

    def eliminate(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        high, low, root = state
        column = jnp.where(index >= j, high[..., j] * lax.rsqrt(high[..., j, j, None]), 0)
        high, low = accumulate_product(high, low, -column[..., None], column[..., None, :])
        # What is left in column j is the rounding error of `column`. Eliminate that too, to first order.
        left = high[..., j] / column[..., j, None]
        left -= column * (left[..., j] / (2 * column[..., j]))[..., None]
        high, low = accumulate(high, low, -2 * linalg.symmetrize(linalg.outer(column, left)))
        return high, low, jnp.where(index == j, column[..., None], root)

    return loop(len(index), eliminate, (*accumulate(*matrix, 0.0), jnp.zeros_like(matrix.high)))[2]


def add_spike(matrix: Twofold, scatter: Twofold, weight: Array, gap: Array, summed: Array) -> Twofold:
    """matrix + scatter + w g gᵀ. It is exact if the scatter is, or if the spike dwarfs the `summed` scatters."""
    plain = lambda: across_batch(_add_rounded, matrix, scatter.high, weight, gap)
    needed = anywhere(weight[..., None] * gap**2 > 8 * summed) | anywhere(linalg.diagonal(scatter.low) != 0)
    return lax.cond(needed, lambda: matrix.plus(scatter).plus_outer(weight, gap), plain)


def _add_rounded(matrix: Twofold, scatter: Array, weight: Array, gap: Array) -> Twofold:
    return Twofold(*accumulate(*matrix, scatter + expand(weight, 2) * linalg.outer(gap, gap)))


def is_resolved(root: Array, diagonal: Array, summed: Array) -> Array:
    """Whether every pivot stands clear of rounding, in a matrix whose `diagonal` has `summed` from scatters."""
    noise = 32 * epsilon(root) * summed + (16 * epsilon(root)) ** 2 * diagonal
    return (linalg.diagonal(root) ** 2 > noise).all(-1)


def log_wishart_mixture(
    df: Array, scale: Twofold, count: Array, squares: Twofold, spike: tuple[Array, Array] | None = None
) -> Array:
    """ln E[|Λ|^(count/2) exp(−tr(Λ S)/2)] for Λ ~ Wishart(df, scale⁻¹), as one gamma mixture per Cholesky pivot.

    S is `squares`, plus w g gᵀ for a `spike` (w, g), which is kept apart as it can swamp the rest. The result is NaN if
    rounding `squares` would lose a direction.
    """
    scatter, diagonal = squares.high, linalg.diagonal(scale.high)
    before, after = cholesky_of_sum(scale), cholesky_of_sum(scale, squares)
    pivots, grown = linalg.diagonal(before) ** 2, linalg.diagonal(after) ** 2
    grown *= jnp.where(is_resolved(after, diagonal, linalg.diagonal(scatter)), 1.0, jnp.nan)[..., None]

    def exact_growth() -> Array:
        relative = twofold.whiten(before, squares, is_delicate(before, diagonal))
        coupling = jnp.tril(linalg.cholesky(linalg.identity_like(relative) + relative), -1)
        return pivots * (linalg.diagonal(relative) - total(coupling**2))

    # The rounding error of a difference of pivots is multiplied by df, which only a strong prior makes large.
    strong = df > 2 * (count + scatter.shape[-1])
    growth = lax.cond(anywhere(strong), exact_growth, lambda: grown - pivots)
    growth -= lax.stop_gradient(jnp.where((count == 0)[..., None] & (linalg.diagonal(scatter) == 0), growth, 0))
    if spike is not None:
        shares = spike[0][..., None] * linalg.solve_vector(after, spike[1]) ** 2
        earlier = linalg.sums_before(shares)
        growth += grown * divide(shares, 1 + earlier)
    return _sum_of_mixtures(df, pivots, count, growth)


def _sum_of_mixtures(df: Array, pivots: Array, count: Array, growth: Array) -> Array:
    """Pivots go first, as so long a formula is not vectorised along a short axis, or when fused into a sum."""
    rank = max(df.ndim, count.ndim, growth.ndim - 1)
    pivots, growth = (jnp.moveaxis(lax.broadcast_to_rank(a, rank + 1), -1, 0) for a in (pivots, growth))
    j = expand(jnp.arange(len(pivots), dtype=pivots.dtype), rank)
    terms = log_gamma_mixture((df - j) / 2, pivots / 2, count / 2, growth / 2) - j / 2 * log1p(divide(growth, pivots))
    return linalg.contract("j...,j", terms, jnp.ones(len(j), j.dtype))
