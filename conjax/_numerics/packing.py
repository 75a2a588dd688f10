"""Rows sorted by group and laid out in blocks, for grouped matrix products."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from conjax._numerics.kernels import on_one_cpu, place, window
from conjax._numerics.transforms import scan


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs:
    """Items sorted by owner, along the axis before their event axes. Sums go by runs of neighbours, then by owner."""

    owner: Array
    run: Array
    run_owner: Array
    number: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, owner: Array, number: int) -> "Runs":
        length = max(16, math.isqrt(len(owner)))
        run = jnp.cumsum((jnp.arange(len(owner)) % length == 0) | (owner != jnp.roll(owner, 1))) - 1
        runs = min(len(owner), number + len(owner) // length + 2)
        return cls(owner, run, jnp.full(runs, number, owner.dtype).at[run].set(owner), number)

    @classmethod
    def ending_at(cls, ends: Array, items: int) -> "Runs":
        """From where each owner's items end. Any after the last have no owner."""
        return cls.of(jnp.cumsum(jnp.zeros(items, ends.dtype).at[ends].add(1)), len(ends))

    def total(self, values: Array, event_axes: int) -> Array:
        add = functools.partial(jax.ops.segment_sum, indices_are_sorted=True)
        items = jnp.moveaxis(values, -1 - event_axes, 0)
        totals = add(add(items, self.run, len(self.run_owner)), self.run_owner, self.number)
        return jnp.moveaxis(totals, 0, -1 - event_axes)

    def spread(self, values: Array, event_axes: int) -> Array:
        """Each item's owner's value."""
        shared = values.ndim <= event_axes or values.shape[-1 - event_axes] == 1
        return values if shared else jnp.take(values, self.owner, axis=-1 - event_axes, mode="clip")

    def largest(self, values: Array) -> Array:
        """For items that are vectors, a flag on the first of each owner's largest elements."""
        best = jnp.moveaxis(values.max(-1), -1, 0)
        index = jnp.arange(len(best)).reshape(-1, *(1,) * (best.ndim - 1))
        among_own = lambda reduce, items: reduce(items, self.owner, self.number, True).at[self.owner].get(mode="clip")
        leading = jnp.where(best == among_own(jax.ops.segment_max, best), index, len(best))
        return (
            Alone().largest(values) & jnp.moveaxis(index == among_own(jax.ops.segment_min, leading), 0, -1)[..., None]
        )


class Alone(NamedTuple):
    """The `Runs` in which every item is its own owner."""

    def total(self, values: Array, event_axes: int) -> Array:
        return values

    def spread(self, values: Array, event_axes: int) -> Array:
        return values

    def largest(self, values: Array) -> Array:
        n = values.shape[-1]
        return jnp.arange(n) == values.argmax(-1, keepdims=True) if n > 1 else jnp.ones(n, bool)


class AsOne(NamedTuple):
    """The `Runs` in which all items have one owner, which gets no axis."""

    def total(self, values: Array, event_axes: int) -> Array:
        return values.sum(-1 - event_axes)

    def spread(self, values: Array, event_axes: int) -> Array:
        return jnp.expand_dims(values, -1 - event_axes)


def ranks_in_groups(ids: Array, number: int) -> tuple[Array, Array]:
    """For each row, how many earlier ones are in its group; and the size of each group."""
    if not on_one_cpu() or not len(ids):
        order, counts = jnp.argsort(ids, stable=True), jnp.bincount(ids, length=number).astype(ids.dtype)
        ranks = jnp.arange(len(ids), dtype=ids.dtype) - (jnp.cumsum(counts) - counts)[ids[order]]
        return jnp.zeros_like(ranks).at[order].set(ranks), counts

    def count(seen: Array, group: Array) -> tuple[Array, Array]:
        """XLA compiles so small a loop whole, and it is a hundred times as quick as its sort."""
        seen = place(seen, window(seen, group, 1, 0) + 1, group, 0)
        return seen, window(seen, group, 1, 0)[0] - 1  # read after the write, or `seen` would be copied

    counts, ranks = scan(count, jnp.zeros(number, ids.dtype), ids)
    return ranks, counts


class Packing(NamedTuple):
    """Grouped rows laid out in equal blocks, each within one group, so that matrix products do the work.

    Blocks are at most half an average group, so padding adds at most half. They are short, to keep their sums exact,
    but the products of their columns never take more room than the rows and three matrices a group.
    """

    runs: Runs
    source: Array  # (blocks, rows per block): the row in each place, or n for padding
    place: Array  # the inverse

    @classmethod
    def of(cls, ids: Array, number: int, columns: int) -> "Packing":
        n = len(ids)
        size = min(max(n // (2 * max(number, 1)), 1), max(columns, 64))
        blocks = n // size + (min(number, n) if size > 1 else 0)
        blocks += -blocks % 64 * (blocks > 1024)  # for threads to share evenly
        ranks, counts = ranks_in_groups(ids, number)
        needed = -(-counts // size)
        ends = jnp.cumsum(needed)
        places = (ends - needed)[ids] * size + ranks
        source = jnp.full(blocks * size, n).at[places].set(jnp.arange(n)).reshape(blocks, size)
        return cls(Runs.ending_at(ends, blocks), source, places)

    def pack(self, rows: Array, event_axes: int) -> Array:
        if not self.source.size:
            return jnp.expand_dims(rows, -1 - event_axes)
        return jnp.take(rows, self.source, axis=-1 - event_axes, mode="fill", fill_value=0)

    def unpack(self, blocks: Array, event_axes: int) -> Array:
        cut = blocks.ndim - event_axes
        flat = blocks.reshape(*blocks.shape[: cut - 2], self.source.size, *blocks.shape[cut:])
        return jnp.take(flat, self.place, axis=-1 - event_axes)
