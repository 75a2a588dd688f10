"""The normal and Student's t distributions."""

from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.checks import spoil
from conjax._core.domains import NON_NEGATIVE, POSITIVE_OR_INFINITE, REAL
from conjax._core.tree import Leaf, field
from conjax._distributions.base import Shape, formula, sampler
from conjax._distributions.scalar import ScalarDistribution
from conjax._numerics import draws
from conjax._numerics.elementary import LOG_2PI, divide, log
from conjax._numerics.student import LARGEST_DF, normal_isf, normal_log_sf, t_isf, t_log_density, t_log_sf
from conjax._numerics.tails import both_sides


class _Symmetric(ScalarDistribution):
    """loc + scale · Z, for a standard Z that is symmetric about 0. A scale of 0 is a point mass."""

    if TYPE_CHECKING:

        @property
        def loc(self) -> Array: ...
        @property
        def scale(self) -> Array: ...

    def _standard_log_prob(self, z: Array) -> Array:
        raise NotImplementedError

    def _standard_log_sf(self, z: Array) -> Array:
        """ln P(Z > z), for z ≥ 0."""
        raise NotImplementedError

    def _standard_isf(self, mass: Array) -> Array:
        """The z ≥ 0 with this mass above it."""
        raise NotImplementedError

    def _standardized(self, x: Array) -> tuple[Array, Array]:
        """Where x is infinitely many scales from `loc`, and elsewhere how many."""
        beyond = (self.scale == 0) | jnp.isinf((x - self.loc) / self.scale)
        return beyond, divide(jnp.where(beyond, 0, x - self.loc), jnp.where(beyond, 1, self.scale))

    def _log_prob(self, x: Array) -> Array:
        beyond, z = self._standardized(x)
        density = self._standard_log_prob(z) - log(jnp.where(self.scale == 0, 1, self.scale))
        return jnp.where(beyond, jnp.where(x == self.loc, jnp.inf, -jnp.inf), density)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        (beyond, z), lower = self._standardized(x), x < self.loc
        return both_sides(lower, jnp.where(beyond, -jnp.inf, self._standard_log_sf(jnp.where(lower, -z, z))))

    def _half_width(self, tail: Array) -> Array:
        z = self._standard_isf(tail)
        return self.scale * jnp.where((self.scale == 0) & jnp.isinf(z), 0, z)

    def _quantile(self, below: Array, above: Array) -> Array:
        width = self._half_width(jnp.where(below < above, below, above))
        return self.loc + jnp.where(below < above, -width, width)

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        width = self._half_width(tail)
        return self.loc - width, self.loc + width

    @property
    @formula
    def mode(self) -> Array:
        """The centre, `loc`."""
        return self.loc

    @property
    @formula
    def variance(self) -> Array:
        """The square of `stddev`."""
        return self.stddev**2


class Normal(_Symmetric):
    """The normal distribution with mean `loc` and standard deviation `scale`. A scale of 0 is a point mass."""

    loc: Leaf = field(REAL)
    scale: Leaf = field(NON_NEGATIVE)

    _scratch = 0

    def _standard_log_prob(self, z: Array) -> Array:
        return -(z * z + LOG_2PI) / 2

    def _standard_log_sf(self, z: Array) -> Array:
        return normal_log_sf(z)

    def _standard_isf(self, mass: Array) -> Array:
        return normal_isf(mass)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Reparameterised draws, of shape `shape + batch_shape`."""
        return self.loc + self.scale * jax.random.normal(key, self._draws(shape), self.loc.dtype)

    @property
    def mean(self) -> Array:
        """`loc`."""
        return self.mode

    @property
    @formula
    def stddev(self) -> Array:
        """`scale`."""
        return self.scale


class StudentT(_Symmetric):
    """Student's t distribution with `df` degrees of freedom, stretched by `scale` and centred on `loc`.

    An infinite `df` is the normal distribution, and a scale of 0 is a point mass.
    """

    df: Leaf = field(POSITIVE_OR_INFINITE)
    loc: Leaf = field(REAL)
    scale: Leaf = field(NON_NEGATIVE)

    _scratch = 1

    def _validated(self) -> Self:
        """`df` keeps its own shape, so that members who share it share the work of a quantile."""
        return super()._validated()._with(df=spoil(self.df, self.df > 0))

    def _standard_log_prob(self, z: Array) -> Array:
        return t_log_density(z, self.df)

    def _standard_log_sf(self, z: Array) -> Array:
        return t_log_sf(z, self.df)

    def _standard_isf(self, mass: Array) -> Array:
        return t_isf(mass, self.df)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Reparameterised draws, of shape `shape + batch_shape`."""
        (first, second), half = jax.random.split(key), jnp.minimum(self.df, LARGEST_DF) / 2
        factor, exponent = draws.gamma(first, half, self._draws(shape))
        z = jax.random.normal(second, factor.shape, factor.dtype) * jnp.sqrt(divide(half, factor))
        z *= jnp.exp(-exponent / 2)
        return self.loc + self.scale * jnp.where((self.scale == 0) & jnp.isinf(z), 0, z)

    @property
    @formula
    def mean(self) -> Array:
        """`loc`, or inf if df ≤ 1."""
        return self.loc + jnp.where((self.df > 1) | (self.scale == 0), 0, jnp.inf)

    @property
    @formula
    def stddev(self) -> Array:
        """scale · √(df / (df − 2)), or inf if 1 < df ≤ 2, or NaN if df ≤ 1."""
        exists = self.df > 2
        inflation = jnp.sqrt(1 + 2 / jnp.where(exists, self.df - 2, 1))
        return self.scale * inflation + jnp.where(
            exists | (self.scale == 0), 0, jnp.where(self.df > 1, jnp.inf, jnp.nan)
        )
