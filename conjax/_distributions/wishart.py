"""Distributions of positive definite matrices, through Bartlett's decomposition."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.checks import require, spoil_events
from conjax._core.domains import DEFINITE, POSITIVE, is_symmetric
from conjax._core.inputs import Input
from conjax._core.tree import Leaf, field, private
from conjax._distributions.base import Distribution, Shape, as_shape, formula, sampler
from conjax._distributions.gamma import Gamma, InverseGamma
from conjax._numerics import linalg
from conjax._numerics.elementary import LOG_2PI, expand


class _Bartlett(Distribution):
    """A Wishart(df, I) is A Aᵀ, for a lower triangular A with χ's on its diagonal and normals below."""

    df: Leaf = field(POSITIVE)
    scale: Leaf = field(DEFINITE, "dd")
    _root: Array = private("dd")  # the Cholesky factor of `scale`, where a family had a more exact one

    def _factor(self) -> Array:
        return linalg.cholesky(self.scale) if self._root is None else self._root

    @property
    def _size(self) -> int:
        return self.scale.shape[-1]

    def _consistent(self) -> Array:
        return require(self.df > self._size - 1, f"`df` must exceed d − 1 = {self._size - 1}, but holds {{}}.", self.df)

    def _pivots(self) -> Gamma:
        """The distribution of A's squared diagonal."""
        df = jnp.broadcast_to(self.df, self.batch_shape)[..., None] - jnp.arange(self._size, dtype=self.df.dtype)
        return Gamma._make(df / 2, jnp.full_like(df, 0.5))

    def _sample_standard(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        normals = jax.random.normal(first, (*as_shape(shape), *self.batch_shape, *self.scale.shape[-2:]), self.df.dtype)
        return jnp.tril(normals, -1) + linalg.diagonal_matrix(jnp.sqrt(self._pivots().sample(second, shape)))

    def _log_prob_standard(self, a: Array) -> Array:
        """The Wishart(df, I) density at A Aᵀ. Unlike the textbook form, no term grows with df."""
        d, pivots = self._size, linalg.diagonal(a)
        normals = -((jnp.tril(a, -1) ** 2).sum((-2, -1)) + d * (d - 1) / 2 * LOG_2PI) / 2
        jacobian = jnp.arange(d - 1, -1, -1, dtype=a.dtype) * jnp.log(pivots)
        return (self._pivots().log_prob(pivots**2) - jacobian).sum(-1) + normals

    def _sample_root(self, key: Array, shape: Shape) -> Array:
        """The Cholesky factors of draws."""
        raise NotImplementedError

    def _log_prob_at_root(self, root: Array) -> Array:
        raise NotImplementedError

    def _diagonal(self) -> Any:
        """The scalar distributions of the diagonal."""
        raise NotImplementedError

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        root = self._sample_root(key, shape)
        return linalg.symmetrize(linalg.matmul(root, root.mT))

    @formula
    def log_prob(self, x: Input) -> Array:
        """The log density, which is −inf unless `x` is symmetric and positive definite."""
        if x.shape[-2:] != self.scale.shape[-2:]:
            raise ValueError(f"`x` must end in the shape {self.scale.shape[-2:]}, but has shape {x.shape}.")
        outside = ~(
            is_symmetric(x) & jnp.isfinite(linalg.cholesky(jax.lax.stop_gradient(x))).all((-2, -1))
        ) & ~jnp.isnan(x).any((-2, -1))
        root = linalg.cholesky(jnp.where(expand(outside, 2), linalg.identity_like(x), linalg.symmetrize(x)))
        return jnp.where(outside, -jnp.inf, self._log_prob_at_root(root))

    @formula
    def interval(self, level: Input) -> tuple[Array, Array]:
        """Central intervals of the diagonal. The other elements have no closed form, and are NaN."""
        on_diagonal = jnp.eye(self._size, dtype=bool)
        lower, upper = (jnp.where(on_diagonal, end[..., None], jnp.nan) for end in self._diagonal().interval(level))
        return lower, upper

    def _products(self) -> tuple[Array, Array]:
        """Sᵢⱼ² and Sᵢᵢ Sⱼⱼ."""
        return self.scale**2, linalg.outer(linalg.diagonal(self.scale), linalg.diagonal(self.scale))


class Wishart(_Bartlett):
    """The scatter of `df` draws from N(0, scale), as in SciPy."""

    def _sample_root(self, key: Array, shape: Shape) -> Array:
        return linalg.matmul(self._factor(), self._sample_standard(key, shape))

    def _log_prob_at_root(self, root: Array) -> Array:
        own = self._factor()
        return self._log_prob_standard(linalg.solve(own, root)) - (self._size + 1) / 2 * linalg.log_determinant(own)

    def _diagonal(self) -> Gamma:
        return Gamma._make(self.df[..., None] / 2, 0.5 / linalg.diagonal(self.scale))

    @property
    @formula
    def mean(self) -> Array:
        return expand(self.df, 2) * self.scale

    @property
    @formula
    def variance(self) -> Array:
        """The variance of each element."""
        return expand(self.df, 2) * sum(self._products())

    @property
    @formula
    def mode(self) -> Array:
        spare = self.df - self._size - 1
        return spoil_events(expand(spare, 2) * self.scale, spare >= 0, 2)


class InverseWishart(_Bartlett):
    """The inverse of a Wishart(df, scale⁻¹), as in SciPy."""

    def _sample_root(self, key: Array, shape: Shape) -> Array:
        standard = _flip(self._sample_standard(key, shape))
        return linalg.solve(standard, self._factor().mT, transpose=True).mT

    def _log_prob_at_root(self, root: Array) -> Array:
        own = self._factor()
        jacobian = (self._size + 1) * (linalg.log_determinant(own) / 2 - linalg.log_determinant(root))
        return self._log_prob_standard(_flip(linalg.solve(root, own))) + jacobian

    def _diagonal(self) -> InverseGamma:
        return InverseGamma._make((self.df[..., None] - self._size + 1) / 2, linalg.diagonal(self.scale) / 2)

    def _moment(self, spare: Array, value: Array) -> Array:
        """A moment that exists if `spare` is positive. If not, it is infinite on the diagonal and undefined off it."""
        return jnp.where(spare > 0, value, jnp.where(jnp.eye(self._size, dtype=bool) & (spare <= 0), jnp.inf, jnp.nan))

    @property
    @formula
    def mean(self) -> Array:
        spare = expand(self.df, 2) - self._size - 1
        return self._moment(spare, self.scale / spare)

    @property
    @formula
    def variance(self) -> Array:
        """The variance of each element."""
        f = expand(self.df, 2) - self._size
        squares, products = self._with(scale=self.scale / (f - 1))._products()
        return self._moment(f - 3, ((f + 1) * squares + (f - 1) * products) / (f * (f - 3)))

    @property
    @formula
    def mode(self) -> Array:
        return self.scale / (expand(self.df, 2) + self._size + 1)


def _flip(lower: Array) -> Array:
    """Reflect in the anti-diagonal, which turns B with Bᵀ B into A with A Aᵀ in reversed coordinates."""
    return lower.mT[..., ::-1, ::-1]
