"""Statistics of counts and waiting times."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array

from conjax._core.domains import NON_NEGATIVE, REAL
from conjax._core.tree import Leaf, field
from conjax._numerics.gamma import log_poisson_mixture, log_poisson_ratio, poisson_pivot
from conjax._numerics.sums import Grouped
from conjax._statistics.base import Statistics, survives, vanishes
from conjax._statistics.rows import Rows


class Totals(Statistics):
    """Statistics of counts: the `events (..., k)` of each kind, and the `exposure` (time or trials) they took.

    `log_likelihood` is that of the rows at the rates max(events, ½) / exposure. Like a scatter about the mean, it
    stays small where a sum of log factorials would swamp float32. `likelihood` names the model of the rows.
    """

    events: Leaf = field(NON_NEGATIVE, "k", running=True)
    exposure: Leaf = field(NON_NEGATIVE, running=True)
    log_likelihood: Leaf = field(REAL, running=True)
    likelihood: str = dataclasses.field(default="poisson")

    @classmethod
    def _count(cls, rows: Rows, events: Array, exposure: Array, row: Callable[..., Array], likelihood: str) -> Self:
        """Add up rows whose log likelihood is `row(events, exposure, rates)`, with the kinds of event on axis 0."""
        over, weights = rows.over(), 1.0 if rows.weights is None else rows.weights
        shape = (*rows.batch_shape, rows.n)
        events = jnp.moveaxis(jnp.broadcast_to(events, (*shape, events.shape[-1])), -1, 0)
        total = lambda terms: over.total(lambda t: (t,), (weights * terms,))[0]
        all_events, all_exposure = total(events), total(exposure)
        rates = poisson_pivot(all_events, all_exposure)
        rates = rates[..., rows.groups] if isinstance(over, Grouped) else rates[..., None]
        log_likelihood = total(row(events, exposure, rates))
        return cls._make(jnp.moveaxis(all_events, 0, -1), all_exposure, log_likelihood, likelihood=likelihood)

    @property
    def _pivot(self) -> Array:
        return poisson_pivot(self.events, self.exposure[..., None])

    def _shift(self, whole: Self) -> Array:
        """The change in `log_likelihood` on moving to the rates of `whole`."""
        parts = zip(self._pair("events"), self._pair("exposure"), strict=True)  # the totals, then their rounding errors
        high, low = (log_poisson_ratio(k, time[..., None], whole._pivot, self._pivot) for k, time in parts)
        return (high + low).sum(-1)

    def _log_mixture(self, alpha: Array, beta: Array) -> Array:
        """The log evidence if each kind of event has a rate drawn from Gamma(alpha (..., k), beta)."""
        mixture = lambda alpha, k, beta, time: log_poisson_mixture(alpha, beta, k, time, poisson_pivot(k, time))
        if alpha.shape[-1] > 2:
            return self.log_likelihood + mixture(alpha, self.events, beta[..., None], self.exposure[..., None]).sum(-1)
        kinds = zip(jnp.unstack(alpha, axis=-1), jnp.unstack(self.events, axis=-1), strict=True)  # quicker one by one
        return self.log_likelihood + sum(mixture(*kind, beta, self.exposure) for kind in kinds)

    def _merge(self, other: Self) -> Self:
        whole = self._plus(events=other.events, exposure=other.exposure)
        return whole._plus(log_likelihood=other.log_likelihood + other._shift(whole) + self._shift(whole))

    def _remove(self, other: Self) -> tuple[Self, Array]:
        def difference(name: str) -> Array:
            (high, low), (other_high, other_low) = self._pair(name), other._pair(name)
            return (high - other_high) + (low - other_low)

        totals, ok = {}, jnp.array(True)
        for name in ("events", "exposure"):
            after, before = difference(name), vars(self)[name]
            gone = vanishes(after, before) & (jnp.abs(after) <= 1e-2)  # an exposure has no natural unit
            totals[name] = jnp.where(gone, 0, after)
            kept = gone | survives(after, before / 16)
            ok &= kept.all(-1) if name == "events" else kept
        left = self._with(**totals)
        shift = other._shift(self) + left._shift(self)
        log_likelihood = difference("log_likelihood") - shift
        empty = (left.exposure == 0) & (left.events == 0).all(-1)
        ok &= empty | (left.exposure > 0) | (self.likelihood == "exponential")
        ok &= empty | survives(jnp.abs(log_likelihood) + 1, jnp.abs(self.log_likelihood) + jnp.abs(shift))
        return left._with(log_likelihood=jnp.where(empty, 0, log_likelihood)), ok

    def _discount(self, factor: Array) -> Self:
        scaled = self._map(lambda leaf, axes: leaf * (factor[..., None] if axes else factor))
        return scaled._plus(log_likelihood=factor * self._shift(scaled))

    def _pool(self) -> Self:
        whole = self._with(events=self.events.sum(0), exposure=self.exposure.sum(0))
        return whole._with(log_likelihood=(self.log_likelihood + self._shift(whole)).sum(0))

    def _finite(self) -> Array:
        return jnp.isfinite(self.log_likelihood)
