"""Linear regression with several correlated outputs."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from conjax._core.domains import DEFINITE_OR_ZERO, SHAPE
from conjax._core.inputs import Input
from conjax._core.tree import Leaf, field
from conjax._distributions.multivariate import MatrixStudentT, MultivariateStudentT
from conjax._distributions.wishart import InverseWishart
from conjax._families.normal_wishart import require_df, require_resolved
from conjax._families.parameters import CoefficientsAndCovariance
from conjax._numerics import linalg
from conjax._numerics.elementary import divide, expand
from conjax._numerics.twofold import Twofold
from conjax._numerics.wishart import log_wishart_mixture
from conjax._regression.construction import build
from conjax._regression.core import RatioRegression
from conjax._statistics.rows import Column


class NormalInverseWishartRegression(RatioRegression):
    """Σ ~ InverseWishart(df, scale), W | Σ ~ MatrixNormal(loc, covariance_ratio, Σ) and each row of Y ~ N(Wᵀx, Σ)."""

    df: Leaf = field(SHAPE, running=True, above="k")
    scale: Leaf = field(DEFINITE_OR_ZERO, "kk", running=True, per="df")

    _columns = (Column("X", "p"), Column("Y", "k"))
    _has_outputs = True
    _parameters = CoefficientsAndCovariance

    @classmethod
    def from_covariance(
        cls, loc: Input, covariance_ratio: Input, df: Input, scale: Input, *, fit_intercept: bool = False
    ) -> Self:
        """The prior with this `(p, k)` mean and `(p, p)` row covariance. An intercept is extra to `loc`, and flat."""
        return build(cls, loc, "covariance_ratio", covariance_ratio, fit_intercept, df=df, scale=scale)

    @classmethod
    def from_precision(
        cls, loc: Input, precision_ratio: Input, df: Input, scale: Input, *, fit_intercept: bool = False
    ) -> Self:
        """As `from_covariance`, with the inverse of `covariance_ratio`."""
        return build(cls, loc, "precision_ratio", precision_ratio, fit_intercept, df=df, scale=scale)

    @classmethod
    def reference(cls, p: int, k: int, *, fit_intercept: bool = False) -> Self:
        """The improper prior for `p` features and `k` outputs."""
        zeros = lambda *shape: jnp.full(shape, 0.0)
        return cls.from_precision(zeros(p, k), zeros(p, p), -p, zeros(k, k), fit_intercept=fit_intercept)

    def _consistent(self) -> Array:
        return require_df(self.df, "scale", self.scale)

    def _noise_start(self, covariance: Array, strength: float) -> dict[str, Array]:
        df = len(covariance) - 1 + 2 * strength
        return {"df": jnp.array(df), "scale": covariance * 2 * strength / df}

    def _learn_noise(self, count: Array, squares: Twofold) -> Self:
        return self._plus(df=count)._with_pairs(scale=self._pair("scale").plus(squares.symmetric()))

    def _noise_is_proper(self) -> Array:
        return (self.df > self.scale.shape[-1] - 1) & linalg.is_definite(self.scale)

    def _noise_evidence(self, rows: Array, count: Array, squares: Twofold) -> Array:
        return require_resolved(log_wishart_mixture(self.df, self._pair("scale"), count, squares))

    def _noise_leverage(self, residuals: Array) -> Array:
        return (linalg.solve_vector(linalg.cholesky(self.scale), residuals) ** 2).sum(-1)

    def _t_parts(self) -> tuple[Array, Array]:
        df = self.df - self.scale.shape[-1] + 1
        return df, divide(self.scale, expand(jnp.where(df > 0, df, 1), 2))

    def _scalar(self, mean: Array, variance: Array) -> MultivariateStudentT:
        df, scale = self._t_parts()
        return MultivariateStudentT._make(df, mean, expand(variance, 2) * scale)

    def _vector(self, mean: Array, root: Array, upper: bool) -> MatrixStudentT:
        df, scale = self._t_parts()
        return MatrixStudentT._from_root(root, upper, df=df, loc=mean, column_scale=scale)

    def _noise_marginal(self) -> tuple[Any, ...]:
        return (InverseWishart._make(self.df, self.scale),)

    def _noise_mode(self) -> tuple[Array, ...]:
        return (self.scale / expand(self.df + self.scale.shape[-1] + 1 + self._free(), 2),)

    def _sample_noise(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, tuple[Array, ...]]:
        root = self._noise_marginal()[0]._sample_root(key, shape)
        return root, (linalg.matmul(root, root.mT),)

    def _noise_log_prob(self, *noise: Array) -> tuple[Array, Array]:
        return linalg.cholesky(noise[0]), self._noise_marginal()[0].log_prob(noise[0])
