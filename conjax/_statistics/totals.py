"""Statistics of counts and waiting times."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from conjax._core.blocks import in_blocks
from conjax._core.domains import NON_NEGATIVE, REAL
from conjax._core.tree import Leaf, field
from conjax._numerics.elementary import total
from conjax._numerics.gamma import log_poisson_mixture, log_poisson_ratio, poisson_pivot
from conjax._numerics.running import Running
from conjax._statistics.base import Statistics, survives, vanishes
from conjax._statistics.rows import Rows

_FEW = 3


def over_kinds(term: Callable[..., Array], *arrays: Any) -> Array:
    """The sum of `term` over the kinds of event, which lie along axis 0 or in tuples."""
    return functools.reduce(jnp.add, map(term, *arrays)) if isinstance(arrays[0], tuple) else term(*arrays).sum(0)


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
        """Add up rows whose log likelihood is `row(events, exposure, rates)`, with the kinds of event on axis 0.

        A few kinds go quicker in one array each, and so come as tuples: see `over_kinds`.
        """
        over, few, timed = rows.over(), events.shape[-1] <= _FEW, likelihood != "multinomial"
        events = jnp.broadcast_to(events, (*rows.batch_shape, rows.n, events.shape[-1]))
        weighed = lambda terms: terms if rows.weights is None else rows.weights * terms
        columns = jnp.unstack(events, axis=-1) if few else (jnp.moveaxis(events, -1, 0),)
        sums = over.total(lambda *terms: terms, tuple(map(weighed, columns + (exposure,) * timed)))
        all_events = jnp.stack(sums[: len(columns)], -1) if few else jnp.moveaxis(sums[0], 0, -1)
        all_exposure = sums[-1] if timed else total(all_events)  # trials are the sum of their outcomes
        rates = poisson_pivot(all_events, all_exposure[..., None])
        if few:
            at_rows = tuple(over.at_rows(rate, 0) for rate in jnp.unstack(rates, axis=-1))
            terms = in_blocks(row, columns, exposure, at_rows, scratch=4)
        else:
            moved = lambda e, time, r: row(jnp.moveaxis(e, -1, 0), time, jnp.moveaxis(r, -1, 0))
            terms = in_blocks(moved, events, exposure, over.at_rows(rates, 1), scratch=4, axes=(1, 0, 1))
        (log_likelihood,) = over.total(lambda terms: (terms,), (weighed(terms),))
        return cls._make(all_events, all_exposure, log_likelihood, likelihood=likelihood)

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
        if alpha.shape[-1] > _FEW:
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

    def _running(self, over: Running) -> Self:
        """For updates only: the log likelihood is left out."""
        events = over.totals(self.events, 1)
        nothing = jnp.zeros((), events.dtype)
        return self._with(events=events, exposure=over.totals(self.exposure, 0), log_likelihood=nothing)

    def _finite(self) -> Array:
        return jnp.isfinite(total(self.events) + self.exposure)  # not the log likelihood, which only an evidence needs
