"""Weighted sums and cross products of the rows of a matrix, about a centre."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.elementary import ratio
from conjax._numerics.kernels import CACHE_BYTES, batch_kernel, fold_rows, on_one_cpu, with_derivative_of
from conjax._numerics.packing import Alone, Packing, Runs
from conjax._numerics.sums import Grouped, Whole, centre_values, centre_weights, fused_sums


def inner(a: Array, b: Array) -> Array:
    """a bᵀ. With the rows along the last axis, batches of small products run several times faster than aᵀ b."""
    if not _is_small_batch(a, b):
        return linalg.gram(a.mT, b.mT)
    return linalg.contract("...in,...jn->...ij", a, b)


def kernel_inner(a: Array, b: Array) -> Array:
    """`inner` within a `batch_kernel`, where shapes show what is shared. A long sum of products beats a CPU's dot."""
    if b.shape[-2] == 1 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] >= 1024 and on_one_cpu():
        return (a.mT * b.mT).sum(-2)[..., None]
    return inner(a, b)


def _is_small_batch(*columns: Array) -> bool:
    return all(c.shape[-2] <= 24 for c in columns) and math.prod(columns[0].shape[:-2]) > 1


def fits_beside(a: Array, b: Array) -> bool:
    """Whether the columns b fit in the vector lanes that a leaves spare, so that one product of both beats three."""
    return _is_small_batch(a) and a.shape[:-2] == b.shape[:-2] and b.shape[-2] <= -a.shape[-2] % 8


def stored(columns: Array) -> Array:
    """Columns for `inner` to use several times: transposed in memory where that pays."""
    return lax.optimization_barrier(columns) if _is_small_batch(columns) else columns


def weigh(columns: Array, weights: Array | None) -> Array:
    return columns if weights is None else columns * weights[..., None, :]


def piece_rows(x: Array) -> int | None:
    """How many rows of a tall matrix to take at a time, or `None` for all."""
    size = max(
        CACHE_BYTES // 2 // max(x.shape[-1] * math.prod(x.shape[:-2]) * x.dtype.itemsize, 1), 1024, 4 * x.shape[-1]
    )
    return size if x.shape[-2] > 4 * size and on_one_cpu() else None


def sum_over_pieces(terms: Callable[[Callable[[Array, int], Array], Array], Any], n: int, size: int) -> Any:
    """Add up `terms(take, fresh)` over pieces of the rows; see `fold_rows`."""
    shapes = jax.eval_shape(lambda: terms(lambda a, axis: lax.slice_in_dim(a, 0, 1, axis=axis), jnp.ones(1, bool)))
    add = lambda total, take, fresh: jax.tree.map(jnp.add, total, terms(take, fresh))
    return fold_rows(add, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes), n, size)


def centre_of(x: Array, weights: Array | None, over: Runs | Alone) -> Array:
    """A constant near the weighted mean of the rows."""
    x = lax.stop_gradient(x)
    if weights is None:
        return x.sum(-2) / max(x.shape[-2], 1)
    faint = centre_weights(weights)[..., None]
    return ratio(over.total((faint * centre_values(x, weights[..., None])).sum(-2), 1), over.total(faint.sum(-2), 1))


def _sums(x: Array, weights: Array | None, centre: Array) -> tuple[Array, Array]:
    n, d = x.shape[-2:]
    if d >= 48 and n >= 2 * d and x.size >= 2**17 and on_one_cpu():
        return _sums_by_panels(x - centre[..., None, :], weights)
    columns = x.mT - centre[..., None] if _is_small_batch(x.mT) else (x - centre[..., None, :]).mT
    weighted = weigh(columns, weights)
    return weighted.sum(-1), inner(weighted, columns)


def _sums_by_panels(x: Array, weights: Array | None) -> tuple[Array, Array]:
    """XLA would work out both triangles of the products. With the columns in panels, one is copied from the other."""
    d = x.shape[-1]
    width = 16 * -(-d // (32 if d < 384 else 64))
    panels = [x[..., i : i + width] for i in range(0, d, width)]
    weighted = panels if weights is None else [weights[..., None] * panel for panel in panels]
    below = [[linalg.gram(a, b) for b in panels[: i + 1]] for i, a in enumerate(weighted)]
    whole = jnp.block([row + [later[i].mT for later in below[i + 1 :]] for i, row in enumerate(below)])
    return jnp.concatenate([panel.sum(-2) for panel in weighted], -1), whole


def _plain(x: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    centre = centre_of(x, weights, Alone())
    return centre, *_sums(x, weights, centre)


def _narrow(x: Array, weights: Array | None, over: Whole | Grouped) -> tuple[Array, Array, Array]:
    """With few columns, summing each product is several times as quick as a matrix product."""
    d, whole = x.shape[-1], isinstance(over, Whole)
    pairs = [(i, j) for i in range(d) for j in range(i + 1)]
    columns = jnp.unstack(x, axis=-1)
    if whole and weights is None:
        centres = [total / x.shape[-2] for total in fused_sums(*columns)]
    else:
        centres = [over.centre(column, weights) for column in columns]

    def terms(*arrays: Array) -> tuple[Array, ...]:
        centred = [column - centre for column, centre in zip(arrays[:d], arrays[-d:], strict=True)]
        weighted = centred if weights is None else [arrays[d] * column for column in centred]
        return *(weighted[i] * centred[j] for i, j in pairs), *weighted

    rows = (*columns, *([] if weights is None else [weights]))
    sums = (
        fused_sums(*terms(*rows, *(c[..., None] for c in centres))) if whole else over.total(terms, rows, (*centres,))
    )
    matrix = [jnp.stack([sums[pairs.index((max(i, j), min(i, j)))] for j in range(d)], -1) for i in range(d)]
    return jnp.stack(centres, -1), jnp.stack(sums[len(pairs) :], -1), jnp.stack(matrix, -2)


def is_narrow(x: Array) -> bool:
    """Whether the products of these rows are summed in one loop, which stores nothing for each row."""
    return x.shape[-1] <= 3 and 1 < x.shape[-2] <= 256 and on_one_cpu()


@with_derivative_of(_plain)
@batch_kernel(2, 1, scratch=1)
def _tuned(x: Array, weights: Array | None) -> tuple[Array, ...]:
    if (size := piece_rows(x)) is None:
        return _plain(stored(x.mT).mT, weights)
    centre = centre_of(x, weights, Alone())
    terms = lambda take, fresh: _sums(take(x, -2), fresh * (1 if weights is None else take(weights, -1)), centre)
    return centre, *sum_over_pieces(terms, x.shape[-2], size)


def centred_products(x: Array, weights: Array | None, over: Whole | Grouped) -> tuple[Array, ...]:
    """A constant centre c, then Σ w (x − c) and Σ w (x − c)(x − c)ᵀ."""
    if isinstance(over, Whole):
        return _narrow(x, weights, over) if is_narrow(x) else _tuned(x, weights)
    if x.shape[-1] <= 4:
        return _narrow(x, weights, over)
    packing = Packing.of(over.ids, over.number, x.shape[-1])
    x, weights = packing.pack(x, 1), packing.pack(jnp.ones(x.shape[-2], x.dtype) if weights is None else weights, 0)
    centre = centre_of(x, weights, packing.runs)
    first, second = _sums(x, weights, packing.runs.spread(centre, 1))
    return centre, packing.runs.total(first, 1), packing.runs.total(second, 2)
