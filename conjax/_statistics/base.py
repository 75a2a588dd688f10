"""What all sufficient statistics do."""

from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.checks import checked, require
from conjax._core.domains import NON_NEGATIVE
from conjax._core.inputs import Input
from conjax._core.methods import method
from conjax._core.tree import Tree, broadcast_batches
from conjax._numerics.elementary import epsilon
from conjax._statistics.rows import Rows


class Statistics(Tree):
    """A summary of rows that stands in for them. The statistics of no rows are the identity of `merge`."""

    @method
    def merge(self, other: Self) -> Self:
        """The statistics of both sets of rows. A million merges of one row equal one of a million."""
        return self._merge(self._matching(other))._filled()

    @method
    def remove(self, other: Self) -> Self:
        """Undo `merge(other)`. It is an invalid value if rounding has swallowed what would be left."""
        left, ok = self._remove(self._matching(other))
        message = (
            "`remove` lost its precision{@}: `other` was never merged in, or what is left has next to no spread beside "
            "what has been removed. Merge the parts that you want to keep instead, or set `jax_enable_x64`."
        )
        return left._spoil(require(ok, message))._filled()

    @method
    def discount(self, factor: Input) -> Self:
        """Multiply the weight of every row by `factor`. A prior updated with the result forgets only the data."""
        ok = require(NON_NEGATIVE.contains(factor), "`factor` must be non-negative and finite, but holds {}.", factor)
        return self._discount(factor)._spoil(ok)._filled()

    def pool(self, axis: int | tuple[int, ...] | None = 0) -> Self:
        """Merge the members along batch axes, or along all of them for `None`."""
        rank = len(self.batch_shape)
        axes = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
        if not all(-rank <= a < rank for a in axes):
            raise ValueError(f"`axis` is {axis}, but the batch has shape {self.batch_shape}.")
        pooled: Any = self
        for a in sorted({a % rank for a in axes}, reverse=True):
            pooled = _pool(pooled, a)
        return pooled

    def all_reduce(self, axis_name: Hashable) -> Self:
        """Merge across the devices, or mapped members, of a named axis. Each gets the whole."""
        mine = jnp.arange(jax.lax.axis_size(axis_name)) == jax.lax.axis_index(axis_name)
        # A sum of one-hot parts, unlike `all_gather`, is known to `shard_map` to be the same on every device.
        place = lambda leaf, _: jnp.where(mine.reshape(-1, *(1,) * leaf.ndim), leaf, 0)
        return jax.lax.psum(self._full()._map(place), axis_name).pool(0)

    def _matching(self, other: Self) -> Self:
        if type(other) is not type(self) or any(vars(other)[name] != vars(self)[name] for name in self._statics):
            raise TypeError(f"`other` must be statistics of the same kind as these {type(self).__name__}.")
        if other._sizes() != self._sizes():
            raise ValueError(f"`other` has sizes {other._sizes()}, but these statistics have {self._sizes()}.")
        broadcast_batches({"self": self.batch_shape, "other": other.batch_shape})
        return other

    def _filled(self) -> Self:
        """The form that users see, whose shapes stay the same from one step of a loop to the next."""
        return self._full()

    def _flat(self) -> Self:
        """The same members along one batch axis."""
        return self._full()._map(lambda leaf, axes: leaf.reshape(-1, *leaf.shape[leaf.ndim - axes :]))

    def _is_valid(self) -> Array:
        """Whether the count is, which catches statistics that `jax.tree.map` or an optimiser has changed."""
        name = "count" if "count" in self._specs else "exposure"
        size = vars(self)[name]
        return require(size >= 0, f"`{name}` of the statistics must be non-negative, but holds {{}}.", size)

    def _compressed(self) -> Self:
        return self

    @staticmethod
    def _scratch(rows: Rows) -> float:
        """How much room an update takes beside these rows; see `batch_kernel`."""
        return 1.0

    @classmethod
    def _of(cls, rows: Rows) -> Self:
        raise NotImplementedError

    def _merge(self, other: Self) -> Self:
        raise NotImplementedError

    def _remove(self, other: Self) -> tuple[Self, Array]:
        """What is left, and whether it can be trusted."""
        raise NotImplementedError

    def _discount(self, factor: Array) -> Self:
        raise NotImplementedError

    def _pool(self) -> Self:
        """Merge along the first axis, which every leaf has."""
        raise NotImplementedError

    def _finite(self) -> Array:
        """Whether each member came from valid rows."""
        raise NotImplementedError


def _pool_along(statistics: Statistics, axis: int) -> Statistics:
    whole = statistics._full()
    return whole._map(lambda leaf, _: jnp.moveaxis(leaf, axis, 0))._pool()._filled()


_pool = checked(_pool_along, static=1)


def survives(left: Array, before: Array) -> Array:
    """Whether a difference keeps about three digits."""
    return left >= 1024 * epsilon(before) * before


def vanishes(left: Array, before: Array) -> Array:
    """Whether a difference of counts is rounding error about 0."""
    return jnp.abs(left) <= jnp.minimum(8 * epsilon(before) * before, 0.25)


def is_tied(left: Array, peak: Array, count: Array, mean: Array) -> Array:
    """Whether a difference of sums of squares is 0 because the rows left are equal, and not because it was lost.

    Rounding cannot tell the two apart. So it must be within rounding of 0, and that rounding must be small beside the
    rows' own size, taken as at least 1 for data such as counts and dummies.
    """
    error = jnp.maximum(jnp.abs(left), epsilon(peak) * peak)
    size = jnp.maximum(jnp.abs(mean), jnp.where(peak >= 0.25, 1, 0))
    return (jnp.abs(left) <= 64 * epsilon(peak) * peak) & ((error <= 1e-5 * count * size**2) | (peak == 0))
