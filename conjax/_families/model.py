"""The methods that take data, written once for every family and structured prior."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.checks import checked, is_explaining, quietly, require, spoil
from conjax._core.domains import PROBABILITY
from conjax._core.inputs import Input, as_array, cast_to, float_dtype
from conjax._core.tree import Spec, Tree, broadcast_batches
from conjax._families import sequential
from conjax._numerics.kernels import batch_kernel, map_in_pieces, on_one_cpu, unless_differentiated
from conjax._statistics.base import Statistics
from conjax._statistics.rows import Column, DataKeywords, Rows, check_shapes, clean, count_groups, read

_PIECE = 2**15


class Model(Tree):
    """A prior with its likelihood.

    A subclass names its data in `_columns`, and supplies `_update` and `_log_evidence` as formulas of its statistics.
    Every method that takes data also takes these keywords:

    - `weights (..., n)`: frequency weights; 2 means the row twice.
    - `relative_variance (..., n)`: for Gaussian data, the row's multiple of the noise variance.
    - `where (..., n)`: `False` drops the row, whatever it holds.
    - `groups (n,)` and `num_groups`: integer ids, which add a last batch axis.
    """

    _columns: ClassVar[tuple[Column, ...]]
    _statistics: ClassVar[type[Statistics]]
    _is_gaussian: ClassVar[bool] = True
    _has_matrices: ClassVar[bool] = False
    _needs_batched_data: ClassVar[bool] = True

    def update(self, *data: Input, **keywords: Unpack[DataKeywords]) -> Any:
        """The posterior, given rows of data or their statistics."""
        return self._run(_update, data, keywords)

    def log_marginal_likelihood(self, *data: Input, **keywords: Unpack[DataKeywords]) -> Array:
        """ln p(data), the evidence, for each batch member. On a posterior it is the density of further data."""
        return self._run(_log_evidence, data, keywords)

    def condition(self, *data: Input, **keywords: Unpack[DataKeywords]) -> tuple[Any, Array]:
        """`update` and `log_marginal_likelihood` in one pass. It has the signature of a `lax.scan` step."""
        return self._run(_condition, data, keywords)

    def statistics(self, *data: Input, **keywords: Unpack[DataKeywords]) -> Any:
        """Sufficient statistics, which can be merged, and then stand in for the data."""
        return self._run(_statistics, data, keywords)

    def leave_one_out(self, *data: Input, **keywords: Unpack[DataKeywords]) -> Any:
        """Predictive distributions `(..., n)`: each row given all the others of its group. Improper ones are NaN."""
        return self._run(_leave_one_out, data, keywords)

    def one_step_ahead(self, *data: Input, discount: Input = 1.0, **keywords: Unpack[DataKeywords]) -> Any:
        """Predictive distributions `(..., n)`: each row given the earlier ones of its group. Improper ones are NaN.

        The previous row has weight 1, the one before it `discount`, and so on. The prior is never discounted.
        """
        forgets = type(discount) not in (int, float) or discount != 1
        return self._run(_one_step_ahead, data, keywords, as_array("discount", discount) if forgets else None)

    def _run(self, action: Callable[..., Any], data: tuple[Input, ...], keywords: Any, *extra: Any) -> Any:
        if data and isinstance(data[0], Statistics):
            if len(data) > 1 or any(value is not None for value in keywords.values()):
                raise TypeError("Statistics take no other data or keywords. Pass those to `statistics` instead.")
            if action in (_leave_one_out, _one_step_ahead):
                raise TypeError("Predicting each row needs the rows themselves, not their statistics.")
            return _compiled(self, data[0], extra, action, None)
        rows = read(self._columns, data, keywords)
        if rows.relative_variance is not None and not self._is_gaussian:
            raise TypeError(f"`relative_variance` is for Gaussian data, not {type(self).__name__}. See `weights`.")
        batch_shape = () if rows.groups is None else self.batch_shape
        return _compiled(self, rows, extra, action, count_groups(rows.groups, keywords.get("num_groups"), batch_shape))

    # What a subclass supplies

    def _update(self, statistics: Any) -> Any:
        raise NotImplementedError

    def _log_evidence(self, statistics: Any) -> Array:
        raise NotImplementedError

    def _starts(self, statistics: Any) -> list[dict[str, Array]]:
        """Values for the fields, drawn from the data, for `maximize_evidence` to start from.

        A field that grows `per` another is given as their ratio. The first start may add a `unit` for locations.
        """
        raise NotImplementedError

    # What a subclass may replace

    def _summarise(self, rows: Rows) -> Any:
        return self._statistics._of(rows)

    def _accept(self, statistics: Statistics) -> Any:
        """Check statistics that were given in place of data."""
        if not isinstance(statistics, self._statistics):
            raise TypeError(
                f"{type(self).__name__} takes {self._statistics.__name__}, not {type(statistics).__name__}."
            )
        mine, theirs = self._data_sizes(), statistics._sizes()
        if any(mine.get(letter, size) != size for letter, size in theirs.items()):
            raise ValueError(f"The statistics have sizes {theirs}, but this {type(self).__name__} needs {mine}.")
        broadcast_batches({"family": self.batch_shape, "statistics": statistics.batch_shape})
        return statistics

    def _data_sizes(self) -> dict[str, int]:
        return self._sizes()

    def _has_evidence(self) -> Array:
        """Whether the evidence exists. A requirement says why not."""
        return jnp.array(True)

    def _condition(self, statistics: Any) -> tuple[Any, Array]:
        return self._update(statistics), self._log_evidence(statistics)

    def _evidence_function(self, statistics: Any, names: tuple[str, ...]) -> Callable[[Any], Array]:
        """The evidence of priors that differ from this one in the named fields, for evaluating many times."""
        return lambda prior: prior._log_evidence(statistics)

    def _reusable(self, statistics: Any) -> Any:
        """The statistics in the form that is quickest to use many times."""
        return statistics

    def _tunable(self) -> dict[str, Spec]:
        """The constructor's arguments that `maximize_evidence` can tune."""
        return {name: self._specs[name] for name in self._arguments()}

    def _retuned(self, values: dict[str, Any]) -> Self:
        return self._with(**values)

    def _maximize(self, statistics: Any, names: tuple[str, ...], max_steps: int) -> Any:
        """The `Optimum` by a method of the model's own, or `None` to use the general one."""
        return None

    def _leave_one_out(self, rows: Rows) -> Any:
        return sequential.leave_one_out(self, rows)

    def _one_step_ahead(self, rows: Rows, discount: Array | None) -> Any:
        return sequential.one_step_ahead(self, rows, discount)


