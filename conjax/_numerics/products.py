"""Weighted sums and cross products of the rows of a matrix, about a centre."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg, twofold, written_out
from conjax._numerics.elementary import ratio, total
from conjax._numerics.kernels import CACHE_BYTES, apart, batch_kernel, fold_rows, on_one_cpu
from conjax._numerics.packing import Alone, Packing, Runs
from conjax._numerics.sums import Grouped, Take, Whole, centre_values, centre_weights, lane_sums
from conjax._numerics.transforms import with_derivative_of
from conjax._numerics.twofold import Twofold


def inner(a: Array, b: Array) -> Array:
    """a bᵀ. With the rows along the last axis, batches of small products run several times faster than aᵀ b."""
    if not _is_small_batch(a, b):
        return linalg.gram(a.mT, b.mT)
    return linalg.contract("...in,...jn->...ij", a, b)


def kernel_inner(a: Array, b: Array) -> Array:
    """`inner` for values alone: it is quicker, but has no derivative worth taking."""
    if a.shape[-2] > 1 and written_out.pays(a.mT, b.mT):
        return written_out.sum_rows(linalg.outer, (a.mT, b.mT))
    if b.shape[-2] == 1 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] >= 1024 and on_one_cpu():
        return _summed_product(a.mT, b.mT)[..., None]  # for one long column, this beats a CPU's dot
    return inner(a, b)


def dots(columns: Array, vector: Array, sparse: bool = False) -> Array:
    """Each column times a vector, rounded little enough to tell a redundant column by. A `sparse` one is exact."""
    if vector.shape[-1] <= 8:
        return total(columns * vector[..., None, :])
    if vector.shape[-1] <= 32 or sparse:
        return linalg.matvec(columns, vector)
    return apart(jnp.multiply, columns, vector[..., None, :]).sum(-1)  # fused, they would be added one after another


def _summed_product(a: Array, b: Array) -> Array:
    """Over the rows, without any batch axes of length 1, which make it up to 100 times slower in jaxlib 0.10."""
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    units = tuple(i for i, length in enumerate(batch) if length == 1)
    a, b = (lax.broadcast_to_rank(m, len(batch) + 2).squeeze(units) for m in (a, b))
    return jnp.expand_dims((a * b).sum(-2), units)


def _is_small_batch(*columns: Array) -> bool:
    return all(c.shape[-2] <= 24 for c in columns) and math.prod(columns[0].shape[:-2]) > 1


def weigh(columns: Array, weights: Array | None) -> Array:
    return columns if weights is None else columns * weights[..., None, :]


def piece_rows(x: Array) -> int | None:
    """How many rows of a tall matrix to take at a time, or `None` for all."""
    row_bytes = x.shape[-1] * math.prod(x.shape[:-2]) * x.dtype.itemsize
    size = max(CACHE_BYTES // 2 // max(row_bytes, 1), 1024, 4 * x.shape[-1])
    return size if x.shape[-2] > 4 * size and on_one_cpu() else None


def sum_over_pieces(terms: Callable[[Take, Array], Any], n: int, size: int) -> Any:
    """Add up `terms(take, fresh)` over pieces of the rows; see `fold_rows`."""
    shapes = jax.eval_shape(lambda: terms(lambda a, axis: lax.slice_in_dim(a, 0, 1, axis=axis), jnp.ones(1, bool)))
    is_twofold = lambda node: isinstance(node, Twofold)
    plus = lambda so_far, part: so_far.plus(part) if is_twofold(so_far) else so_far + part
    add = lambda so_far, take, fresh: jax.tree.map(plus, so_far, terms(take, fresh), is_leaf=is_twofold)
    return fold_rows(add, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes), n, size)


def centre_of(x: Array, weights: Array | None, over: Runs | Alone) -> Array:
    """A constant near the weighted mean of the rows."""
    x = lax.stop_gradient(x)
    if weights is None:
        return _row_total(jnp.asarray, x) / max(x.shape[-2], 1)
    moment = _row_total(lambda x, w: centre_weights(w) * centre_values(x, w), x, weights[..., None])
    return ratio(over.total(moment, 1), over.total(centre_weights(weights).sum(-1, keepdims=True), 1))


def _row_total(term: Callable[..., Array], *rows: Array) -> Array:
    suited = rows[0].shape[-1] > 1 and written_out.pays(*rows)
    return written_out.sum_rows(term, lax.stop_gradient(rows)) if suited else term(*rows).sum(-2)


def _sums(x: Array, weights: Array | None, centre: Array) -> tuple[Array, Array]:
    (n, d), rows = x.shape[-2:], x - centre[..., None, :]
    if d >= 48 and n >= 2 * d and x.size >= 2**17 and on_one_cpu():
        return _sums_by_panels(rows, weights)
    weighted = weigh(rows.mT, weights)
    return weighted.sum(-1), inner(weighted, rows.mT)


def _sums_by_panels(rows: Array, weights: Array | None) -> tuple[Array, Array]:
    """XLA would work out both triangles of the products. With the columns in panels, one is copied from the other."""
    d = rows.shape[-1]
    width = 16 * -(-d // (32 if d < 384 else 64))
    panels = [rows[..., i : i + width] for i in range(0, d, width)]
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
    if not whole:
        centres = [over.centre(column, weights) for column in columns]
    elif weights is None:
        centres = [moment / x.shape[-2] for moment in lane_sums(*lax.stop_gradient(columns))]
    else:
        faint = centre_weights(weights)
        weight, *moments = lane_sums(
            *jnp.broadcast_arrays(faint, *(faint * centre_values(c, weights) for c in columns))
        )
        centres = [ratio(moment, weight) for moment in moments]

    def terms(*arrays: Array) -> tuple[Array, ...]:
        centred = [column - centre for column, centre in zip(arrays[:d], arrays[-d:], strict=True)]
        weighted = centred if weights is None else [arrays[d] * column for column in centred]
        return *(weighted[i] * centred[j] for i, j in pairs), *weighted

    rows = (*columns, *([] if weights is None else [weights]))
    sums = lane_sums(*terms(*rows, *(c[..., None] for c in centres))) if whole else over.total(terms, rows, (*centres,))
    matrix = [jnp.stack([sums[pairs.index((max(i, j), min(i, j)))] for j in range(d)], -1) for i in range(d)]
    return jnp.stack(centres, -1), jnp.stack(sums[len(pairs) :], -1), jnp.stack(matrix, -2)


def is_narrow(x: Array) -> bool:
    """Whether the products of these rows are summed in one loop, which stores nothing for each row."""
    return x.shape[-1] <= 4 and 1 < x.shape[-2] <= 256 and on_one_cpu()


def _tuned_sums(x: Array, weights: Array | None, centre: Array) -> tuple[Array, Array]:
    if not written_out.pays(x) or centre.shape[:-1] != x.shape[:-2]:
        return _sums(x, weights, centre)

    def terms(x: Array, weight: Array | None, centre: Array) -> tuple[Array, Array]:
        # Each factor is centred after it is broadcast, or XLA would store the centred row.
        gap = lambda axis: jnp.expand_dims(x, axis) - jnp.expand_dims(centre, axis)
        if weight is None:
            return x - centre, gap(-1) * gap(-2)
        return weight * (x - centre), weight[..., None] * gap(-1) * gap(-2)

    if weights is None:
        return written_out.sum_rows(lambda x, centre: terms(x, None, centre), (x,), (centre,))
    return written_out.sum_rows(terms, (x, weights[..., None]), (centre,))


def _sum_in_pieces(terms: Callable[[Array, Array | None], Any], x: Array, weights: Array | None) -> Any:
    """`terms(x, weights)`, which add over rows."""
    if (size := piece_rows(x)) is None:
        return terms(x, weights)
    fresh_weights = lambda take, fresh: fresh.astype(x.dtype) * (1 if weights is None else take(weights, -1))
    return sum_over_pieces(lambda take, fresh: terms(take(x, -2), fresh_weights(take, fresh)), x.shape[-2], size)


@with_derivative_of(_plain)
@batch_kernel(2, 1, scratch=1)
def _tuned(x: Array, weights: Array | None) -> tuple[Array, ...]:
    centre = centre_of(x, weights, Alone())
    return centre, *_sum_in_pieces(lambda x, weights: _tuned_sums(x, weights, centre), x, weights)


def _packed(x: Array, weights: Array | None, groups: Grouped) -> tuple[Array, Array, Runs]:
    packing = Packing.of(groups.ids, groups.number, x.shape[-1])
    weights = jnp.ones(x.shape[-2], x.dtype) if weights is None else weights
    return packing.pack(x, 1), packing.pack(weights, 0), packing.runs


def centred_products(x: Array, weights: Array | None, over: Whole | Grouped) -> tuple[Array, ...]:
    """A constant centre c, then Σ w (x − c) and Σ w (x − c)(x − c)ᵀ."""
    if isinstance(over, Whole):
        return _narrow(x, weights, over) if is_narrow(x) else _tuned(x, weights)
    if x.shape[-1] <= 4:
        return _narrow(x, weights, over)
    x, weights, runs = _packed(x, weights, over)
    centre = centre_of(x, weights, runs)
    first, second = with_derivative_of(_sums)(_tuned_sums)(x, weights, runs.spread(centre, 1))
    return centre, runs.total(first, 1), runs.total(second, 2)


@batch_kernel(2, 1, Twofold._make([1, 1]), scratch=3)
def _exact_about(x: Array, weights: Array | None, mean: Twofold) -> Twofold:
    terms = lambda x, weights: twofold.scatter((x - mean.high[..., None, :]) - mean.low[..., None, :], weights)
    return _sum_in_pieces(terms, x, weights)


def exact_scatter(x: Array, weights: Array | None, mean: Twofold, over: Whole | Grouped) -> Twofold:
    """Σ w (x − mean)(x − mean)ᵀ in twice the precision, for its value alone."""
    if isinstance(over, Whole):
        return _exact_about(x, weights, mean)
    x, weights, runs = _packed(x, weights, over)
    return _exact_about(x, weights, Twofold(*(runs.spread(part, 1) for part in mean))).total(runs)
