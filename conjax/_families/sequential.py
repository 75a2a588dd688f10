"""Predicting each row from the rows before it, or from all the others."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._core.blocks import in_blocks
from conjax._numerics.elementary import expand, is_double
from conjax._numerics.packing import ranks_in_groups
from conjax._numerics.running import Running
from conjax._numerics.transforms import anywhere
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


def leave_one_out(family: Any, rows: Rows) -> Any:
    """Subtract each row from the moments of all, except for the few, such as an outlier, that make up most of them."""
    own, arguments, each = tree_at_rows(family, rows), family._row_arguments(rows), family._summarise_each(rows)
    summarise = lambda rows: tree_at_rows(family._summarise_for_self(rows), rows)

    def subtract(own: Any, whole: Any, row: Any, *arguments: Array) -> tuple[Any, Array]:
        predictions, slack = _predict(own._update(whole._less(row)), *arguments), 1 - row._leverage(whole)
        return predictions, jnp.broadcast_to(slack < (2**-12 if is_double(slack) else 2**-5), predictions.batch_shape)

    quick, fragile = in_blocks(subtract, own, summarise(rows), each, *arguments, scratch=1)
    refit = lambda rows: _predict(own._update(summarise(rows)), *arguments)
    return refit_fragile(rows, quick, fragile, 1 + each._sizes().get("d", 1), refit)


def predict(family: Any, rows: Rows, statistics: Any, update: Callable[[Any, Any], Any] | None = None) -> Any:
    """The distribution of each row, given its own statistics of other rows."""
    update = update or type(family)._update
    formula = lambda own, statistics, *arguments: _predict(update(own, statistics), *arguments)
    return in_blocks(formula, tree_at_rows(family, rows), statistics, *family._row_arguments(rows), scratch=0)


def _predict(posterior: Any, *arguments: Array) -> Any:
    proper = posterior._is_proper()
    return posterior._shielded(proper)._predictive(*arguments)._blanked(proper)._full()


def earlier(family: Any, rows: Rows, discount: Array | None = None) -> Any:
    """For each row, the statistics of the earlier rows of its group."""
    if rows.n == 0:
        return family._summarise_each(rows)
    grouped, (order, starts) = rows.groups is not None, row_order(rows)
    take = lambda array, axes, index: jnp.take(array, index, axis=-1 - axes, mode="clip") if grouped else array
    ordered = rows.map(lambda array, axes: take(array, axes, order))
    over = Running(rows.n, None if discount is None else row_decay(ordered, discount), starts if grouped else None)
    totals = family._summarise_so_far(ordered, over)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(rows.n))
    varies = lambda leaf, axes: leaf.ndim > axes and leaf.shape[-1 - axes] == rows.n
    return totals._map(lambda leaf, axes: take(over.previous(leaf, axes), axes, place) if varies(leaf, axes) else leaf)


def row_order(rows: Rows) -> tuple[Array, Array]:
    """The order that brings each group's rows together, and which places in it start a group."""
    index = jnp.arange(rows.n)
    if rows.groups is None:
        return index, index == 0
    ranks, counts = ranks_in_groups(rows.groups, rows.num_groups)
    order = jnp.zeros_like(index).at[(jnp.cumsum(counts) - counts)[rows.groups] + ranks].set(index)
    return order, ranks[order] == 0


def row_decay(rows: Rows, discount: Array) -> Array:
    """How much each row fades those before it. A dropped row takes no time."""
    return jnp.broadcast_to(discount, rows.n) if rows.keep is None else jnp.where(rows.keep, discount, 1)


def refit_fragile(rows: Rows, predictions: Any, fragile: Array, most: int, refit: Callable[[Rows], Any]) -> Any:
    """Replace closed-form leave-one-out predictions by refits, for rows that the fit leans on almost entirely.

    A row's slack is 1 less its leverage, and the closed form divides by it. Leverages add up to at most `most`, so few
    rows are `fragile`, and each pass refits without one of them in every group and batch member at once.
    """
    predictions, index = predictions._full(), jnp.arange(rows.n)

    def replace(predictions: Any, pending: Array) -> tuple[Any, Array]:
        places = jnp.where(pending, index, -1)
        if rows.groups is None:
            last = places.max(-1, initial=-1)
        else:
            last = jnp.full((*places.shape[:-1], rows.num_groups), -1).at[..., rows.groups].max(places)
        dropped = index == at_rows(last, rows)
        return select(dropped, refit(rows.without(dropped)), predictions), pending & ~dropped

    @jax.checkpoint
    def one_pass(state: tuple[Any, Array], _: None) -> tuple[Any, None]:
        return lax.cond(anywhere(state[1]), replace, lambda *state: state, *state), None

    start = predictions, jnp.broadcast_to(fragile, predictions.batch_shape)
    passes = lambda: lax.scan(one_pass, start, length=min(rows.n, most + most // 31))[0][0]
    return lax.cond(anywhere(fragile), passes, lambda: predictions)


def is_fragile(slack: Array) -> Array:
    return slack < (2**-16 if is_double(slack) else 2**-8)
