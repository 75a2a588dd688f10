"""Adding rows to a triangular factor by Householder reflections, which is accurate however they are conditioned."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.design import Design, Factor, above_rounding
from conjax._numerics.elementary import accumulate, epsilon, ratio
from conjax._numerics.kernels import fold_rows
from conjax._numerics.products import dots, piece_rows
from conjax._numerics.sums import Take
from conjax._numerics.transforms import scan
from conjax._numerics.twofold import Twofold


def reflect(factor: Factor, design: Design) -> tuple[Factor, Twofold]:
    """`absorb` by Householder reflections, in O(n q²). Negative weights take rows out."""
    if design.runs is not None or (size := piece_rows(design.features)) is None:
        return _reflect(factor, design)

    def step(state: tuple[Factor, Twofold], take: Take, fresh: Array) -> tuple[Factor, Twofold]:
        factor, residual = _reflect(state[0], design.piece(take, fresh))
        return factor, state[1].plus(residual)

    return fold_rows(step, (factor, Twofold.of(jnp.zeros((), factor.root.dtype))), design.features.shape[-2], size)


def _reflect(factor: Factor, design: Design) -> tuple[Factor, Twofold]:
    (x, y), over = design.columns(), design.over
    weights = jnp.broadcast_to(1.0, x.shape[-1:]).astype(x.dtype) if design.weights is None else design.weights
    weights = jnp.broadcast_to(weights, (*weights.shape[:-1], x.shape[-1]))
    dot = lambda columns, weighted: over.total(dots(columns, weighted), 1)
    index = jnp.arange(x.shape[-2])
    if not len(index):
        return factor, design.scatter(y)

    # What is left of a column below this is rounding error, of the arithmetic or of data far from its centre.
    noise = (16 * epsilon(x)) ** 2 * (dot(x * x, jnp.abs(weights)) + (factor.root**2).sum(-2))
    if design.lead is not None:
        centre = jnp.concatenate(
            [jnp.zeros_like(design.centre, shape=(*design.centre.shape[:-1], 1)), design.centre], -1
        )
        noise += (epsilon(x) / 2 * centre) ** 2 * dot(x[..., :1, :] ** 2, jnp.abs(weights))
    own_noise, unused_rows = noise, over.total((weights != 0).sum(-1), 0)
    few = (unused_rows <= max(2 * len(index), 64))[..., None]

    def eliminate(state: tuple[Array, ...], row: tuple[Array, Factor]) -> tuple[tuple[Array, ...], Factor]:
        """Reflect column j of the rows into row j of the factor."""
        (x, y, unused_rows, noise), (j, before) = state, row
        entry = lambda vector: lax.dynamic_index_in_dim(vector, j, vector.ndim - 1)
        column = lax.dynamic_index_in_dim(x, j, x.ndim - 2, keepdims=False)
        xv, yv = dot(x, weights * column), dot(y, weights * column)
        old, squares = entry(before.root), entry(xv)
        skip = (old == 0) & ((jnp.abs(squares) <= entry(noise)) | (unused_rows[..., None] <= 0))
        emptied = (squares < 0) & (jnp.abs(old**2 + squares) <= entry(noise) / (16 * epsilon(x)))
        new = jnp.where(skip | emptied, 0, jnp.sqrt(old**2 + squares))
        per_sum = ratio(1.0, old + new)

        # A row that outweighs the factor's changes places with it (Powell and Reid). Otherwise its rounding error would
        # stay among a `few` rows, and swamp a vague prior in the directions that they say nothing about.
        sizes = weights * column**2
        swapped = over.largest(sizes) & (sizes > over.spread(jnp.where(few & ~skip, old**2, jnp.inf), 1))
        taken = jnp.where(swapped, jnp.sign(column) * jnp.sqrt(weights), 0)
        pick = lambda columns: over.total(dots(columns, taken, sparse=True), 1)
        lead, given = pick(column[..., None, :]), jnp.where(swapped, lax.rsqrt(weights), 0)
        column = jnp.where(swapped, over.spread(old, 1) * given, column)
        per_lead = jnp.where(lead > 0, ratio(1.0, lead + new), per_sum)

        def move(high: Array, low: Array, products: Array, columns: Array, wanted: Array | bool) -> tuple[Array, ...]:
            """Write the reflection as an increment, so that a stream of small ones is not rounded away."""
            step = jnp.where(wanted, ratio(products - squares * per_sum * high, new), 0)
            moved, error = accumulate(high, jnp.where(new == 0, 0, low), jnp.where(new == 0, -high, step))
            direction = (jnp.where(lead > 0, pick(columns), high) + moved) * per_lead
            columns = jnp.where(swapped[..., None, :], linalg.outer(over.spread(high, 1), given), columns)
            return moved, error, columns - linalg.outer(over.spread(direction, 1), column)

        root, root_low, x = move(before.root, before.root_low, xv, x, index >= j)
        projection, projection_low, y = move(before.projection, before.projection_low, yv, y, True)
        if design.judges_rank is not None:  # later columns inherit this one's rounding error
            noise += ratio(jnp.sqrt(entry(own_noise)) * root, 4 * new) ** 2
        unused_rows -= ((old == 0) & ~skip)[..., 0]
        return (x, y, unused_rows, noise), Factor(root, projection, root_low, projection_low)

    rows = index, jax.tree.map(lambda matrix: jnp.moveaxis(matrix, -2, 0), factor)
    (_, left, unused_rows, _), after = scan(eliminate, (x, y, unused_rows, noise), rows)
    factor = jax.tree.map(lambda rows: jnp.moveaxis(rows, 0, -2), after)
    residual = design.scatter(left).without(unused_rows[..., None] <= 0)  # a row that makes a pivot fits exactly
    return factor, above_rounding(residual, dot(y * y, weights))
