"""The matrix counterpart of `log_gamma_mixture`, and the factorisation that it needs."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg, twofold
from conjax._numerics.elementary import accumulate, accumulate_product, divide, epsilon, expand, log1p, total
from conjax._numerics.gamma import log_gamma_mixture
from conjax._numerics.transforms import anywhere, loop
from conjax._numerics.twofold import Twofold, is_delicate


def quick_cholesky(large: Array, small: Array) -> tuple[Array, Array]:
    """The Cholesky factor of the rounded sum, and which of its pivots are delicate."""
    root = linalg.cholesky(large + small)
    return root, is_delicate(root, linalg.diagonal(large) + linalg.diagonal(small))


@jax.custom_jvp
def cholesky_of_sum(large: Array, small: Array, low: Array) -> Array:
    """The Cholesky factor of a sum, whose small directions survive even if rounding the sum would lose them.

    Collinear data makes such a sum, and so does a prior mean far from the data. `low` is the terms' rounding error.
    """
    quick, delicate = quick_cholesky(large, small)
    return lax.cond(anywhere(delicate), lambda: _compensated_cholesky(large, small, low), lambda: quick)


@cholesky_of_sum.defjvp
def _cholesky_of_sum_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    root = cholesky_of_sum(*primals)
    return root, linalg.cholesky_tangent(root, tangents[0] + tangents[1])


def _compensated_cholesky(large: Array, small: Array, low: Array) -> Array:
    index = jnp.arange(large.shape[-1])

    def eliminate(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        high, low, root = state
        column = jnp.where(index >= j, high[..., j] * lax.rsqrt(high[..., j, j, None]), 0)
        high, low = accumulate_product(high, low, -column[..., None], column[..., None, :])
        # What is left in column j is the rounding error of `column`. Eliminate that too, to first order.
        left = high[..., j] / column[..., j, None]
        left -= column * (left[..., j] / (2 * column[..., j]))[..., None]
        high, low = accumulate(high, low, -2 * linalg.symmetrize(linalg.outer(column, left)))
        return high, low, jnp.where(index == j, column[..., None], root)

    high, dropped = accumulate(large, 0.0, small)
    return loop(len(index), eliminate, (*accumulate(high, dropped, low), jnp.zeros_like(high)))[2]


def add_spike(matrix: Twofold, scatter: Twofold, weight: Array, gap: Array, summed: Array) -> Twofold:
    """matrix + scatter + w g gᵀ. It is exact if the scatter is, or if the spike dwarfs the `summed` scatters."""
    plain = lambda: Twofold(*accumulate(*matrix, scatter.high + expand(weight, 2) * linalg.outer(gap, gap)))
    needed = anywhere(weight[..., None] * gap**2 > 8 * summed) | anywhere(linalg.diagonal(scatter.low) != 0)
    return lax.cond(needed, lambda: matrix.plus(scatter).plus_outer(weight, gap), plain)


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
    before = cholesky_of_sum(scale.high, jnp.zeros_like(scale.high), scale.low)
    after = cholesky_of_sum(scale.high, scatter, scale.low + squares.low)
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
    j = jnp.arange(scatter.shape[-1], dtype=scatter.dtype)
    mixtures = log_gamma_mixture((df[..., None] - j) / 2, pivots / 2, count[..., None] / 2, growth / 2)
    terms = mixtures - j / 2 * log1p(divide(growth, pivots))
    return linalg.contract("...j,j", terms, jnp.ones_like(j))  # fused into a sum, the terms would not be vectorised
