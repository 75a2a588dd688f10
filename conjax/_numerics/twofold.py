"""Matrices in twice the precision, each held as its rounded value and the error of that.

A scatter of nearly collinear columns needs them. Rounding its entries changes a direction that has a share s of the
variance by 1e-7 / s in float32, and an evidence multiplies that by half the rows.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.elementary import accumulate, accumulate_product, epsilon, expand, ratio
from conjax._numerics.packing import Alone, AsOne, Runs
from conjax._numerics.transforms import zero_unless

_BLOCK = 4096  # with more rows, what `gram` rounds would not be small beside what it adds exactly


class Twofold(NamedTuple):
    """A value, which carries the derivative, and its rounding error."""

    high: Array
    low: Array

    @classmethod
    def of(cls, value: Array) -> "Twofold":
        return cls(value, jnp.zeros_like(value))

    def plus(self, other: tuple[Any, Any]) -> "Twofold":
        high, dropped = accumulate(self.high, 0.0, other[0])
        return Twofold(*accumulate(high, dropped + self.low + other[1], 0.0))

    def plus_outer(self, weight: Array, vector: Array) -> "Twofold":
        """Add w v vᵀ."""
        fixed = lax.stop_gradient(weight)  # its root has no derivative at 0
        spike = jnp.sqrt(jnp.abs(fixed))[..., None] * vector
        high = self.high + linalg.outer((weight - fixed)[..., None] * vector, vector)
        signed = jnp.sign(fixed)[..., None] * spike
        return Twofold(*accumulate_product(high, self.low, signed[..., None], spike[..., None, :]))

    def times(self, factor: Array) -> "Twofold":
        factor = expand(factor, 2)
        return Twofold(*accumulate_product(jnp.zeros_like(self.high), factor * self.low, factor, self.high))

    def total(self, over: Runs | AsOne | Alone) -> "Twofold":
        if isinstance(over, Alone):
            return self
        high = lax.stop_gradient(self.high)
        coarse = _on_grid(high, over.spread(over.total(jnp.abs(high), 2), 2), jnp.finfo(high.dtype).nmant - 1)
        return Twofold(*accumulate(over.total(coarse, 2), over.total(self.low, 2), over.total(self.high - coarse, 2)))

    def pooled(self) -> "Twofold":
        """The sum along the first axis."""
        return Twofold(*(jnp.moveaxis(part, 0, -3) for part in self)).total(AsOne())

    def symmetric(self) -> "Twofold":
        """With the lower triangle copied to the upper."""
        lower = jnp.tri(self.high.shape[-1], dtype=bool)
        return Twofold(*(jnp.where(lower, part, part.mT) for part in self))

    def beyond(self, rounded: Array) -> Array:
        """What `rounded`, another approximation of this matrix, misses of it."""
        return lax.stop_gradient((self.high - rounded) + self.low)

    def without(self, columns: Array) -> "Twofold":
        """With 0 in the flagged rows and columns, and the same derivative."""
        flagged = columns[..., None] | columns[..., None, :]
        return Twofold(*(part - lax.stop_gradient(jnp.where(flagged, part, 0)) for part in self))


def _on_grid(values: Array, size: Array, bits: int) -> Array:
    """Round to multiples of a power of two near size / 2^bits, whose sums are exact for as long as they are near it."""
    unit = lax.reduce_precision(size, jnp.finfo(size.dtype).nexp, 0) * 2.0**-bits
    return jnp.round(ratio(values, unit)) * unit


def gram(a: Array, b: Array) -> Twofold:
    """aᵀ b, for its value alone. The leading half of each factor's digits multiply and add without error (Ozaki)."""
    a, b = lax.stop_gradient((a, b))
    if (n := a.shape[-2]) > _BLOCK:
        blocks = -(-n // _BLOCK)
        padded = (jnp.pad(m, [(0, 0)] * (m.ndim - 2) + [(0, -n % blocks), (0, 0)]) for m in (a, b))
        return gram(*(m.reshape(*m.shape[:-2], blocks, -(-n // blocks), m.shape[-1]) for m in padded)).total(AsOne())
    bits = (jnp.finfo(a.dtype).nmant - 1) // 2
    a_high, b_high = (_on_grid(m, jnp.linalg.norm(m, axis=-2, keepdims=True), bits) for m in (a, b))
    rest = linalg.gram(a_high, b - b_high) + linalg.gram(a - a_high, b)
    return Twofold(*accumulate(linalg.gram(a_high, b_high), 0.0, rest))


def scatter(rows: Array, weights: Array | None = None) -> Twofold:
    """Σ w r rᵀ, for its value alone. Weights may be negative."""
    signed = rows if weights is None else jnp.sign(weights)[..., None] * rows
    scale = 1 if weights is None else jnp.sqrt(jnp.abs(weights))[..., None]
    return gram(scale * signed, scale * rows).symmetric()


def is_delicate(root: Array, diagonal: Array) -> Array:
    """For each pivot of a Cholesky factor, whether it is too small a share of the `diagonal` to bear its rounding."""
    return ~(linalg.diagonal(root) ** 2 > epsilon(root) ** 0.35 * diagonal)


def is_nearly_singular(matrix: Array, diagonal: Array | None = None) -> Array:
    """`is_delicate` for a scatter, by default beside its own diagonal. Columns of zeros are exact."""
    diagonal = linalg.diagonal(matrix) if diagonal is None else diagonal
    return is_delicate(linalg.cholesky(matrix + linalg.diagonal_matrix((diagonal == 0).astype(matrix.dtype))), diagonal)


def whiten(root: Array, matrix: Twofold, delicate: Array) -> Array:
    """L⁻¹ matrix L⁻ᵀ. Only the first solve cancels, so for a `delicate` L that one is corrected by its residual."""
    half = linalg.solve(root, matrix.high)
    fixed_root, fixed_half, (high, low) = lax.stop_gradient((root, half, matrix))
    correction = lambda: linalg.solve(fixed_root, low - gram(fixed_root.mT, fixed_half).beyond(high))
    return linalg.solve(root, (half + zero_unless(delicate, correction)).mT)


def trace(inverse: Array, precision: Array, matrix: Twofold, delicate: Array) -> Array:
    """tr(P matrix) for a `precision` P = WᵀW. The sum cancels if W, the `inverse`, is that of a `delicate` factor."""
    quick = (precision * matrix.high).sum((-2, -1))
    inverse, (high, low), rounded = lax.stop_gradient((inverse, matrix, quick))
    exact = lambda: (inverse * (gram(inverse.mT, high).high + linalg.matmul(inverse, low))).sum((-2, -1))
    return quick + zero_unless(delicate, lambda: exact() - rounded)
