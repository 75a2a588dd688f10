"""The arithmetic of a count, a mean and a scatter about it, for scalars and vectors alike."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from conjax._core.checks import require
from conjax._core.domains import NON_NEGATIVE, REAL
from conjax._core.inputs import as_data
from conjax._core.tree import Leaf, field, private
from conjax._numerics import linalg
from conjax._numerics.elementary import accumulate, epsilon, expand, log, ratio
from conjax._numerics.running import Running
from conjax._numerics.sums import centre_values, centre_weights
from conjax._numerics.transforms import derivative_only
from conjax._numerics.twofold import Twofold
from conjax._statistics.base import Statistics, is_tied, survives, vanishes
from conjax._statistics.rows import Rows

Pair = tuple[Array, Array]


class CentredMoments(Statistics):
    """The arithmetic of `Moments` and `VectorMoments`, for rows with weights w and relative variances r."""

    _axes: ClassVar[int]

    count: Leaf = field(NON_NEGATIVE, running=True)  # Σ w
    mean: Leaf = field(REAL, running=True)
    scatter: Leaf = field(NON_NEGATIVE, running=True)
    _weight: Array = private(running=True)  # Σ w / r
    _log_variance: Array = private(running=True)  # Σ w ln r
    # Σ (w / r)(x − mean), always 0 in value. Rows of weight 0 have no mean to move, so it carries their derivative.
    _first: Array = private()
    _peak: Array = private()  # the largest sum of squares that `remove` has subtracted from, whose rounding stays

    _: dataclasses.KW_ONLY
    # `dataclasses.replace` reads this from the old object, and so keeps the relative variances at any new `count`.
    _per_row: dataclasses.InitVar[Any] = property(
        lambda self: (ratio(self._weight, self.count) + (self.count == 0), ratio(self._log_variance, self.count))
    )

    def __post_init__(self, _per_row: Any) -> None:  # type: ignore[override]
        vars(self)["mean"] = as_data("mean", self.mean, self._axes)
        super().__post_init__()
        if not isinstance(_per_row, property):
            precision, log_variance = (self.count * value for value in _per_row)
            vars(self).update(vars(self._with(_weight=precision, _log_variance=log_variance)._full()))

    def _outer(self, a: Array, b: Array) -> Array:
        return (linalg.outer(a, b) + linalg.outer(b, a)) / 2 if self._axes else a * b

    def _squares(self, scatter: Array) -> Array:
        return linalg.diagonal(scatter) if self._axes else scatter

    def _all(self, ok: Array) -> Array:
        return ok.all(-1) if self._axes else ok

    def _complete(self) -> Self:
        zero = jnp.zeros_like(self.count)
        zeros = jnp.zeros_like(self.mean)
        whole = self._with(_weight=self.count, _log_variance=zero, _first=zeros, _peak=zeros)
        return super(CentredMoments, whole)._complete()._filled()

    def _consistent(self) -> Array:
        ok = (self.count > 0) | self._all(self._squares(self.scatter) == 0)
        return require(ok, "`scatter` must be 0 where `count` is 0.")

    @classmethod
    def _about(cls, centre: Array, weight: Array, first: Array, second: Array, counts: Pair) -> Self:
        """From moments about a constant near the mean: the corrected two-pass algorithm."""
        self = object.__new__(cls)
        offset = ratio(first, expand(weight, cls._axes))
        constant = self._squares(second) - first * offset < 16 * epsilon(second) * self._squares(second)
        return self._with(
            count=counts[0],
            scatter=self._corrected(second, first, offset, constant),
            _peak=jnp.zeros_like(centre, shape=centre.shape[centre.ndim - cls._axes :]),
            _weight=weight,
            _log_variance=counts[1],
            _first=jnp.where(expand(weight == 0, cls._axes), first, 0),
        )._with_pairs(mean=accumulate(centre, jnp.zeros_like(centre), offset))

    def _corrected(self, second: Array, first: Array, offset: Array, constant: Array) -> Array:
        return self._zeroed(second - self._outer(first, offset), constant)

    @classmethod
    def _from_sums(cls, rows: Rows, centre: Array, first: Array, second: Array) -> Self:
        counts, plain = rows.counts(rows.over()), rows.relative_variance is None
        weight = counts[0] if plain else rows.over().total(lambda w: (w,), (jnp.asarray(rows.precision),))[0]
        return cls._about(centre, weight, first, second, counts)

    @classmethod
    def _each(cls, rows: Rows) -> Self:
        (x,), one = rows.data, jnp.ones((), rows.data[0].dtype)
        count, weight = (one if w is None else w for w in (rows.weights, rows.precision))
        logs = 0 * one if rows.relative_variance is None else count * log(rows.relative_variance)
        nothing = jnp.zeros(x.shape[x.ndim - cls._axes :], x.dtype)
        self = object.__new__(cls)._with(count=count, mean=x, _weight=weight, _log_variance=logs)
        return self._with(scatter=self._outer(nothing, nothing), _first=nothing, _peak=nothing)

    def _gap(self, mean: Pair) -> Array:
        """This mean less another."""
        high, low = self._pair("mean")
        return (high - mean[0]) + (low - mean[1])

    def _pull(self, mean: Pair, keep: Array, per_weight: Array) -> tuple[Pair, Array]:
        """Average these rows into a mean that has weight κ. Returns the new mean, and the scatter that they add.

        With κ' the total weight, `keep` is κ/κ' and `per_weight` is 1/κ'. Both stay finite when κ is 0 or infinite.
        """
        keep, per_weight, weight = (expand(v, self._axes) for v in (keep, per_weight, self._weight))
        gap = self._gap(mean)
        step = jnp.where(keep < 0.5, -keep, per_weight * weight) * gap + per_weight * self._first
        between = self._outer(keep * weight * gap, gap)
        return self._step(mean, keep < 0.5, step), self._within(gap, keep, per_weight) + between

    def _step(self, mean: Pair, from_here: Array, step: Array) -> Pair:
        """Add `step` to this mean or the other. Start from the heavier, whose digits the result shares."""
        high, low = (jnp.where(from_here, a, b) for a, b in zip(self._pair("mean"), mean, strict=True))
        return accumulate(high, low, step)

    def _within(self, gap: Array, keep: Array, per_weight: Array) -> Array:
        """The scatter, with the derivatives that `_first` carries."""
        carried = lambda first, gap, keep, per_weight: self._outer(first, 2 * keep * gap - per_weight * first)
        return self.scatter + derivative_only(carried, self._first, gap, keep, per_weight)

    def _merge(self, other: Self) -> Self:
        merged = self._plus(**{name: sum(other._pair(name)) for name in ("count", "_weight", "_log_variance")})
        (keep, per_weight), empty = shares(self._weight, merged._weight), merged._weight == 0
        (high, low), gap = other._pull(self._pair("mean"), keep, per_weight)[0], other._gap(self._pair("mean"))
        moment = expand(other._weight, self._axes) * gap + other._first
        own = expand(per_weight, self._axes) * self._first
        within = other._within(gap, expand(keep, self._axes), expand(per_weight, self._axes))
        within -= self._outer(own, 2 * moment + self._first)
        scatter = self._scatter_plus(other._pair("scatter")._replace(high=within), keep * other._weight, gap)
        first = jnp.where(expand(empty, self._axes), self._first + moment, 0)
        return merged._with_pairs(mean=(high + own, low), scatter=scatter)._with(
            _first=first, _peak=self._peak + other._peak
        )

    def _scatter_plus(self, within: Twofold, weight: Array, gap: Array) -> Pair:
        """This scatter, plus another, plus that of the gap between their means."""
        return accumulate(*self._pair("scatter"), within.high + weight * gap * gap)

    def _remove(self, other: Self) -> tuple[Self, Array]:
        left = self._merge(other._discount(jnp.array(-1, self.count.dtype)))
        left = left._plus(count=0.0, _weight=0.0, scatter=0.0)
        peak = lax.stop_gradient(jnp.maximum(self._peak, self._squares(self.scatter)))
        squares, weight, rounding = (
            self._squares(left.scatter),
            expand(left._weight, self._axes),
            64 * epsilon(peak) * peak,
        )
        # One row has no scatter to lose, so only its mean can be.
        single = expand(left.count == 1, self._axes) & (jnp.abs(squares) <= rounding)
        single &= epsilon(peak) * jnp.abs(left.mean - self.mean) <= 1e-3 * jnp.abs(left.mean)
        tied = single | is_tied(squares, peak, weight, left.mean)
        ok = self._all(tied | survives(squares, peak)) & survives(left._weight, self._weight / 16) & (left.count > 0)
        if self._axes:
            ok &= linalg.is_semidefinite(left.scatter + linalg.diagonal_matrix(2 * rounding))
        high, low = (self._zeroed(part, tied) for part in left._pair("scatter"))
        left = left._with_pairs(scatter=(high, low))._with(_peak=peak)

        empty, gap = vanishes(left.count, self.count), self._gap(other._pair("mean"))
        mismatch = jnp.abs(self._squares(self.scatter - other.scatter)) + expand(self._weight, self._axes) * gap**2
        same = mismatch <= 16 * rounding + expand(self._weight, self._axes) * (4 * epsilon(gap) * self.mean) ** 2
        left = left._map(lambda leaf, axes: jnp.where(expand(empty, axes), 0, leaf))
        return left, jnp.where(empty, self._all(same), ok)

    def _zeroed(self, scatter: Array, constant: Array) -> Array:
        """The scatter with the rounding error of constant coordinates taken out, and its derivative kept."""
        constant = constant[..., None] | constant[..., None, :] if self._axes else constant
        return scatter - lax.stop_gradient(jnp.where(constant, scatter, 0))

    def _discount(self, factor: Array) -> Self:
        scaled = self._map(lambda leaf, axes: leaf * expand(factor, axes))
        return scaled._with_pairs(mean=self._pair("mean"))

    def _pool(self) -> Self:
        weight, faint = (expand(w, self._axes) for w in (self._weight, centre_weights(self._weight)))
        centre = lax.stop_gradient(ratio((faint * self.mean).sum(0), faint.sum(0)))
        gap = self._gap((centre, jnp.zeros_like(centre)))
        first = weight * gap + self._first
        second = self.scatter + self._outer(first + self._first, gap)
        counts = self.count.sum(0), self._log_variance.sum(0)
        return self._about(centre, self._weight.sum(0), first.sum(0), second.sum(0), counts)._with(
            _peak=self._peak.sum(0)
        )

    def _running(self, over: Running) -> Self:
        """Moments about anchors near the running means. As the anchors move, nothing large is ever subtracted."""
        x, axes = lax.stop_gradient(self.mean), self._axes
        weight, own = over.totals(self._weight, 0), expand(self._weight, axes)
        faint = centre_weights(self._weight)
        anchor = ratio(
            over.totals(expand(faint, axes) * centre_values(x, own), axes), expand(over.totals(faint, 0), axes)
        )
        anchor = lax.stop_gradient(anchor)
        gap, move = self.mean - anchor, anchor - over.previous(anchor, axes)
        lag = expand(over.carried(weight, 0), axes) * move
        first = over.totals(own * gap - lag, axes)
        second = over.totals(
            self._outer(own * gap, gap) + self._outer(lag - 2 * over.carried(first, axes), move), 2 * axes
        )
        counts = over.totals(self.count, 0), over.totals(self._log_variance, 0)
        return self._about(anchor, weight, first, second, counts)

    def _less(self, row: Self) -> Self:
        """These statistics without one of their rows, unchecked."""
        return self._merge(row._with(count=-row.count, _weight=-row._weight, _log_variance=-row._log_variance))

    def _leverage(self, whole: Self) -> Array:
        """The share of the weight of `whole` that this row has, plus its largest share of a sum of squares."""
        squares = expand(self._weight, self._axes) * self._gap(whole._pair("mean")) ** 2
        share = ratio(squares, self._squares(whole.scatter))
        return ratio(self._weight, whole._weight) + (share.max(-1) if self._axes else share)

    def _finite(self) -> Array:
        return self._all(jnp.isfinite(self._squares(self.scatter)))


def shares(kappa: Array, total: Array) -> Pair:
    """κ/κ' and 1/κ' for `_pull`. With no weight on either side, the mean stays where it is."""
    per_weight = ratio(1.0, total)
    return jnp.where(total == 0, 1, kappa * per_weight), per_weight
