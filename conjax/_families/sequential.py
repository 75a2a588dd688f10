"""Predicting each row from the rows before it, or from all the others."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics.elementary import expand, is_double
from conjax._numerics.kernels import anywhere
from conjax._numerics.packing import sort_by_group
from conjax._statistics.rows import Rows


def at_rows(values: Array, rows: Rows, event_axes: int = 0) -> Array:
    """Line up one value per batch member, or per group, with the rows."""
    if rows.groups is None or values.ndim == event_axes:
        return jnp.expand_dims(values, -1 - event_axes)
    return values if values.shape[-1 - event_axes] == 1 else jnp.take(values, rows.groups, axis=-1 - event_axes)


def tree_at_rows(tree: Any, rows: Rows) -> Any:
    return tree._map(lambda leaf, axes: at_rows(leaf, rows, axes))


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    return if_true._map(lambda a, axes, b: jnp.where(expand(condition, axes), a, b), if_false)


def one_step_ahead(family: Any, rows: Rows, discount: Array | None) -> Any:
    return predict(family, rows, _earlier(family._summarise(rows.singly()), rows, discount, reverse=False))


def all_but_each(family: Any, rows: Rows) -> Any:
    """Each row's statistics of the others. Subtracting it from the total would fail for an outlier, so merge."""
    each = family._summarise(rows.singly())
    before, after = (_earlier(each, rows, None, reverse) for reverse in (False, True))
    return before._merge(after)


def predict(family: Any, rows: Rows, statistics: Any) -> Any:
    posterior = tree_at_rows(family, rows)._update(statistics)
    proper = posterior._is_proper()
    return posterior._shielded(proper)._predictive(*family._row_arguments(rows))._blanked(proper)


def row_order(rows: Rows, reverse: bool = False) -> tuple[Array, Array]:
    """The order that brings each group's rows together, and which places in it start a group."""
    order = jnp.arange(rows.n) if rows.groups is None else sort_by_group(rows.groups, rows.num_groups)[0]
    order = order[::-1] if reverse else order
    ids = jnp.zeros_like(order) if rows.groups is None else rows.groups[order]
    return order, jnp.diff(ids, prepend=-1) != 0


def row_decay(rows: Rows, discount: Array) -> Array:
    """How much each row fades those before it. A dropped row takes no time."""
    return jnp.broadcast_to(discount, rows.n) if rows.keep is None else jnp.where(rows.keep, discount, 1)


def _earlier(each: Any, rows: Rows, discount: Array | None, reverse: bool) -> Any:
    """For each row, the merged statistics of the earlier rows of its group.

    The rows form a square of side √n. One loop runs along all its lines at once, and a second carries the lines'
    totals forward, so the work is linear and the compiled program does not grow with n.
    """
    n, shape = rows.n, (*rows.batch_shape, rows.n)
    if n == 0:
        return each
    width = math.isqrt(n - 1) + 1
    order, starts = row_order(rows, reverse)
    # Each place holds the row before it, so that a running total stops short of the row itself.
    places = jnp.minimum(jnp.arange(width * -(-n // width)), n - 1).reshape(-1, width).T
    source, starts = order[places - 1], starts[places].reshape(*places.shape, *(1,) * (len(shape) - 1))
    arrange = lambda leaf, axes: jnp.moveaxis(leaf, -1 - axes, 0)[source]
    each = each.broadcast_to(shape)._map(arrange)
    each = select(starts, jax.tree.map(jnp.zeros_like, each), each)
    decay = None if discount is None else arrange(jnp.broadcast_to(row_decay(rows, discount), shape), 0)

    def join(first: Any, second: Any) -> Any:
        (past, past_start, past_decay), (present, start, decay) = first, second
        merged = (past if decay is None else past._discount(decay))._merge(present)
        return select(start, present, merged), past_start | start, None if decay is None else past_decay * decay

    def running(items: Any) -> tuple[Any, Any]:
        empty = (
            *jax.tree.map(lambda a: jnp.zeros_like(a[0]), items[:2]),
            None if decay is None else jnp.ones_like(items[2][0]),
        )
        return lax.scan(lambda state, item: (new := join(state, item), (state, new)), empty, items)

    totals, (_, within) = running((each, starts, decay))
    _, (carried, _) = running(totals)
    merged = join(carried, within)[0]
    place = jnp.zeros_like(order).at[order].set(jnp.arange(n))
    return merged._map(lambda leaf, axes: jnp.moveaxis(leaf[place % width, place // width], 0, -1 - axes))


def refit_fragile(rows: Rows, predictions: Any, slack: Array, most: int, refit: Callable[[Rows], Any]) -> Any:
    """Replace closed-form leave-one-out predictions by refits, for rows that the fit leans on almost entirely.

    `slack` is 1 less a row's leverage; the closed form divides by it. Leverages add up to at most `most`, so few rows
    are fragile, and each pass refits without one of them in every group and batch member at once.
    """
    fragile = jnp.broadcast_to(is_fragile(slack), predictions.batch_shape)
    order, starts = row_order(rows)
    seen = jnp.cumsum(fragile[..., order], -1)
    before = lax.cummax(jnp.where(starts, seen - fragile[..., order], 0), seen.ndim - 1)
    turn = jnp.where(fragile, jnp.zeros_like(seen).at[..., order].set(seen - before), 0)

    @jax.checkpoint
    def one_pass(predictions: Any, number: Array) -> tuple[Any, None]:
        dropped = turn == number
        replace = lambda: select(dropped, refit(rows.without(dropped)), predictions)
        return lax.cond(anywhere(dropped), replace, lambda: predictions), None

    predictions = predictions._full()
    passes = jnp.arange(1, 1 + min(rows.n, most + most // 100 + 1))
    return lax.cond(anywhere(fragile), lambda: lax.scan(one_pass, predictions, passes)[0], lambda: predictions)


def is_fragile(slack: Array) -> Array:
    return slack < (2**-16 if is_double(slack) else 2**-8)
