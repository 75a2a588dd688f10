"""The multivariate normal and t distributions, and the matrix t."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.checks import require, spoil_events
from conjax._core.domains import DEFINITE, POSITIVE, REAL
from conjax._core.inputs import Input
from conjax._core.tree import Leaf, field, hidden, private
from conjax._distributions.base import Distribution, Shape, as_shape, formula, pointwise, sampler
from conjax._distributions.gamma import Gamma
from conjax._distributions.normal import Normal, StudentT
from conjax._distributions.wishart import InverseWishart
from conjax._numerics import linalg
from conjax._numerics.elementary import LOG_2PI, deviation, divide, expand, total
from conjax._numerics.gamma import log_gamma_mixture
from conjax._numerics.twofold import Twofold
from conjax._numerics.wishart import log_wishart_mixture

Indices = int | Sequence[int] | Array


class _Scaled(Distribution):
    """A location plus noise that is shaped by the positive definite matrix in the field `_matrix_name`."""

    _matrix_name: ClassVar[str]
    _event_axes = 1
    _scratch = 1

    # A triangular root of that matrix, where a family had one: it is cheaper, and has twice the digits.
    # A zero on its diagonal is a coordinate that is fixed.
    _root: Array = private("dd")
    _upper: bool = hidden(False)

    @property
    def _matrix(self) -> Array:
        return vars(self)[self._matrix_name]

    @classmethod
    def _from_root(cls, root: Array, upper: bool = False, **fields: Array) -> Self:
        return cls._make(**fields, **{cls._matrix_name: linalg.matmul(root, root.mT)}, _root=root, _upper=upper)

    def _factor(self) -> Array:
        if self._root is not None:
            return self._root
        root = linalg.cholesky(self._matrix)
        message = (
            f"`{self._matrix_name}` is singular, so there is no joint density. Use fewer, independent coordinates."
        )
        ok = linalg.has_full_rank(root)
        require(ok | jnp.isnan(self._matrix).any((-2, -1)), message)
        return spoil_events(root, ok, 2)

    def _whiten(self, deviations: Array) -> tuple[Array, Array, Array]:
        """Whitened columns; the number of free coordinates; and ln |root|, or infinity if a fixed one deviates."""
        root = self._factor()
        root, deviations = (root[..., ::-1, ::-1], deviations[..., ::-1, :]) if self._upper else (root, deviations)
        fixed = linalg.diagonal(root) == 0
        root += linalg.diagonal_matrix(fixed.astype(root.dtype))
        outside = (fixed[..., None] & (deviations != 0)) | jnp.isinf(deviations)
        log_root = jnp.where(total(total(outside)), jnp.inf, linalg.log_determinant(root) / 2)
        return (
            linalg.solve(root, jnp.where(jnp.isinf(deviations), 0, deviations)),
            (~fixed).sum(-1).astype(root.dtype),
            log_root,
        )

    def _deviations(self, x: Array) -> Array:
        loc = vars(self)["loc"]
        if x.shape[x.ndim - self._event_axes :] != (event := loc.shape[loc.ndim - self._event_axes :]):
            raise ValueError(f"`x` must end in the shape {event}, but has shape {x.shape}.")
        return x - loc

    def _elements(self) -> Any:
        """The scalar distribution of each element."""
        raise NotImplementedError

    @property
    @formula
    def mean(self) -> Array:
        return self._elements().mean

    @property
    @formula
    def variance(self) -> Array:
        """The variance of each element."""
        return self._elements().variance

    @property
    @formula
    def mode(self) -> Array:
        return self._elements().mode

    @formula
    def interval(self, level: Input) -> tuple[Array, Array]:
        """The central interval of each element, as `(lower, upper)`."""
        return self._elements().interval(level)


class _Elliptical(_Scaled):
    """What the multivariate normal and t share."""

    def _like(self, loc: Array, matrix: Array) -> Self:
        return self._with(loc=loc, **{self._matrix_name: matrix}, _root=None, _upper=False)

    def _scalar(self, loc: Array, scale: Array, axes: int) -> Any:
        raise NotImplementedError

    def _given(self, squares: Array, count: int) -> Self:
        """Account for `count` observed coordinates with this Mahalanobis distance."""
        return self

    def _elements(self) -> Any:
        return self._scalar(vars(self)["loc"], deviation(linalg.diagonal(self._matrix)), 1)

    def _noise(self, key: Array, shape: Shape) -> Array:
        loc = vars(self)["loc"]
        draws = jax.random.normal(key, (*as_shape(shape), *self.batch_shape, loc.shape[-1]), loc.dtype)
        return linalg.matvec(self._factor(), draws)

    def _coordinates(self, indices: Any) -> list[int]:
        size, listed = self._matrix.shape[-1], list(indices) if isinstance(indices, tuple) else [indices]
        if not all(type(i) is int for i in listed):
            raise TypeError(f"`indices` must be an integer or a list of integers, but is {indices}.")
        if not all(-size <= i < size for i in listed) or len({i % size for i in listed}) < len(listed):
            raise ValueError(f"`indices` must be distinct and below the dimension {size}, but is {indices}.")
        return [i % size for i in listed]

    def _select(self, coordinates: list[int]) -> tuple[Array, Array]:
        index = jnp.array(coordinates, int)
        return vars(self)["loc"][..., index], self._matrix[..., index[:, None], index]

    @functools.partial(formula, static=("indices",))
    def marginal(self, indices: Indices) -> Any:
        """The distribution of these coordinates. One integer gives a scalar distribution."""
        loc, matrix = self._select(self._coordinates(indices))
        if isinstance(indices, int):
            return self._scalar(loc[..., 0], deviation(matrix[..., 0, 0]), 0)
        return self._like(loc, matrix)

    @functools.partial(formula, static=("indices",))
    def conditional(self, indices: Indices, values: Input) -> Self:
        """The distribution of the other coordinates, in order, given that these take `values`."""
        given, values = self._coordinates(indices), values[..., None] if isinstance(indices, int) else values
        if values.shape[-1:] != (count := len(given),):
            raise ValueError(f"`values` must have shape (..., {count}), one for each index, but has {values.shape}.")
        loc, matrix = self._select(given + [i for i in range(self._matrix.shape[-1]) if i not in given])
        root = self._like(loc, matrix)._factor()
        whitened = linalg.solve_vector(root[..., :count, :count], values - loc[..., :count])
        rest = root[..., count:, count:]
        moved = loc[..., count:] + linalg.matvec(root[..., count:, :count], whitened)
        return self._like(moved, linalg.matmul(rest, rest.mT))._given((whitened**2).sum(-1), count)

    @formula
    def affine(self, matrix: Input, shift: Input = 0) -> Any:
        """The distribution of `matrix @ x + shift`. A vector, such as a contrast, gives a scalar distribution."""
        if matrix.shape[-1:] != (size := self._matrix.shape[-1],):
            raise ValueError(f"`matrix` must have shape ({size},) or (..., m, {size}), but has shape {matrix.shape}.")
        rows = jnp.atleast_2d(matrix)
        loc, mapped = linalg.matvec(rows, vars(self)["loc"]), linalg.matmul(rows, self._factor())
        product = linalg.matmul(mapped, mapped.mT)
        if matrix.ndim == 1:
            return self._scalar(loc[..., 0] + shift, deviation(product[..., 0, 0]), 0)
        return self._like(loc + shift, product)


class MultivariateNormal(_Elliptical):
    """The Gaussian distribution of a vector."""

    loc: Leaf = field(REAL, "d")
    covariance: Leaf = field(DEFINITE, "dd")

    _matrix_name = "covariance"

    def _scalar(self, loc: Array, scale: Array, axes: int) -> Normal:
        return Normal._make(loc, scale)

    @pointwise
    def log_prob(self, x: Input) -> Array:
        whitened, size, log_root = self._whiten(self._deviations(x)[..., None])
        return -(size * LOG_2PI + total(whitened[..., 0] ** 2)) / 2 - log_root

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return self.loc + self._noise(key, shape)


class MultivariateStudentT(_Elliptical):
    """loc + z / √u, with z ~ N(0, scale_matrix) and u ~ Gamma(df/2, rate df/2)."""

    df: Leaf = field(POSITIVE)
    loc: Leaf = field(REAL, "d")
    scale_matrix: Leaf = field(DEFINITE, "dd")

    _matrix_name = "scale_matrix"

    def _scalar(self, loc: Array, scale: Array, axes: int) -> StudentT:
        return StudentT._make(expand(self.df, axes), loc, scale)

    def _given(self, squares: Array, count: int) -> Self:
        stretch = divide(self.df + squares, self.df + count)
        return self._with(df=self.df + count, scale_matrix=expand(stretch, 2) * self.scale_matrix)

    @property
    @formula
    def covariance(self) -> Array:
        inflation = expand(StudentT._make(self.df, jnp.zeros_like(self.df), jnp.ones_like(self.df)).variance, 2)
        return jnp.broadcast_to(inflation * self.scale_matrix, self.batch_shape + self.scale_matrix.shape[-2:])

    @pointwise
    def log_prob(self, x: Input) -> Array:
        whitened, size, log_root = self._whiten(self._deviations(x)[..., None])
        mixture = log_gamma_mixture(self.df / 2, self.df / 2, size / 2, total(whitened[..., 0] ** 2) / 2)
        return mixture - size * LOG_2PI / 2 - log_root

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        first, second = jax.random.split(key)
        mixing = Gamma._make(self.df / 2, self.df / 2).broadcast_to(self.batch_shape).sample(first, shape)
        return self.loc + self._noise(second, shape) / jnp.sqrt(mixing)[..., None]


class MatrixStudentT(_Scaled):
    """A `(d, k)` matrix whose element (i, j) is t with `df` and squared scale `row_scale[i, i] * column_scale[j, j]`.

    It is MatrixNormal(loc, row_scale, Σ) with Σ ~ InverseWishart(df + k − 1, df · column_scale).
    """

    df: Leaf = field(POSITIVE)
    loc: Leaf = field(REAL, "dk")
    row_scale: Leaf = field(DEFINITE, "dd")
    column_scale: Leaf = field(DEFINITE, "kk")

    _matrix_name = "row_scale"
    _event_axes = 2

    def _mixing(self) -> InverseWishart:
        return InverseWishart._make(self.df + self.loc.shape[-1] - 1, expand(self.df, 2) * self.column_scale)

    def _elements(self) -> StudentT:
        scales = (deviation(linalg.diagonal(matrix)) for matrix in (self.row_scale, self.column_scale))
        return StudentT._make(expand(self.df, 2), self.loc, linalg.outer(*scales))

    @pointwise
    def log_prob(self, x: Input) -> Array:
        (whitened, size, log_root), mixing = self._whiten(self._deviations(x)), self._mixing()
        mixture = log_wishart_mixture(
            mixing.df, Twofold.of(mixing.scale), size, Twofold.of(linalg.gram(whitened, whitened))
        )
        return mixture - self.loc.shape[-1] * (size * LOG_2PI / 2 + log_root)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        first, second = jax.random.split(key)
        column_root = self._mixing().broadcast_to(self.batch_shape)._sample_root(first, shape)
        draws = jax.random.normal(second, column_root.shape[:-2] + self.loc.shape[-2:], self.loc.dtype)
        return self.loc + linalg.matmul(linalg.matmul(self._factor(), draws), column_root.mT)
