"""A regression's predictions at new rows."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from conjax._core.blocks import in_blocks
from conjax._core.checks import checked, require, spoil_events
from conjax._core.domains import REAL
from conjax._core.inputs import Input, as_array, as_group_ids, promote
from conjax._core.tree import broadcast_batches
from conjax._families.family import checked_relative_variance
from conjax._families.sequential import at_rows, tree_at_rows
from conjax._numerics import linalg
from conjax._numerics.design import Design, Factor
from conjax._numerics.elementary import divide, total
from conjax._numerics.least_squares import absorb
from conjax._numerics.least_squares_derivative import differentiable
from conjax._numerics.packing import Packing
from conjax._statistics.rows import Rows

IMPROPER = (
    "This regression is improper{@}: it has seen too few rows, `X` is rank deficient, or `y` is fitted exactly. "
    "Update it with more rows, drop redundant columns, or start from a proper prior."
)


def per_row(family: Any, X: Input, relative_variance: Input, groups: Input) -> Any:
    variance = None if relative_variance is None else as_array("relative_variance", relative_variance)
    return _per_row(family, as_array("X", X), variance, None if groups is None else as_group_ids(groups))


def joint(family: Any, X: Input, relative_variance: Input) -> Any:
    return _joint(family, as_array("X", X), as_array("relative_variance", relative_variance))


def _matched(family: Any, x: Array, variance: Array | None, batch: tuple[int, ...]) -> tuple[Any, Array, Any]:
    family, x, variance = promote((family, x, variance))
    if x.ndim < 2 or x.shape[-1] != (p := family._block()[0].shape[-1]):
        p = family._block()[0].shape[-1]
        raise ValueError(f"`X` must have shape (..., m, {p}), but has shape {x.shape}. For one row write `X[None]`.")
    broadcast_batches({"family": batch, "X": x.shape[:-2]})
    if variance is not None and variance.shape[-1:] not in ((), (1,), x.shape[-2:-1]):
        raise ValueError(f"`X` has {x.shape[-2]} rows, but `relative_variance` has shape {variance.shape}.")
    return family, x, None if variance is None else jnp.atleast_1d(variance)


def _validated(family: Any, x: Array, variance: Array | None) -> tuple[Any, Array, Any]:
    used = True if family._included is None else (family._included > 0).reshape(-1, x.shape[-1]).any(0)
    ok = require(REAL.contains(x) | ~jnp.asarray(used), "`X` must be finite, but holds {}. Drop or fill such rows.", x)
    variance = None if variance is None else checked_relative_variance(variance)
    return family._validated(), spoil_events(x, ok.all(-1), 1), variance


def noise_in_units(family: Any, relative_variance: Array) -> Array:
    """The variance of the noise, in the units of V."""
    weight = family._noise_weight()
    return relative_variance if weight is None else divide(relative_variance, weight)


def moments(family: Any, rows: Rows) -> tuple[Array, Array]:
    """The mean `(m, k)` and variance `(m,)` of the function at each row, from the row's own group."""
    x = rows.data[0]
    if rows.groups is None:
        mean, whitened = family._whiten(x)
        return mean, total(whitened.mT**2)
    packing = Packing.of(rows.groups, rows.num_groups, x.shape[-1])
    mean, whitened = family._map(packing.runs.spread)._whiten(packing.pack(x, 1))
    return packing.unpack(mean, 1), packing.unpack(total(whitened.mT**2), 0)


def noise_at_rows(family: Any, rows: Rows) -> Any:
    """The noise model alone, lined up with the rows, and without a matrix of coefficients for each."""
    return tree_at_rows(family._with(root=None, projection=None), rows)


def predict(family: Any, rows: Rows, relative_variance: Array | None) -> tuple[Any, Array]:
    """The distribution of each row, and whether it is proper."""
    proper = at_rows(family._is_proper(), rows)
    (mean, variance), noise = moments(family, rows), noise_at_rows(family, rows)
    if relative_variance is not None:
        variance += noise_in_units(noise, relative_variance)
    return noise._scalar(mean, variance)._blanked(proper), proper


@checked
def _per_row(family: Any, x: Array, variance: Array | None, groups: Array | None) -> Any:
    batch = family.batch_shape
    arguments = _matched(family, x, variance, batch if groups is None else batch[:-1])

    def forecast(family: Any, x: Array, variance: Array | None, *grouping: Any) -> Any:
        family, x, variance = _validated(family, x, variance)
        distribution, proper = predict(family, Rows((x,), None, None, None, *grouping), variance)
        return distribution._spoil(require(proper, IMPROPER))

    if groups is None:
        return in_blocks(forecast, *arguments, scratch=1, axes=(None, 2, 1))
    if not batch or len(groups) != x.shape[-2]:
        raise ValueError(
            f"`groups` needs a family whose last batch axis is the groups, and one id per row of `X`; but the "
            f"batch shape is {batch}, and there are {len(groups)} ids for {x.shape[-2]} rows."
        )
    number, groups = batch[-1], groups.astype(int)
    message = f"`groups` must hold ids from 0 to {number - 1}, but holds {{}}. Fit with a larger `num_groups`."
    in_range = require((groups >= 0) & (groups < number), message, groups)
    return forecast(*arguments, jnp.clip(groups, 0, number - 1), number)._spoil(in_range)


@checked
def _joint(family: Any, x: Array, variance: Array) -> Any:
    family, x, variance = _validated(*_matched(family, x, variance, family.batch_shape))
    mean, whitened = family._whiten(x)
    noise = noise_in_units(noise_at_rows(family, Rows((x,))), variance)
    # The factor of diag(noise) + UᵀU is a least-squares problem too, and stays accurate when U is large.
    start = linalg.diagonal_matrix(jnp.broadcast_to(jnp.sqrt(noise), (*noise.shape[:-1], x.shape[-2])))
    designs = Design(start, start[..., :1] * 0), Design(whitened, whitened[..., :1] * 0)
    factor, residual = absorb(Factor.of(*designs[0][:2]), designs[1])
    root = differentiable(factor.root, factor.projection, residual.high, *designs)[0]
    return family._vector(mean, root.mT, upper=False)._spoil(family._require_proper())
