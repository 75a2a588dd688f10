"""What each method that takes data does once it is compiled: check, summarise, apply the formulas, and finish."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.blocks import in_blocks
from conjax._core.checks import checked, quietly, require, spoil
from conjax._core.domains import PROBABILITY
from conjax._core.inputs import cast_to, float_dtype
from conjax._core.tree import Tree
from conjax._families import sequential
from conjax._numerics.kernels import map_in_pieces, on_one_cpu
from conjax._statistics.base import Statistics
from conjax._statistics.rows import Rows, check_shapes, clean

if TYPE_CHECKING:
    from conjax._families.model import Model

NOT_FINITE = "The data holds NaN, or overflows when squared. Drop such rows with `where=`, or rescale them."
_MANY = 2**16


def _dispatch(model: Model, data: Any, extra: tuple[Any, ...], action: Callable[..., Any], number: int | None) -> Any:
    """Promote and check everything, then run `action(model, rows or statistics, validity of each member)`."""
    dtype = float_dtype((model, data[:3] if isinstance(data, Rows) else data))
    model = cast_to(model, dtype)
    valid = model._in_domains(matrices=False)
    if isinstance(data, Statistics):
        data = cast_to(data, dtype)
        statistics, valid = model._accept(data), valid & data._is_valid()
        if action in (update, condition) and isinstance(statistics, Statistics):
            return in_blocks(action, model, statistics, valid, scratch=model._has_matrices)
        return action(model, statistics, valid, *extra)
    events = tuple(len(column.event) for column in model._columns)
    rows = Rows(*cast_to(data[:3], dtype))._replace(
        keep=data.keep, groups=data.groups, num_groups=number, events=events
    )
    batch = model.batch_shape
    rows = check_shapes(rows, model._columns, model._data_sizes(), batch, model._needs_batched_data)
    cleaned, in_range = clean(rows, model._columns)
    by_row, at_once = action in (leave_one_out, one_step_ahead), action in (update, log_evidence, condition)

    def on_rows(model: Model, rows: Rows, valid: Array) -> Any:
        if at_once:
            return action(model, model._summarise_for_self(rows, action is not update), valid)
        return action(model, rows if by_row else model._summarise(rows), valid, *extra)

    members_apart = at_once or (by_row and not jax.tree.leaves(extra))
    if rows.groups is not None or not members_apart:
        return on_rows(model, cleaned, valid & in_range)

    def on_block(model: Model, arrays: tuple[Any, ...], valid: Array) -> Any:
        return on_rows(model, clean(Rows(*arrays)._replace(events=events), model._columns)[0], valid)

    axes = None, (tuple(1 + axes for axes in events), 1, 1, 1), None
    scratch = (3 if model._has_matrices else 1) if by_row else model._statistics._scratch(cleaned)
    return in_blocks(on_block, model, rows[:4], valid, scratch=scratch, axes=axes)


def _on_any_mesh(
    model: Model, data: Any, extra: tuple[Any, ...], action: Callable[..., Any], number: int | None
) -> Any:
    """On a mesh with explicit axes, XLA shards the work. A batch stays sharded, and all else goes to every device."""
    meshes = [mesh for leaf in jax.tree.leaves((data, model)) if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes]
    if not meshes:
        return _dispatch(model, data, extra, action, number)
    spec = _batch_spec(model, data) if action in (update, log_evidence, condition) and number is None else ()
    with jax.sharding.use_abstract_mesh(meshes[0]):
        run = lambda model, data, extra: _dispatch(model, data, extra, action, number)
        return jax.sharding.auto_axes(run, out_sharding=jax.sharding.PartitionSpec(*spec))(model, data, extra)


def _batch_spec(model: Model, data: Any) -> tuple[Any, ...]:
    """The mesh axis, or `None`, of each batch axis of the result."""
    leaves = [
        (leaf, len(event)) for tree in (data, model) if isinstance(tree, Tree) for _, leaf, event in tree._items()
    ]
    if isinstance(data, Rows):
        leaves += [(array, 1 + len(column.event)) for array, column in zip(data.data, model._columns, strict=True)]
        leaves += [(array, 1) for array in data[1:4] if array is not None]
    specs = [tuple(jax.typeof(leaf).sharding.spec)[: max(leaf.ndim - axes, 0)] for leaf, axes in leaves]
    finest = max(specs, key=lambda spec: len(spec) - spec.count(None))
    return (None,) * (max(map(len, specs)) - len(finest)) + finest


run = checked(_on_any_mesh, static=2)


def usable(statistics: Any, valid: Array) -> Array:
    return valid & require(statistics._finite(), NOT_FINITE)


def finish(posterior: Tree, ok: Array) -> Tree:
    posterior = posterior._spoil(ok)
    return posterior._full()


def statistics_of(model: Model, statistics: Any, valid: Array) -> Statistics:
    # Statistics do not depend on the prior, so they take none of its batch axes.
    statistics = statistics._compressed()
    return statistics._spoil(usable(statistics, valid.any()))._filled()


def update(model: Model, statistics: Any, valid: Array) -> Tree:
    ok = usable(statistics, valid)
    return finish(model._update(statistics), ok)


def log_evidence(model: Model, statistics: Any, valid: Array) -> Array:
    ok = usable(statistics, valid) & model._has_evidence()
    members = math.prod(statistics.batch_shape) if isinstance(statistics, Statistics) else 0
    if members < _MANY or model.batch_shape or not on_one_cpu() or model._has_matrices:
        return spoil(model._log_evidence(statistics), ok)
    with quietly():  # one prior for a large batch: keep the temporaries, and those of the gradient, in cache
        values = map_in_pieces(lambda model, part: model._log_evidence(part), model, statistics._flat())
    return spoil(values.reshape(statistics.batch_shape), ok)


def condition(model: Model, statistics: Any, valid: Array) -> tuple[Tree, Array]:
    ok, has_evidence = usable(statistics, valid), model._has_evidence()
    posterior, log_evidence = model._condition(statistics)
    return finish(posterior, ok), spoil(log_evidence, ok & has_evidence)


def _by_row(model: Model, rows: Rows, valid: Array, predict: Callable[[], Any]) -> Any:
    ok = sequential.at_rows(usable(model._summarise_for_self(rows), valid), rows)
    with quietly():
        predictions = predict()
    whole = predictions._spoil(ok)
    return whole.broadcast_to(jnp.broadcast_shapes(whole.batch_shape, (rows.n,)))


def leave_one_out(model: Model, rows: Rows, valid: Array) -> Any:
    return _by_row(model, rows, valid, lambda: model._leave_one_out(rows))


def one_step_ahead(model: Model, rows: Rows, valid: Array, discount: Array | None) -> Any:
    if discount is not None:
        discount = cast_to(discount, rows.data[0].dtype)
        if discount.ndim:
            raise ValueError(f"`discount` must be one number, but has shape {discount.shape}. Use `jax.vmap` for more.")
        valid &= require(PROBABILITY.contains(discount), "`discount` must be between 0 and 1, but is {}.", discount)
    return _by_row(model, rows, valid, lambda: model._one_step_ahead(rows, discount))
