"""Rows of data with their weights, masks and groups: read, checked and cleaned in one place."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from conjax._core.checks import is_concrete, require, spoil
from conjax._core.domains import NON_NEGATIVE, POSITIVE, REAL, Domain
from conjax._core.inputs import Input, as_array, as_data, as_group_ids, as_mask, as_numbers
from conjax._core.tree import broadcast_batches
from conjax._numerics.elementary import divide, expand
from conjax._numerics.sums import Grouped, Whole

_MOST_INFERRED_GROUPS = 2**24
_KEYWORDS = ("weights", "relative_variance", "where", "groups", "num_groups")


class Column(NamedTuple):
    """One data argument of a family."""

    name: str
    event: str = ""  # the letter of its event axis, if it has one
    domain: Domain = REAL
    default: float | None = None
    hint: str = ""  # what else to say about a wrong shape
    is_total: bool = False  # whether the first column is a part of this one


class DataKeywords(TypedDict, total=False):
    """The keywords that go wherever data does. Data arguments may be given by name too."""

    weights: Input
    relative_variance: Input
    where: Input
    groups: Input
    num_groups: int | None
    trials: Input
    exposure: Input
    observed: Input


class Rows(NamedTuple):
    """Data arguments of shape (..., n, *event), and keywords of shape (..., n) or `None`."""

    data: tuple[Array, ...]
    weights: Array | None = None
    relative_variance: Array | None = None
    keep: Array | None = None
    groups: Array | None = None
    num_groups: Any = None  # an int, held apart from the arrays when they cross into `jit`
    events: Any = None  # the number of event axes of each data argument
    grouped: Any = None  # the `Grouped` for `groups`
    unmasked: Any = None  # these rows before cleaning, as a dropped row is still predicted

    @property
    def n(self) -> int:
        return self.data[0].shape[-1 - self.events[0]]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shapes = [a.shape[: -1 - axes] for a, axes in zip(self.data, self.events, strict=True)]
        return jnp.broadcast_shapes(*shapes, *(a.shape[:-1] for a in self[1:4] if a is not None))

    @property
    def precision(self) -> Array | None:
        """Each row's weight in means and scatters."""
        if self.relative_variance is None:
            return self.weights
        return divide(1.0 if self.weights is None else self.weights, self.relative_variance)

    @property
    def noise_multiple(self) -> Array:
        """The relative variance to predict each row with. A dropped row keeps its own, if that is valid."""
        given = (self.unmasked or self).relative_variance
        return jnp.ones((), self.data[0].dtype) if given is None else jnp.where(POSITIVE.contains(given), given, 1)

    def over(self) -> Whole | Grouped:
        return Whole(self.n) if self.groups is None else self.grouped

    def counts(self, over: Whole | Grouped) -> tuple[Array, Array]:
        """Σ w and Σ w ln r."""
        dtype = self.data[0].dtype
        count = over.sizes(dtype) if self.weights is None else over.total(lambda w: (w,), (self.weights,))[0]
        if self.relative_variance is None:
            return count, jnp.zeros((), dtype)
        logs = jnp.log(self.relative_variance) * (1.0 if self.weights is None else self.weights)
        return count, over.total(lambda v: (v,), (logs,))[0]

    def map(self, function: Callable[[Array, int], Array]) -> "Rows":
        """Apply `function(array, number of event axes)` to the data and its keywords, and forget the groups."""
        data = tuple(function(a, axes) for a, axes in zip(self.data, self.events, strict=True))
        weights, variance, keep = (None if a is None else function(a, 0) for a in self[1:4])
        return Rows(data, weights, variance, keep, events=self.events)

    def singly(self) -> "Rows":
        """Each row as a batch member of its own."""
        return self.map(lambda a, axes: jnp.expand_dims(a, -1 - axes))

    def without(self, dropped: Array) -> "Rows":
        weights = jnp.ones((), self.data[0].dtype) if self.weights is None else self.weights
        return self._replace(weights=jnp.where(dropped, 0, weights))


