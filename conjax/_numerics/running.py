"""Running totals along the rows, which may fade as they go and start afresh with each group."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.elementary import accumulate, expand
from conjax._numerics.kernels import on_cpu
from conjax._numerics.transforms import scan


class Running(NamedTuple):
    """How the total up to one row carries on to the next. Rows lie along the axis before the event axes."""

    n: int
    decay: Array | None = None  # (..., n): the factor on the total so far
    starts: Array | None = None  # (n,): the rows that inherit nothing

    def previous(self, values: Array, axes: int) -> Array:
        """Each row's predecessor's value, or 0."""
        shifts = [int(i == values.ndim - 1 - axes) for i in range(values.ndim)]
        moved = lax.pad(values, jnp.zeros((), values.dtype), [(s, -s, 0) for s in shifts])
        return moved if self.starts is None else jnp.where(expand(self.starts, axes), 0, moved)

    def carried(self, totals: Array, axes: int) -> Array:
        """The part of each of these running totals that came from the one before."""
        return self.previous(totals, axes) * (1 if self.decay is None else expand(self.decay, axes))

    def totals(self, terms: Array, axes: int) -> Array:
        """For each row, its term plus what is carried."""
        n, plain = self.n, self.decay is None and self.starts is None
        if not terms.ndim:  # the same for every row
            return terms * jnp.arange(1, n + 1, dtype=terms.dtype) if plain else self.totals(jnp.full(n, terms), 0)
        if plain:
            last = jnp.moveaxis(terms, -1 - axes, -1)
            sums = linalg.matvec(jnp.tri(n, dtype=terms.dtype), last) if n <= 128 else jnp.cumsum(last, -1)
            return jnp.moveaxis(sums, -1, -1 - axes)
        decay = jnp.ones(n, terms.dtype) if self.decay is None else self.decay
        starts = jnp.zeros(n, bool) if self.starts is None else self.starts
        terms, decay = (jnp.moveaxis(a, -1 - axes, 0) for a in jnp.broadcast_arrays(terms, expand(decay, axes)))
        totals = (_one_by_one if on_cpu() else _by_doubling)(terms, decay, starts)
        return jnp.moveaxis(totals, 0, -1 - axes)


def _one_by_one(terms: Array, decay: Array, starts: Array) -> Array:
    """XLA compiles so small a loop whole for a CPU, where it then takes a few nanoseconds a row."""

    def add(total: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        high, low = (jnp.where(row[2], 0, row[1] * part) for part in total)
        return (new := accumulate(high, low, row[0])), new[0]

    return scan(add, (jnp.zeros((), terms.dtype),) * 2, (terms, decay, starts))[1]


def _by_doubling(terms: Array, decay: Array, starts: Array) -> Array:
    def join(past: tuple[Array, ...], present: tuple[Array, ...]) -> tuple[Array, ...]:
        return present[0] + jnp.where(present[2], 0, present[1] * past[0]), past[1] * present[1], past[2] | present[2]

    return lax.associative_scan(join, (terms, decay, expand(starts, terms.ndim - 1)))[0]
