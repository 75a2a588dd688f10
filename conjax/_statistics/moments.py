"""The count, mean and scatter of scalar or vector observations."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from conjax._core.checks import checked, require, spoil
from conjax._core.domains import NON_NEGATIVE, REAL, SCATTER
from conjax._core.inputs import Input, as_array, as_data, promote
from conjax._core.tree import Leaf, broadcast_batches, field, private
from conjax._numerics import linalg, twofold
from conjax._numerics.elementary import ratio
from conjax._numerics.kernels import across_batch
from conjax._numerics.products import centred_products, exact_scatter, is_narrow
from conjax._numerics.running import Running
from conjax._numerics.transforms import zero_unless
from conjax._numerics.twofold import Twofold
from conjax._statistics.centred import CentredMoments, Pair
from conjax._statistics.rows import Rows

Delicate = Callable[[Array], Array]  # from a scatter, flags that say whether its rounding error matters


class Moments(CentredMoments):
    """Statistics of scalar observations: their `count`, `mean`, and `scatter`, the sum of squares about the mean."""

    _axes = 0

    @classmethod
    def from_variance(cls, count: Input, mean: Input, variance: Input, ddof: float = 1) -> "Moments":
        """From the output of a GROUP BY. The NaN variance of a single row, and NaN mean of none, are understood."""
        return _from_variance(as_array("count", count), as_data("mean", mean), as_array("variance", variance), ddof)

    @staticmethod
    def _scratch(rows: Rows) -> float:
        return float(rows.precision is not None)

    @classmethod
    def _of(cls, rows: Rows) -> Self:
        (x,), over, precision = rows.data, rows.over(), rows.precision
        if precision is None:
            centre, first, second = over.deviations(x)
        else:
            centre = over.centre(x, precision)
            first, second = over.total(lambda x, w, c: (w * (x - c), w * (x - c) * (x - c)), (x, precision), (centre,))
        return cls._from_sums(rows, centre, first, second)


@checked
def _from_variance(*arrays: Any) -> Moments:
    count, mean, variance, ddof = promote(arrays)
    broadcast_batches({"count": count.shape, "mean": mean.shape, "variance": variance.shape})
    variance = jnp.where(jnp.isnan(variance) & (count <= jnp.maximum(ddof, 1)), 0, variance)
    ok = require(NON_NEGATIVE.contains(variance), "`variance` must be non-negative and finite, but holds {}.", variance)
    return Moments(count, jnp.where(count == 0, 0, mean), spoil(jnp.maximum(count - ddof, 0) * variance, ok))


class VectorMoments(CentredMoments):
    """Statistics of vector observations: their `count`, `mean (..., d)` and `scatter (..., d, d)` about the mean."""

    _axes = 1

    count: Leaf = field(NON_NEGATIVE, running=True)
    mean: Leaf = field(REAL, "d", running=True)
    scatter: Leaf = field(SCATTER, "dd", running=True)
    _first: Array = private("d")
    _peak: Array = private("d")

    @staticmethod
    def _scratch(rows: Rows) -> float:
        return min(2 * rows.data[0].shape[-1] / rows.n, 1) if is_narrow(rows.data[0]) else 1

    @classmethod
    def _of(cls, rows: Rows, delicate: Delicate | None = twofold.is_nearly_singular) -> Self:
        """The rounding error of a `delicate` scatter takes another pass over the rows."""
        (x,), over = rows.data, rows.over()
        self = cls._from_sums(rows, *centred_products(x, rows.precision, over))
        if delicate is None or rows.n < 2:
            return self
        x, weights, mean, scatter = lax.stop_gradient((x, rows.precision, self._pair("mean"), self.scatter))
        error = lambda: _error(exact_scatter(x, weights, mean, over), scatter)
        few = 8 * rows.n <= x.shape[-1]  # that pass then costs less than a factorisation
        return self._with(_scatter_low=error() if few else zero_unless(delicate(scatter), error))

    def _corrected(self, *arrays: Array) -> Array:
        return across_batch(super()._corrected, *arrays)

    def _scatter_plus(self, within: Twofold, weight: Array, gap: Array) -> Pair:
        return self._pair("scatter").plus(within).plus_outer(weight, gap)

    def _discount(self, factor: Array) -> Self:
        return super()._discount(factor)._with_pairs(scatter=self._pair("scatter").times(factor))

    def _pool(self) -> Self:
        pooled = super()._pool()
        gaps, weights = jnp.moveaxis(self._gap(pooled._pair("mean")), 0, -2), jnp.moveaxis(self._weight, 0, -1)
        exact = twofold.scatter(gaps, weights).plus(self._pair("scatter").pooled())
        return pooled._with(_scatter_low=_error(exact, pooled.scatter))

    def _running(self, over: Running, delicate: Delicate | None = None) -> Self:
        """The rounding error of a `delicate` scatter is the total of what each step misses of Welford's recurrence."""
        totals = super()._running(over)
        if delicate is None:
            return totals
        rows, so_far = lax.stop_gradient((self, totals))

        def error() -> Array:
            before = Twofold.of(over.previous(so_far.scatter, 2))
            gap = rows._gap(Twofold(*(over.previous(part, 1) for part in so_far._pair("mean"))))
            weight = rows._weight * ratio(over.carried(so_far._weight, 0), so_far._weight)
            after = (before if over.decay is None else before.times(over.decay)).plus_outer(weight, gap)
            return over.totals(_error(after, so_far.scatter), 2)

        return totals._with(_scatter_low=zero_unless(delicate(so_far.scatter), error))


def _error(exact: Twofold, scatter: Array) -> Array:
    """The rounding error of a scatter, whose constant coordinates stay at exactly 0."""
    return exact.without(linalg.diagonal(scatter) == 0).beyond(scatter)
