"""Statistics of features and targets."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from conjax._core.checks import spoil_events
from conjax._core.domains import NON_NEGATIVE, REAL
from conjax._core.tree import Leaf, field, private
from conjax._numerics import linalg
from conjax._numerics.design import Design, Factor
from conjax._numerics.elementary import accumulate, epsilon, expand, ratio
from conjax._numerics.least_squares import absorb
from conjax._numerics.least_squares_derivative import differentiable
from conjax._numerics.packing import Packing
from conjax._numerics.products import centre_of
from conjax._numerics.reflections import reflect
from conjax._numerics.sums import centre_weights
from conjax._numerics.twofold import Twofold
from conjax._statistics.base import Statistics, is_tied, survives, vanishes
from conjax._statistics.rows import Rows


class Centre(NamedTuple):
    """Constants near the means of the features and targets, and the weight of the rows behind them."""

    features: Array
    targets: Array
    weight: Array

    def blend(self, other: "Centre") -> "Centre":
        share = ratio(other.weight, self.weight + other.weight)[..., None]
        mix = lambda a, b: jnp.where(share > 0.5, b + (1 - share) * (a - b), a + share * (b - a))
        return Centre(mix(self.features, other.features), mix(self.targets, other.targets), self.weight + other.weight)


class Centred(NamedTuple):
    """A factor of the columns [1, X − centre] against Y − centre. Its first row holds what the centre misses."""

    factor: Factor
    features: Array
    targets: Array

    def mean(self) -> Centre:
        root, projection = lax.stop_gradient(self.factor[:2])
        size = root[..., 0, :1]
        features, targets = (
            self.features + ratio(root[..., 0, 1:], size),
            self.targets + ratio(projection[..., 0, :], size),
        )
        return lax.stop_gradient(Centre(features, targets, size[..., 0] ** 2))

    def rows(self, centre: Centre | None) -> Design:
        """The factor as rows about another centre, or with `None`, as rows without an intercept."""
        root, projection = self.factor[:2]
        features, targets = lax.stop_gradient((self.features, self.targets))
        if centre is None:
            lead = root[..., :1]
            return Design(root[..., 1:] + lead * features[..., None, :], projection + lead * targets[..., None, :])
        return Design(
            root[..., 1:], projection, None, root[..., 0], centre.features - features, centre.targets - targets
        )

    def moved(self, centre: Centre) -> Factor:
        root, projection = (columns.mT for columns in self.rows(centre).columns())
        return self.factor._replace(root=root, projection=projection)


class Observations(NamedTuple):
    """What a regression absorbs: rows of data as they came, or the few rows that `RegressionMoments` holds."""

    design: Design | None
    moments: "RegressionMoments | None"
    count: Array  # type: ignore[assignment]
    log_variance: Array

    @classmethod
    def of(cls, rows: Rows) -> "Observations":
        x, y = rows.data
        design = Design(x, y if rows.events[1] else y[..., None], rows.precision, jnp.ones(rows.n, x.dtype))
        if rows.groups is not None:
            packing = Packing.of(rows.groups, rows.num_groups, x.shape[-1])
            weights = design.lead if design.weights is None else design.weights
            packed = (
                packing.pack(a, axes)
                for a, axes in zip((x, design.targets, weights, design.lead), (1, 1, 0, 0), strict=True)
            )
            design = Design(*packed)._replace(runs=packing.runs)
        return cls(design, None, *rows.counts(rows.over()))

    @property
    def sizes(self) -> tuple[int, int]:
        """p and k."""
        design = self.rows(None)[0]
        return design.features.shape[-1], design.targets.shape[-1]

    def mean(self) -> Centre:
        if self.design is None:
            assert self.moments is not None
            mean = self.moments._exact().mean()
            return mean._replace(weight=centre_weights(mean.weight))
        x, y, weights, over = *self.design[:3], self.design.over
        weight = jnp.array(x.shape[-2], x.dtype) if weights is None else over.total(centre_weights(weights).sum(-1), 0)
        return Centre(centre_of(x, weights, over), centre_of(y, weights, over), weight)

    def rows(self, centre: Centre | None, weight: Array | None = None) -> list[Design]:
        """The rows with their weights multiplied by `weight`. Any after the first only carry derivatives."""
        if self.design is None:
            assert self.moments is not None
            return self.moments._rows(centre, weight)
        design = self.design
        if weight is not None:
            weight = design.over.spread(weight, 0)[..., None]
            design = design._replace(weights=weight if design.weights is None else weight * design.weights)
        if centre is None:
            return [design._replace(lead=None)]
        return [design._replace(centre=centre.features, target_centre=centre.targets)]

    def reordered(self, order: np.ndarray) -> "Observations":
        """The same rows with their features in another order."""
        moments, columns = self._compressed(), np.concatenate([[0], order + 1])
        roots = {name: vars(moments)[name][..., columns] for name in ("root", "_padded_root")}
        return moments._with(centre=moments.centre[..., order], **roots)._observations()

    @property
    def residual(self) -> Twofold:
        """The part of the targets' scatter that is not in the rows."""
        return (
            Twofold.of(jnp.zeros_like(self.count, shape=())) if self.moments is None else self.moments._pair("residual")
        )

    def _compressed(self) -> "RegressionMoments":
        if self.moments is not None:
            return self.moments
        centre = self.mean()
        return RegressionMoments._absorbing(self.rows(centre), centre, self.count, self.log_variance)

    def _finite(self) -> Array:
        return jnp.array(True)  # a NaN shows in the factor, without a pass of its own over the rows


