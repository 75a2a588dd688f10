"""The matrix counterpart of `log_gamma_mixture`."""

import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.elementary import divide, log1p
from conjax._numerics.gamma import log_gamma_mixture
from conjax._numerics.kernels import anywhere


def log_wishart_mixture(
    df: Array, scale: Array, count: Array, scatter: Array, spike: tuple[Array, Array] | None = None
) -> Array:
    """ln E[|Λ|^(count/2) exp(−tr(Λ S)/2)] for Λ ~ Wishart(df, scale⁻¹), as one gamma mixture per Cholesky pivot.

    S is `scatter`, plus w g gᵀ for a `spike` (w, g). That is kept apart as it can be large enough to swamp the rest.
    """
    before, after = linalg.cholesky(scale), linalg.cholesky(scale + scatter)
    pivots, grown = linalg.diagonal(before) ** 2, linalg.diagonal(after) ** 2

    def exact_growth() -> Array:
        relative = linalg.whiten(before, scatter)
        coupling = jnp.tril(linalg.cholesky(linalg.identity_like(relative) + relative), -1)
        return pivots * (linalg.diagonal(relative) - (coupling**2).sum(-1))

    # The rounding error of a difference of pivots is multiplied by df, which only a strong prior makes large.
    strong = df > 16 * (count + scale.shape[-1])
    growth = lax.cond(anywhere(strong), exact_growth, lambda: grown - pivots)
    growth -= lax.stop_gradient(jnp.where((count == 0)[..., None] & (linalg.diagonal(scatter) == 0), growth, 0))
    if spike is not None:
        shares = spike[0][..., None] * linalg.solve_vector(after, spike[1]) ** 2
        earlier = jnp.cumsum(jnp.concatenate([jnp.zeros_like(shares[..., :1]), shares[..., :-1]], -1), -1)
        growth += grown * divide(shares, 1 + earlier)
    j = jnp.arange(scale.shape[-1], dtype=scale.dtype)
    mixtures = log_gamma_mixture((df[..., None] - j) / 2, pivots / 2, count[..., None] / 2, growth / 2)
    return (mixtures - j / 2 * log1p(divide(growth, pivots))).sum(-1)
