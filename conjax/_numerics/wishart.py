"""The matrix counterpart of `log_gamma_mixture`, and the factorisation that it needs."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.elementary import accumulate, accumulate_product, divide, epsilon, expand, log1p, total
from conjax._numerics.gamma import log_gamma_mixture
from conjax._numerics.transforms import anywhere, loop


@jax.custom_jvp
def cholesky_of_sum(large: Array, small: Array, low: Array) -> Array:
    """The Cholesky factor of a sum, whose small directions survive even if rounding the sum would lose them.

    A prior mean far from the data puts such a spike in a Wishart's scale. `low` is the rounding error of `large`.
    """
    quick = linalg.cholesky(large + small)
    clear = linalg.diagonal(quick) ** 2 > epsilon(quick) ** 0.35 * (linalg.diagonal(large) + linalg.diagonal(small))
    return lax.cond(anywhere(~clear), lambda: _compensated_cholesky(large, small, low), lambda: quick)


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


def add_spike(
    matrix: tuple[Array, Array], scatter: Array, weight: Array, gap: Array, summed: Array
) -> tuple[Array, Array]:
    """matrix + scatter + w g gᵀ, with its rounding error. A spike that dwarfs the `summed` scatters is exact."""
    plain = lambda: accumulate(*matrix, scatter + expand(weight, 2) * linalg.outer(gap, gap))

    def exact() -> tuple[Array, Array]:
        fixed = lax.stop_gradient(weight)  # its root has no derivative at 0
        spike = jnp.sqrt(fixed)[..., None] * gap
        high, low = accumulate(matrix[0], 0.0, scatter + expand(weight - fixed, 2) * linalg.outer(gap, gap))
        return accumulate_product(high, low + matrix[1], spike[..., None], spike[..., None, :])

    dwarfs = weight[..., None] * gap**2 > 8 * summed
    return lax.cond(anywhere(dwarfs), exact, plain)


def is_resolved(root: Array, diagonal: Array, summed: Array) -> Array:
    """Whether every pivot stands clear of rounding, in a matrix whose `diagonal` has `summed` from scatters."""
    noise = 32 * epsilon(root) * summed + (16 * epsilon(root)) ** 2 * diagonal
    return (linalg.diagonal(root) ** 2 > noise).all(-1)


def log_wishart_mixture(
    df: Array, scale: tuple[Array, Array], count: Array, scatter: Array, spike: tuple[Array, Array] | None = None
) -> Array:
    """ln E[|Λ|^(count/2) exp(−tr(Λ S)/2)] for Λ ~ Wishart(df, scale⁻¹), as one gamma mixture per Cholesky pivot.

    `scale` comes with its rounding error. S is `scatter`, plus w g gᵀ for a `spike` (w, g), which is kept apart as it
    can swamp the rest. The result is NaN if the rounding error of `scatter` would decide it.
    """
    before, after = (cholesky_of_sum(scale[0], added, scale[1]) for added in (jnp.zeros_like(scale[0]), scatter))
    pivots, grown = linalg.diagonal(before) ** 2, linalg.diagonal(after) ** 2
    grown *= jnp.where(is_resolved(after, linalg.diagonal(scale[0]), linalg.diagonal(scatter)), 1.0, jnp.nan)[..., None]

    def exact_growth() -> Array:
        relative = linalg.whiten(before, scatter)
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
