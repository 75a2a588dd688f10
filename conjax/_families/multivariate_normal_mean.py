"""A Gaussian mean vector with known noise."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from conjax._core.domains import DEFINITE, DEFINITE_OR_INFINITE, REAL, is_infinite
from conjax._core.inputs import Input
from conjax._core.tree import Leaf, field
from conjax._distributions.multivariate import MultivariateNormal
from conjax._families.family import GaussianFamily
from conjax._families.parameters import Mean
from conjax._numerics import linalg, twofold
from conjax._numerics.elementary import LOG_2PI, accumulate, expand
from conjax._statistics.moments import VectorMoments
from conjax._statistics.overview import covariances, overview
from conjax._statistics.rows import Column, Rows


class MultivariateNormalMean(GaussianFamily):
    """μ ~ N(loc, covariance) and x ~ N(μ, noise_covariance), with the noise known."""

    loc: Leaf = field(REAL, "d", running=True)
    covariance: Leaf = field(DEFINITE_OR_INFINITE, "dd", running=True, collapses="low")
    noise_covariance: Leaf = field(DEFINITE, "dd", known=True)

    _columns = (Column("x", "d"),)
    _statistics = VectorMoments
    _has_matrices = True
    _parameters = Mean
    _propriety = "a finite `covariance`"

    @classmethod
    def reference(cls, d: int, noise_covariance: Input) -> "MultivariateNormalMean":
        """The flat prior in `d` dimensions."""
        return cls(jnp.full(d, 0.0), linalg.diagonal_matrix(jnp.full(d, jnp.inf)), noise_covariance)

    def _is_proper(self) -> Array:
        return ~is_infinite(self.covariance)

    def _summarise_for_self(self, rows: Rows, evidence: bool = False) -> VectorMoments:
        delicate = lambda _: twofold.is_nearly_singular(lax.stop_gradient(self.noise_covariance))
        return VectorMoments._of(rows, delicate if evidence else None)

    def _update(self, statistics: VectorMoments) -> "MultivariateNormalMean":
        weight, flat = expand(statistics._weight, 2), expand(is_infinite(self.covariance), 2)
        # A flat prior is the limit V = c Σ for large c, in which Σ drops out of Σ + n V.
        wakes = flat & (weight > 0)
        prior = jnp.where(flat, self.noise_covariance, self.covariance)
        root = linalg.cholesky(jnp.where(wakes, 0, self.noise_covariance) + weight * prior)
        a, b = linalg.solve(root, prior), linalg.solve(root, self.noise_covariance)
        gain = weight * expand((linalg.inverse_root(root) * a).sum((-2, -1)), 2)  # tr n V (Σ + n V)⁻¹, from 0 to d

        gap = statistics._gap(self._pair("loc"))
        moved = lambda matrix, vector: linalg.matvec(matrix.mT, linalg.solve_vector(root, vector))
        near_data = gain[..., 0] > gap.shape[-1] / 2
        step = moved(jnp.where(near_data[..., None], jnp.where(wakes, 0, -b), weight * a), gap)
        loc = statistics._step(self._pair("loc"), near_data, step + moved(a, statistics._first))

        # V' = V (Σ + n V)⁻¹ Σ. A small step is subtracted, so that its rounding error is kept.
        small, (high, low) = gain < 0.5, self._pair("covariance")
        change = linalg.symmetrize(linalg.gram(a, jnp.where(small, -weight * a, b)))
        return self._with_pairs(
            loc=loc, covariance=accumulate(jnp.where(small, high, 0), jnp.where(small, low, 0), change)
        )

    def _log_evidence(self, statistics: VectorMoments) -> Array:
        weight, first, gap = statistics._weight, statistics._first, statistics._gap(self._pair("loc"))
        noise = linalg.cholesky(self.noise_covariance)
        root = linalg.cholesky(self.noise_covariance + expand(weight, 2) * self.covariance)
        inverse = linalg.inverse_root(noise)
        delicate = twofold.is_delicate(noise, linalg.diagonal(self.noise_covariance))
        precision = linalg.gram(inverse, inverse)
        carried = 2 * gap - linalg.matvec(self.covariance, linalg.matvec(precision, first))
        whitened = lambda vector: linalg.solve_vector(root, vector)
        between = weight * (whitened(gap) ** 2).sum(-1) + (whitened(first) * whitened(carried)).sum(-1)
        squares = twofold.trace(inverse, precision, statistics._pair("scatter"), delicate) + between
        narrowing = 2 * jnp.log(linalg.diagonal(root) / linalg.diagonal(noise)).sum(-1)
        constant = gap.shape[-1] * (statistics.count * LOG_2PI + statistics._log_variance)
        return -(constant + statistics.count * linalg.log_determinant(noise) + narrowing + squares) / 2

    def _marginals(self) -> tuple[Any, ...]:
        return (MultivariateNormal._make(self.loc, self.covariance),)

    def _predictive(self, relative_variance: Array) -> MultivariateNormal:
        covariance = self.covariance + expand(relative_variance, 2) * self.noise_covariance
        return MultivariateNormal._make(self.loc, covariance, _root=linalg.cholesky(covariance))

    def _starts(self, statistics: VectorMoments) -> list[dict[str, Array]]:
        mean, (within, between) = overview(statistics).mean, covariances(statistics)
        shared = {"loc": mean, "noise_covariance": within, "unit": jnp.sqrt(linalg.diagonal(between))}
        return [shared | {"covariance": share * between} for share in (1, 0.3, 0.03)]