def read(columns: tuple[Column, ...], data: tuple[Input, ...], keywords: dict[str, Any]) -> Rows:
    """Turn a call's arguments into arrays. Nothing here depends on traced values."""
    names = [column.name for column in columns]
    if unknown := keywords.keys() - {*names[len(data) :], *_KEYWORDS}:
        raise TypeError(
            f"Unexpected keyword `{min(unknown)}`. The data arguments are {', '.join(names)}, and the keywords are "
            f"{', '.join(_KEYWORDS)}."
        )
    values = [*data, *(keywords.get(column.name, column.default) for column in columns[len(data) :])]
    if len(values) > len(columns) or any(value is None for value in values):
        raise TypeError(f"Expected the data as ({', '.join(names)}), or statistics in their place.")
    optional = lambda name, convert: None if keywords.get(name) is None else convert(name, keywords[name])
    keep = optional("where", as_mask)
    arrays = tuple(
        (as_data(c.name, value, len(c.event), keep) if c.domain is REAL else as_array(c.name, value))
        for c, value in zip(columns, values, strict=True)
    )
    if columns[-1].is_total:
        _refuse_lost_failures(values, arrays)
    groups = optional("groups", lambda _, ids: as_group_ids(ids, keep))
    return Rows(arrays, optional("weights", as_array), optional("relative_variance", as_array), keep, groups)


def _refuse_lost_failures(given: list[Input], cast: tuple[Any, ...]) -> None:
    """Above 2²⁴ trials, float32 can round away the few that failed."""
    if is_concrete(cast) and not isinstance(cast[1], jax.Array) and np.max(cast[1], initial=0) >= 2**24:
        failures = np.float64(as_numbers("trials", given[1])) - as_numbers("successes", given[0])
        rounded = np.float64(jax.device_put(cast[1])) - np.float64(jax.device_put(cast[0]))
        if (np.abs(rounded - failures) > 1e-3 * np.abs(failures)).any():
            raise ValueError(
                "float32 would round `trials` − `successes` away. Count the failures instead, or set `jax_enable_x64`."
            )


def count_groups(ids: Array | None, given: Any, batch_shape: tuple[int, ...]) -> int | None:
    if ids is None:
        if given is not None:
            raise TypeError("`num_groups` was given without `groups`.")
        return None
    if given is not None:
        if isinstance(given, jax.core.Tracer) or not given >= 1 or given % 1:
            raise ValueError(f"`num_groups` must be a concrete positive integer, but is {given}.")
        return int(given)
    if batch_shape:
        return batch_shape[-1]
    if isinstance(ids, jax.core.Tracer):
        raise ValueError("`groups` is traced, so its largest id is unknown. Pass `num_groups`.")
    number = int(np.asarray(ids).max(initial=0)) + 1
    if number > max(_MOST_INFERRED_GROUPS, len(ids)):
        raise ValueError(
            f"`groups` holds the id {number - 1} among {len(ids)} rows, which would make that many groups. Number them "
            "from 0 with `pandas.factorize`, or pass `num_groups` if you do want them all."
        )
    return number