def _dispatch(model: Model, data: Any, extra: tuple[Any, ...], action: Callable[..., Any], number: int | None) -> Any:
    """Promote and check everything, then run `action(model, rows or statistics, validity of each member)`."""
    dtype = float_dtype((model, data[:3] if isinstance(data, Rows) else data))
    model = cast_to(model, dtype)
    valid = model._in_domains(matrices=False)
    if isinstance(data, Statistics):
        data = cast_to(data, dtype)
        return action(model, model._accept(data), valid & data._is_valid(), *extra)
    events = tuple(len(column.event) for column in model._columns)
    rows = Rows(*cast_to(data[:3], dtype))._replace(
        keep=data.keep, groups=data.groups, num_groups=number, events=events
    )
    batch = model.batch_shape
    rows = check_shapes(rows, model._columns, model._data_sizes(), batch, model._needs_batched_data)
    cleaned, in_range = clean(rows, model._columns)
    if action in (_leave_one_out, _one_step_ahead):
        return action(model, cleaned, valid & in_range, *extra)
    if (
        model._has_matrices
        and rows.groups is None
        and action in (_update, _log_evidence, _condition)
        and not is_explaining()
    ):
        return _in_cache(action, model, cleaned, valid)
    return action(model, model._summarise(cleaned), valid & in_range, *extra)


def _in_cache(action: Callable[..., Any], model: Model, rows: Rows, valid: Array) -> Any:
    """Take a large batch through the whole action a block at a time, so that its many temporaries stay in cache."""

    def plain(model: Model, arrays: tuple[Any, ...], valid: Array) -> Any:
        with quietly():
            return action(model, model._summarise(Rows(*arrays)._replace(events=rows.events)), valid)

    model_axes = jax.tree.unflatten(jax.tree.structure(model), [len(event) for _, _, event in model._items()])
    blocked = batch_kernel(model_axes, (tuple(1 + axes for axes in rows.events), 1, 1), 0, blocked=True)(plain)
    return unless_differentiated(blocked, plain)(model, rows[:3], valid)


_compiled = checked(_dispatch, static=2)


def usable(statistics: Any, valid: Array) -> Array:
    message = "The data holds NaN, or overflows when squared. Drop such rows with `where=`, or rescale them."
    return valid & require(statistics._finite(), message)


def finish(posterior: Tree, ok: Array) -> Tree:
    posterior = posterior._spoil(ok)
    return posterior.broadcast_to(posterior.batch_shape)


def _statistics(model: Model, statistics: Any, valid: Array) -> Statistics:
    # Statistics do not depend on the prior, so they take none of its batch axes.
    statistics = statistics._compressed()
    return statistics._spoil(usable(statistics, valid.any()))._filled()


def _update(model: Model, statistics: Any, valid: Array) -> Tree:
    ok = usable(statistics, valid)
    return finish(model._update(statistics), ok)


def _log_evidence(model: Model, statistics: Any, valid: Array) -> Array:
    ok = usable(statistics, valid) & model._has_evidence()
    members = math.prod(statistics.batch_shape) if isinstance(statistics, Statistics) else 0
    if members < 2 * _PIECE or model.batch_shape or not on_one_cpu() or model._has_matrices:
        return spoil(model._log_evidence(statistics), ok)
    with quietly():  # one prior for a large batch: keep the temporaries, and those of the gradient, in cache
        values = map_in_pieces(lambda model, part: model._log_evidence(part), model, statistics._flat(), _PIECE)
    return spoil(values.reshape(statistics.batch_shape), ok)


def _condition(model: Model, statistics: Any, valid: Array) -> tuple[Tree, Array]:
    ok, has_evidence = usable(statistics, valid), model._has_evidence()
    posterior, log_evidence = model._condition(statistics)
    return finish(posterior, ok), spoil(log_evidence, ok & has_evidence)


def _by_row(model: Model, rows: Rows, valid: Array, predict: Callable[[], Any]) -> Any:
    ok = sequential.at_rows(usable(model._summarise(rows), valid), rows)
    with quietly():
        predictions = predict()
    whole = predictions._spoil(ok)
    return whole.broadcast_to(jnp.broadcast_shapes(whole.batch_shape, (rows.n,)))


def _leave_one_out(model: Model, rows: Rows, valid: Array) -> Any:
    return _by_row(model, rows, valid, lambda: model._leave_one_out(rows))


def _one_step_ahead(model: Model, rows: Rows, valid: Array, discount: Array | None) -> Any:
    if discount is not None:
        discount = cast_to(discount, rows.data[0].dtype)
        if discount.ndim:
            raise ValueError(f"`discount` must be one number, but has shape {discount.shape}. Use `jax.vmap` for more.")
        valid &= require(PROBABILITY.contains(discount), "`discount` must be between 0 and 1, but is {}.", discount)
    return _by_row(model, rows, valid, lambda: model._one_step_ahead(rows, discount))
