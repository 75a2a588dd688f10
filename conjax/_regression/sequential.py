"""Predicting each row of a regression from all the others, or from the rows before it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._families.sequential import at_rows, is_fragile, refit_fragile, row_decay, row_order, select, tree_at_rows
from conjax._numerics import linalg
from conjax._numerics.elementary import expand, is_double
from conjax._numerics.kernels import anywhere, like, scan
from conjax._regression.forecasts import moments, noise_at_rows, noise_in_units, predict
from conjax._statistics.regression import Observations
from conjax._statistics.rows import Rows

_BLOCK = 64


def _to_predict(rows: Rows) -> tuple[Rows, Array]:
    """The rows with the features that dropped ones really have, and whether those are finite."""
    x = rows.unmasked.data[0]
    known = jnp.isfinite(x).all(-1) | (False if rows.keep is None else rows.keep)
    return rows._replace(data=(jnp.where(known[..., None], x, 0), rows.data[1])), known


def _targets(rows: Rows) -> Array:
    return rows.data[1] if rows.events[1] else rows.data[1][..., None]


def leave_one_out(prior: Any, rows: Rows) -> Any:
    """With leverage h, leaving a row out divides its residual, and the variance of its fit, by 1 − h."""
    (query, known), posterior = _to_predict(rows), prior._update(Observations.of(rows))
    posterior = posterior._shielded(proper := posterior._is_proper())
    (mean, variance), noise = moments(posterior, query), noise_at_rows(posterior, rows)
    weight, precision = (jnp.ones_like(variance) if w is None else w for w in (rows.weights, rows.precision))
    precision /= noise_in_units(noise, jnp.ones_like(precision))
    residual = _targets(rows) - mean
    slack = 1 - precision * (variance + noise._noise_leverage(residual))
    weight, precision = (jnp.where(is_fragile(slack), 0, w) for w in (weight, precision))
    lean = precision / (1 - precision * variance)
    rest = noise._learn_noise(-weight, -expand(lean, 2) * linalg.outer(residual, residual))
    spread = variance * (1 + lean * variance) + noise_in_units(noise, rows.noise_multiple)
    quick = rest._scalar(mean - (lean * variance)[..., None] * residual, spread)
    quick = quick._blanked(at_rows(proper, rows) & rest._noise_is_proper())
    refit = lambda rows: predict(prior._update(Observations.of(rows)), query, query.noise_multiple)[0]
    return refit_fragile(rows, quick, slack, sum(prior.projection.shape[-2:]), refit)._blanked(known)


def one_step_ahead(prior: Any, rows: Rows, discount: Array | None) -> Any:
    query, known = _to_predict(rows)
    if rows.n == 0:
        return predict(prior._update(Observations.of(rows)), query, rows.noise_multiple)[0]
    if discount is None and rows.groups is None and rows.weights is None and rows.n >= 4 * _BLOCK:
        return _by_blocks(prior, rows)
    variance = jnp.broadcast_to(rows.noise_multiple, (*rows.noise_multiple.shape[:-1], rows.n))
    return _by_rows(prior, rows, query.data[0], variance, discount)[1]._blanked(known)


def _by_rows(prior: Any, rows: Rows, features: Array, variance: Array, discount: Array | None) -> tuple[Any, Any]:
    """The last state and the predictions. The state is the posterior or, when forgetting, the statistics."""
    order, starts = row_order(rows)
    row_of = lambda array, axes, i: lax.dynamic_slice_in_dim(array, i, 1, array.ndim - 1 - axes)

    def step(state: Any, place: tuple[Array, Array]) -> tuple[Any, Any]:
        i, start = place
        row, own = rows.map(lambda array, axes: row_of(array, axes, i)), prior
        if rows.groups is not None:
            own = tree_at_rows(prior, rows._replace(groups=rows.groups[i][None]))
            own = own._map(lambda leaf, axes: leaf.squeeze(-1 - axes))
        if discount is None:
            family = state if rows.groups is None else select(start, own, state)
            state = family._update(Observations.of(row))
        else:
            past = state if rows.groups is None else select(start, nothing, state)
            family = own._update(past._observations())
            state = past._discount(row_of(row_decay(rows, discount), 0, i)[..., 0])._merge(
                Observations.of(row)._compressed()
            )
        prediction = predict(family, Rows((row_of(features, 1, i),)), row_of(variance, 0, i))[0]
        return state, prediction._full()

    nothing = Observations.of(rows.map(lambda array, axes: lax.slice_in_dim(array, 0, 0, axis=-1 - axes)))._compressed()
    start = nothing if discount is not None else prior if rows.groups is None else _first_group(prior)
    state, predictions = scan(step, start, (order, starts))
    place = jnp.zeros_like(order).at[order].set(jnp.arange(rows.n))
    return state, _join(predictions)._map(lambda leaf, axes: jnp.take(leaf, place, axis=-1 - axes))


def _first_group(prior: Any) -> Any:
    return prior._map(lambda leaf, axes: leaf if leaf.ndim == axes else jnp.take(leaf, 0, axis=-1 - axes))


def _join(stacked: Any) -> Any:
    """Make one row axis of the leading axis that a scan added and the rows of each step."""

    def join(leaf: Array, axes: int) -> Array:
        leaf, cut = jnp.moveaxis(leaf, 0, -2 - axes), leaf.ndim - axes
        return leaf.reshape(*leaf.shape[: cut - 2], -1, *leaf.shape[cut:])

    return stacked._map(join)


def _by_blocks(prior: Any, rows: Rows) -> Any:
    """The Cholesky factor of a block's joint predictive holds the prediction of each of its rows from those before."""
    blocks = -(-rows.n // _BLOCK)
    # Repeats of earlier rows fill the last block. They come after every real row, so they influence none.
    padded = rows.map(lambda array, axes: jnp.take(array, jnp.arange(blocks * _BLOCK) % rows.n, axis=-1 - axes))

    def step(family: Any, number: Array) -> tuple[Any, Any]:
        block = padded.map(lambda a, axes: lax.dynamic_slice_in_dim(a, number * _BLOCK, _BLOCK, a.ndim - 1 - axes))
        (mean, whitened), noise = family._whiten(block.data[0]), noise_at_rows(family, block)
        multiple = block.noise_multiple * jnp.ones(_BLOCK, mean.dtype)
        kernel = linalg.gram(whitened, whitened) + linalg.diagonal_matrix(noise_in_units(noise, multiple))
        pivots = linalg.diagonal(linalg.cholesky(lax.stop_gradient(kernel))) ** 2
        accurate = (linalg.diagonal(kernel) <= (1e5 if is_double(kernel) else 256) * pivots).all(-1)

        def together() -> tuple[Any, Any]:
            root = linalg.cholesky(kernel)
            surprises = linalg.solve(root, _targets(block) - mean)
            squares = jnp.cumsum(linalg.outer(surprises, surprises), -3)
            squares = jnp.concatenate([jnp.zeros_like(squares[..., :1, :, :]), squares[..., :-1, :, :]], -3)
            learned = noise._learn_noise(jnp.arange(_BLOCK, dtype=mean.dtype), squares)
            prediction = learned._scalar(
                mean + linalg.matmul(jnp.tril(root, -1), surprises), linalg.diagonal(root) ** 2
            )
            return family._update(Observations.of(block)), prediction._blanked(learned._noise_is_proper())._full()

        apart = jax.jit(lambda: _by_rows(family, block, block.data[0], multiple, None))
        unsafe = ~accurate | (linalg.diagonal(family.root) == 0).any(-1)
        return lax.cond(anywhere(unsafe), apart, lambda: like(together(), apart.eval_shape()))

    predictions = _join(scan(step, prior, jnp.arange(blocks))[1])
    return predictions._map(lambda leaf, axes: lax.slice_in_dim(leaf, 0, rows.n, axis=-1 - axes))