def check_shapes(
    rows: Rows, columns: tuple[Column, ...], sizes: dict[str, int], batch: tuple[int, ...], strict: bool
) -> Rows:
    """Match the shapes against each other and a family's, and stretch scalars along the rows."""
    for column, array in zip(columns, rows.data, strict=True):
        wanted = f"(..., n, {sizes.get(column.event, column.event)})" if column.event else "(..., n)"
        missing = array.ndim <= len(column.event) and column.default is None
        if missing or (column.event and sizes.get(column.event, array.shape[-1]) != array.shape[-1]):
            hint = f" For one row write `{column.name}[None]`" if missing else ""
            hint += f", and for one column `{column.name}[:, None]`." if missing and column.event else "." * missing
            hint += column.hint
            raise ValueError(f"`{column.name}` must have shape {wanted}, but has shape {array.shape}.{hint}")
    first, n, shapes = columns[0].name, rows.n, {}
    rank = rows.data[0].ndim - len(columns[0].event)

    def along_rows(name: str, array: Array | None, axes: int = 0, stretch: bool = True) -> Any:
        if array is None:
            return None
        if stretch and (array.ndim == 0 or (array.shape[-1] == 1 and array.ndim <= rank)):
            array = jnp.broadcast_to(array, (*array.shape[:-1], n))
        if array.shape[-1 - axes] != n:
            hint = ""
            if not axes and array.ndim > 1 and array.shape[-2] == n:
                hint = f" Rows go along the last axis: for one column write `{name}[:, 0]`, and for a batch `{name}.T`."
                hint += " For correlated outputs use NormalInverseWishartRegression." * (name == "y")
            raise ValueError(f"`{first}` has {n} rows, but `{name}` has shape {array.shape}: they must match.{hint}")
        shapes[name] = array.shape[: -1 - axes]
        return array

    data = tuple(
        along_rows(c.name, a, len(c.event), c.default is not None) for c, a in zip(columns, rows.data, strict=True)
    )
    weights, variance, keep = map(along_rows, ("weights", "relative_variance", "where"), rows[1:4])
    along_rows("groups", rows.groups, stretch=False)
    own = broadcast_batches(shapes) + (() if rows.groups is None else (rows.num_groups,))
    if strict and len(own) < len(batch):
        raise ValueError(
            f"The family has batch shape {batch}, so `{first}`, of shape {data[0].shape}, needs as many batch axes "
            f"before its rows. Write `{first}[:, None]` for one observation each, or `{first}[None, :]` for the same "
            "data for all."
        )
    if rows.num_groups == 1 and batch[-1:] > (1,):
        raise ValueError(f"`num_groups` is 1, but the family's last batch axis has {batch[-1]} groups. Leave it out.")
    broadcast_batches({"family": batch, first if rows.groups is None else f"{first} by groups": own})
    return rows._replace(data=data, weights=weights, relative_variance=variance, keep=keep)


def clean(rows: Rows, columns: tuple[Column, ...]) -> tuple[Rows, Array]:
    """Blank the dropped rows, and put NaN in invalid ones. Also returns whether every group id is in range."""
    keep = rows.keep

    def one(name: str, array: Array | None, domain: Domain, blank: float, axes: int = 0) -> Any:
        if array is None:
            return None
        if keep is not None:  # first, so that a dropped NaN meets no arithmetic
            array = jnp.where(expand(keep, axes), array, blank)
        message = f"`{name}` must be {domain.description}, but holds {{}}. Mend such rows, or drop them with `where=`."
        ok = require(domain.contains(array), message, array)
        return array if domain is REAL else spoil(array, ok)  # NaN and infinity spread by themselves

    data = tuple(one(c.name, a, c.domain, 0, len(c.event)) for c, a in zip(columns, rows.data, strict=True))
    weights = rows.weights if keep is None or rows.weights is not None else jnp.ones((), data[0].dtype)
    weights = one("weights", weights, NON_NEGATIVE, 0)
    variance = one("relative_variance", rows.relative_variance, POSITIVE, 1)
    groups, grouped, in_range = rows.groups, None, jnp.array(True)
    if groups is not None:
        ids = groups.astype(jnp.int32) if groups.dtype.itemsize < 4 else groups
        groups = jnp.clip(ids, 0, rows.num_groups - 1).astype(jnp.int32)
        message = f"`groups` must hold ids from 0 to {rows.num_groups - 1}, but holds {{}}. "
        ok = (ids >= 0) & (ids < rows.num_groups) | (False if keep is None else ~keep)
        require(ok, message + "Mend the id, make more groups, or drop such rows with `where=`.", ids)
        grouped = Grouped.of(ids if ids.dtype == jnp.int32 else jnp.where(ok, groups, -1), rows.num_groups)
        in_range = grouped.counts.sum() == len(ids) if keep is None else ok.all()
    return rows._replace(
        data=data, weights=weights, relative_variance=variance, groups=groups, grouped=grouped, unmasked=rows
    ), in_range
