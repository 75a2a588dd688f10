"""Sums over rows, whole or by group, that stay accurate in float32 however many rows there are."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics.elementary import ratio, total
from conjax._numerics.kernels import MANY, fold_rows, on_one_cpu, sums_in_one_loop
from conjax._numerics.packing import Runs
from conjax._numerics.transforms import anywhere, like, with_derivative_of

Terms = Callable[..., tuple[Array, ...]]
Take = Callable[[Array, int], Array]

_RUN = 512  # the most terms that are ever added one after another
_SHORT = 32  # up to this many rows, one scalar loop for several sums beats a vector loop for each
_CHUNK = 2**19
_FAINT = 1e-30  # a weight that only matters when all the others are 0


def _plain_sums(*terms: Array) -> tuple[Array, ...]:
    return tuple(term.sum(-1) for term in terms)


@with_derivative_of(_plain_sums)
def fused_sums(*terms: Array) -> tuple[Array, ...]:
    """Several sums in one pass, with none of the terms stored."""
    if terms[0].shape[-1] > 24 and terms[0].shape[-1] % 2 == 0:  # two terms a step halve the chain of additions
        terms = tuple(jnp.add(*jnp.split(term, 2, -1)) for term in terms)
    return sums_in_one_loop(*terms)


@with_derivative_of(_plain_sums)
def lane_sums(*terms: Array) -> tuple[Array, ...]:
    """`fused_sums` for many terms. XLA vectorises no sum with several results, but does a loop around a short one.

    So the rows are dealt into lanes of at most 8, which are added up side by side.
    """
    n = terms[0].shape[-1]
    if n < 8 or terms[0].size < MANY:
        return sums_in_one_loop(*terms)
    lanes = 4 * -(-n // 32)
    whole = n - n % lanes
    dealt = (term[..., :whole].reshape(*term.shape[:-1], -1, lanes) for term in terms)
    sums = tuple(map(total, sums_in_one_loop(*dealt, axis=-2)))
    return sums if whole == n else tuple(map(jnp.add, sums, sums_in_one_loop(*(term[..., whole:] for term in terms))))


def centre_weights(weights: Array) -> Array:
    """Weights for choosing a centre. If all are 0 it still lies among the rows, as their derivatives need."""
    return lax.stop_gradient(weights) + _FAINT


def centre_values(x: Array, weights: Array) -> Array:
    """The values to go with `centre_weights`, in which a huge fill value of weight 0 has no pull."""
    x = lax.stop_gradient(x)
    return jnp.where(weights == 0, jnp.clip(x, -1e12, 1e12), x)


class Whole(NamedTuple):
    """All n rows, along the last axis, belong together."""

    n: int

    def sizes(self, dtype: jnp.dtype) -> Array:
        return jnp.array(self.n, dtype)

    def at_rows(self, values: Array, event_axes: int) -> Array:
        return jnp.expand_dims(values, -1 - event_axes)

    def total(self, terms: Terms, rows: tuple[Array, ...], centres: tuple[Array, ...] = ()) -> tuple[Array, ...]:
        """Sum each of `terms(*rows, *centres)`, where `centres` hold one value per sum and not per row."""
        values = terms(*rows, *(centre[..., None] for centre in centres))
        alike = len({tuple(size for size in v.shape if size != 1) for v in values}) == 1
        if len(values) == 1 or not alike or not 1 < self.n <= _SHORT or not on_one_cpu():
            return _plain_sums(*values)
        sums = fused_sums(*(v.reshape(values[0].shape) for v in values))
        return tuple(total.reshape(v.shape[:-1]) for total, v in zip(sums, values, strict=True))

    def deviations(self, x: Array) -> tuple[Array, ...]:
        """For unweighted rows, a constant c near their mean, Σ (x − c) and Σ (x − c)²."""
        if 0 < self.n <= _SHORT:
            # One pass will do: the mean of four rows is within √(n / 4) standard deviations of the mean of all.
            a, b, c, d = (lax.stop_gradient(x[..., self.n * k // 8, None]) for k in (1, 3, 5, 7))
            centre = ((a + b) + (c + d)) / 4
            # The centre comes out of the same loop, or each later use of it would read the rows again.
            once = jnp.where(jnp.arange(self.n) == 0, centre, 0)
            return self.total(lambda x, once, c: (once, x - c, (x - c) ** 2), (x, once), (centre[..., 0],))
        centre = self.centre(x, None)
        first, second = lambda x, c: (x - c[..., None]).sum(-1), ((x - centre[..., None]) ** 2).sum(-1)

        @with_derivative_of(lambda x, c, _: first(x, c))
        def correction(x: Array, centre: Array, second: Array) -> Array:
            """The centre's rounding error, which is worth a pass only if the rows are far from 0."""
            far = anywhere(self.n * centre**2 > 64 * second)
            return lax.cond(far, lambda: first(x, centre), lambda: jnp.zeros_like(second))

        return centre, correction(x, centre, second), second

    def centre(self, x: Array, weights: Array | None) -> Array:
        """A constant near the weighted mean."""
        x = lax.stop_gradient(x)
        if weights is None:
            return x.sum(-1) / max(self.n, 1)
        return ratio(*self.total(lambda x, w: (w * x, w), (centre_values(x, weights), centre_weights(weights))))