class RegressionMoments(Statistics):
    """Statistics of a regression, made by any regression family's `statistics`.

    `root` and `projection` are the R and QᵀY of a QR decomposition of [1, X − centre] against Y − target_centre, and
    `residual` is the scatter of the least-squares residuals. A design that a batch of targets shares is stored once.
    """

    count: Leaf = field(NON_NEGATIVE, running=True)
    centre: Leaf = field(REAL, "p")
    target_centre: Leaf = field(REAL, "k")
    root: Leaf = field(REAL, "qq", running=True)
    projection: Leaf = field(REAL, "qk", running=True)
    residual: Leaf = field(REAL, "kk", running=True)
    _log_variance: Array = private(running=True, replaceable=True)
    # A singular root has no derivative. These rows, of the same problem under a slight ridge, carry it instead.
    _padded_root: Array = private("qq")
    _padded_projection: Array = private("qk")
    # The largest sums of squares that `remove` has subtracted from, whose rounding error stays.
    _peak: Array = private("p")
    _target_peak: Array = private("k")

    def _complete(self) -> Self:
        logs = 0 * self.count if self._log_variance is None else self._log_variance
        return self._assemble(
            self._exact(lows=False), Twofold.of(self.residual), [], count=self.count, _log_variance=logs
        )

    def _exact(self, lows: bool = True) -> Centred:
        errors = (self._pair(name)[1] for name in ("root", "projection"))
        factor = Factor(self.root, self.projection, *errors) if lows else Factor.of(self.root, self.projection)
        return lax.stop_gradient(Centred(factor, self.centre, self.target_centre))

    def _rows(self, centre: Centre | None, weight: Array | None = None) -> list[Design]:
        exact, padded = self._exact(), (self._padded_root, self._padded_projection)
        if weight is None:
            return [exact.rows(centre), exact._replace(factor=Factor.of(*padded)).rows(centre)]
        # The exact rows carry the derivative in the weight, and the padded ones only its product with their own.
        fixed = lax.stop_gradient(weight)
        change = expand(ratio(weight, fixed), 2)
        padded_rows = Factor.of(*(lax.stop_gradient(a) + change * (a - lax.stop_gradient(a)) for a in padded))
        return [
            exact.rows(centre)._replace(weights=weight[..., None]),
            exact._replace(factor=padded_rows).rows(centre)._replace(weights=fixed[..., None]),
        ]

    @classmethod
    def _assemble(cls, exact: Centred, residual: Twofold, designs: list[Design], **counts: Array) -> Self:
        """From values, and the rows that give them their derivatives."""
        root, projection, root_low, projection_low = exact.factor
        squares = (root**2).sum(-2)
        ridge = jnp.where(squares == 0, 2.0**-20, epsilon(root) ** 0.5 * squares)
        lower = linalg.cholesky(linalg.gram(root, root) + linalg.diagonal_matrix(ridge))
        padded = lower.mT, linalg.solve(lower, linalg.gram(root, projection)), jnp.zeros_like(residual.high)
        padded_root, padded_projection, change = differentiable(*padded, *designs)
        return (
            object.__new__(cls)
            ._with(centre=exact.features, target_centre=exact.targets, **counts)
            ._with(_peak=jnp.zeros_like(root[..., 0, 1:]), _target_peak=jnp.zeros_like(linalg.diagonal(residual.high)))
            ._with(_padded_root=padded_root, _padded_projection=padded_projection)
            ._with_pairs(root=(root, root_low), projection=(projection, projection_low))
            ._with_pairs(residual=(residual.high + change, residual.low))
        )

    @classmethod
    def _absorbing(
        cls, designs: list[Design], centre: Centre, count: Array, log_variance: Array, residual: Twofold | None = None
    ) -> Self:
        q, k = centre.features.shape[-1] + 1, centre.targets.shape[-1]
        factor, added = absorb(Factor.of(jnp.zeros((q, q), count.dtype), jnp.zeros((q, k), count.dtype)), designs[0])
        residual = added if residual is None else residual.plus(added)
        return cls._assemble(Centred(factor, *centre[:2]), residual, designs, count=count, _log_variance=log_variance)

    def _observations(self) -> Observations:
        return Observations(None, self, self.count, self._log_variance)

    def _join(self, other: Self, sign: float, centre: Centre) -> Self:
        rows = other._rows(centre, None if sign > 0 else jnp.array(sign, self.count.dtype))
        factor, added = reflect(self._exact().moved(centre), lax.stop_gradient(rows[0]))
        theirs = other._pair("residual")
        residual = self._pair("residual").plus(added).plus((sign * theirs.high, sign * theirs.low))
        joined = self._assemble(Centred(factor, *centre[:2]), residual, [self._rows(centre)[1], rows[1]])
        totals = {name: accumulate(*self._pair(name), sign * vars(other)[name]) for name in ("count", "_log_variance")}
        joined = joined._with(_peak=self._peak + other._peak, _target_peak=self._target_peak + other._target_peak)
        return joined._with_pairs(**totals)

    def _merge(self, other: Self) -> Self:
        return self._join(other, 1.0, self._observations().mean().blend(other._observations().mean()))

    def _remove(self, other: Self) -> tuple[Self, Array]:
        left = self._join(other, -1.0, Centre(*self._exact()[1:], self.count))
        mean, dimensions = left._exact().mean(), (linalg.diagonal(left.root) != 0).sum(-1)
        spread = lambda moments: (moments.root[..., 1:, 1:] ** 2).sum(-2)
        peak = lax.stop_gradient(jnp.maximum(self._peak, spread(self)))
        tied = is_tied(spread(left), peak, mean.weight[..., None], mean.features) | (left.count == 1)[..., None]
        ok = (tied | survives(spread(left), peak)).all(-1)

        # With no more rows than columns the fit is exact, and what is left of the residual is rounding error.
        residual = linalg.diagonal(left.residual)
        target_peak = lax.stop_gradient(jnp.maximum(self._target_peak, linalg.diagonal(self.residual)))
        noise = ~survives(jnp.abs(residual), target_peak) | (residual == 0)
        exact = noise & (left.count <= dimensions)[..., None] | is_tied(
            residual, target_peak, mean.weight[..., None], mean.targets
        )
        ok &= (exact | survives(residual, target_peak)).all(-1)
        ok &= survives(mean.weight, self.root[..., 0, 0] ** 2 / 16) & (left.count > 0)
        left = left._with_pairs(residual=left._pair("residual").without(exact))
        left = left._with(_peak=peak, _target_peak=target_peak)

        empty, total = (
            vanishes(left.count, self.count),
            lambda m: linalg.diagonal(m.residual) + (m.projection[..., 1:, :] ** 2).sum(-2),
        )
        close = lambda a, b: ~survives(jnp.abs(a - b), a) | (a == b)
        same = close(spread(self), spread(other)).all(-1) & close(total(self), total(other)).all(-1)
        return left._map(lambda leaf, axes: jnp.where(expand(empty, axes), 0, leaf)), jnp.where(empty, same, ok)

    def _discount(self, factor: Array) -> Self:
        exact, scale = self._exact(), expand(jnp.sqrt(lax.stop_gradient(factor)), 2)
        scaled = exact._replace(factor=jax.tree.map(lambda a: scale * a, exact.factor))
        rows = self._rows(Centre(*exact[1:], factor), factor)
        totals = {name: jax.tree.map(lambda a: factor * a, self._pair(name)) for name in ("count", "_log_variance")}
        faded = self._assemble(scaled, self._pair("residual").times(factor), rows)
        faded = faded._with(**{name: factor[..., None] * vars(self)[name] for name in ("_peak", "_target_peak")})
        return faded._with_pairs(**totals)

    def _pool(self) -> Self:
        parts = self._observations().mean()
        average = lambda values: ratio((parts.weight[..., None] * values).sum(0), parts.weight.sum(0)[..., None])
        centre = Centre(average(parts.features), average(parts.targets), parts.weight.sum(0))

        def stacked(design: Design) -> Design:
            x, y = (jnp.moveaxis(columns.mT, 0, -3) for columns in design.columns())
            return Design(*(a.reshape(*a.shape[:-3], a.shape[-3] * a.shape[-2], a.shape[-1]) for a in (x, y)))

        designs = [stacked(design) for design in self._rows(centre)]
        residual = self._pair("residual").pooled()
        return self._absorbing(designs, centre, self.count.sum(0), self._log_variance.sum(0), residual)

    def _filled(self) -> Self:
        """What depends on the design alone keeps the design's batch shape."""
        design_batch = jnp.broadcast_shapes(self.root.shape[:-2], self.count.shape, self._log_variance.shape)
        whole, leaves = self.batch_shape, {}
        design_batch = (1,) * (len(whole) - len(design_batch)) + design_batch
        for name, leaf, event in self._items():
            leaves[name] = jnp.broadcast_to(
                leaf, (whole if "k" in event else design_batch) + leaf.shape[leaf.ndim - len(event) :]
            )
        return self._with(**leaves)

    def _spoil(self, ok: Array) -> Self:
        """Spoil the targets' side only, so that a shared design stays shared."""
        spoiled = {name: spoil_events(vars(self)[name], ok, 2) for name in ("projection", "residual")}
        return self._with(
            **spoiled, _residual_low=vars(self)["_residual_low"], _projection_low=vars(self)["_projection_low"]
        )

    def _witness(self) -> Array:
        return self.residual

    def _validated(self) -> Self:
        return self

    def _finite(self) -> Array:
        return jnp.isfinite(self.residual).all((-2, -1)) & jnp.isfinite(self.root).all((-2, -1))