class Grouped(NamedTuple):
    """Each row, along the last axis, belongs to one of `number` groups. Results gain a last axis of that length.

    A row whose id is out of range must have weight 0.
    """

    ids: Array
    number: int
    counts: Array

    @classmethod
    def of(cls, ids: Array, number: int) -> "Grouped":
        return cls(ids, number, _scatter(lambda _, ids: (ids, [jnp.ones_like(ids, jnp.int32)]), ids, number)[0])

    def sizes(self, dtype: jnp.dtype) -> Array:
        return self.counts.astype(dtype)

    def at_rows(self, values: Array, event_axes: int) -> Array:
        return jnp.take(values, self.ids, axis=-1 - event_axes, mode="clip")

    def total(self, terms: Terms, rows: tuple[Array, ...], centres: tuple[Array, ...] = ()) -> tuple[Array, ...]:
        def plain(groups: Grouped, rows: tuple[Array, ...], centres: tuple[Array, ...]) -> tuple[Array, ...]:
            values = terms(*rows, *(_look_up(centre, groups.ids) for centre in centres))
            return tuple(jnp.zeros((*v.shape[:-1], self.number), v.dtype).at[..., groups.ids].add(v) for v in values)

        def spread_out(groups: Grouped, rows: tuple[Array, ...], centres: tuple[Array, ...]) -> tuple[Array, ...]:
            return _spread_total(groups._replace(number=self.number), terms, rows, centres)

        if len(self.ids) <= _RUN:
            return plain(self, rows, centres)
        return with_derivative_of(plain)(spread_out)(self._replace(number=None), rows, centres)  # type: ignore[arg-type]

    def deviations(self, x: Array) -> tuple[Array, ...]:
        centre = self.centre(x, None)
        return centre, *self.total(lambda x, c: (x - c, (x - c) ** 2), (x,), (centre,))

    def centre(self, x: Array, weights: Array | None) -> Array:
        rows = (lax.stop_gradient(x),) if weights is None else (centre_values(x, weights), centre_weights(weights))

        def terms(x: Array, *weight: Array) -> tuple[Array, ...]:
            return (weight[0] * x, weight[0]) if weight else (x,)

        def average(total: Array, *weight: Array) -> Array:
            return ratio(total, weight[0] if weight else self.sizes(x.dtype))

        def improve(_: Array, centre: Array) -> Array:
            return centre + average(*self.total(lambda x, *rest: terms(x - rest[-1], *rest[:-1]), rows, (centre,)))

        # A long plain sum is biased, so large groups get further passes.
        sums = _scatter(lambda take, ids: (ids, list(terms(*(take(r, -1) for r in rows)))), self.ids, self.number)
        passes = anywhere(self.counts > _RUN // 2).astype(int) + anywhere(self.counts > 2**20)
        return lax.fori_loop(0, passes, improve, average(*sums))


def _look_up(table: Array, ids: Array) -> Array:
    return table.at[..., ids].get(mode="clip", wrap_negative_indices=False)


def _scatter(terms: Callable[[Take, Array], tuple[Array, list[Array]]], ids: Array, slots: int) -> list[Array]:
    """Add up `terms(take, ids) = (slots, values)` over the rows, in pieces that stay in cache."""

    def add(tables: list[Array], take: Take, fresh: Array | bool) -> list[Array]:
        places, values = terms(take, take(ids, 0))
        places = jnp.where(fresh, places, -1)
        return [t.at[..., places].add(v, wrap_negative_indices=False) for t, v in zip(tables, values, strict=True)]

    everything: Take = lambda array, _: array
    shapes = jax.eval_shape(lambda: terms(everything, ids)[1])
    tables = [like(jnp.zeros((), s.dtype), s.update(shape=(*s.shape[:-1], slots))) for s in shapes]
    in_pieces = len(ids) > 2 * _CHUNK and on_one_cpu()
    return fold_rows(add, tables, len(ids), _CHUNK) if in_pieces else add(tables, everything, True)


def _spread_total(
    groups: Grouped, terms: Terms, rows: tuple[Array, ...], centres: tuple[Array, ...]
) -> tuple[Array, ...]:
    """Group sums in which a large group is dealt out over extra slots, one per `_RUN` rows, and summed twice."""
    number, spare, extra = groups.number, len(groups.ids) // _RUN, groups.counts // _RUN

    def sums(slots: int, deal: Callable[[Array], Array]) -> tuple[Array, ...]:
        def piece(take: Take, ids: Array) -> tuple[Array, list[Array]]:
            values = terms(*(take(r, -1) for r in rows), *(_look_up(centre, ids) for centre in centres))
            paired = len(values) == 2 and values[0].shape == values[1].shape and on_one_cpu()
            return deal(ids), [lax.complex(*values)] if paired else list(values)  # two sums for one look-up

        tables = _scatter(piece, groups.ids, slots)
        return (tables[0].real, tables[0].imag) if jnp.iscomplexobj(tables[0]) else tuple(tables)

    def crowded() -> tuple[Array, ...]:
        ends = jnp.cumsum(extra)

        def deal(ids: Array) -> Array:
            # Golden-ratio hashing of the position, with which no period of the ids lines up.
            draw = ((jnp.arange(len(ids), dtype=jnp.uint32) * jnp.uint32(2654435769)) >> 8).astype(ends.dtype)
            own = _look_up(extra, ids)
            return jnp.where(own > 0, number + _look_up(ends, ids) - 1 - draw % jnp.maximum(own, 1), ids)

        owners = Runs.ending_at(ends, spare)
        return tuple(table[..., :number] + owners.total(table[..., number:], 0) for table in sums(number + spare, deal))

    return lax.cond(anywhere(extra > 0), crowded, lambda: sums(number, lambda ids: ids))
