"""Predicting each row of a regression from all the others, or from the rows before it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._families.sequential import at_rows, is_fragile, refit_fragile, row_decay, row_order, select, tree_at_rows
from conjax._numerics import linalg
from conjax._numerics.elementary import expand, is_double
from conjax._numerics.kernels import window
from conjax._numerics.running import Running
from conjax._numerics.transforms import anywhere, like, scan, unless_differentiated, with_derivative_of
from conjax._numerics.twofold import Twofold
from conjax._regression.forecasts import moments, noise_at_rows, noise_in_units, predict
from conjax._statistics.regression import Observations
from conjax._statistics.rows import Rows

_BLOCK = 64
_LONG = 8192  # fewer rows do not repay compiling lanes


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
    rest = noise._learn_noise(-weight, Twofold.of(-expand(lean, 2) * linalg.outer(residual, residual)))
    spread = variance * (1 + lean * variance) + noise_in_units(noise, rows.noise_multiple)
    quick = rest._scalar(mean - (lean * variance)[..., None] * residual, spread)
    quick = quick._blanked(at_rows(proper, rows) & rest._noise_is_proper())
    refit = lambda rows: predict(prior._update(Observations.of(rows)), query, query.noise_multiple)[0]
    return refit_fragile(rows, quick, is_fragile(slack), sum(prior.projection.shape[-2:]), refit)._blanked(known)


def one_step_ahead(prior: Any, rows: Rows, discount: Array | None) -> Any:
    query, known = _to_predict(rows)
    if rows.n == 0:
        return predict(prior._update(Observations.of(rows)), query, rows.noise_multiple)[0]
    variance = jnp.broadcast_to(rows.noise_multiple, (*rows.noise_multiple.shape[:-1], rows.n))
    if discount is not None or rows.groups is not None or rows.n < 4 * _BLOCK:
        return _by_rows(prior, rows, query.data[0], variance, discount)[1]._blanked(known)
    unpack = lambda arrays: Rows(*arrays)._replace(events=rows.events)
    by_rows = lambda prior, arrays, x, variance: _by_rows(prior, unpack(arrays), x, variance, None)[1]
    by_blocks = lambda prior, arrays, x, variance: _by_blocks(prior, unpack(arrays), x, variance)
    # Blocks use the root of each weight, which has no derivative at 0.
    method = by_blocks if rows.weights is None else unless_differentiated(by_blocks, by_rows)
    return method(prior, rows[:3], query.data[0], variance)._blanked(known)


def _by_rows(prior: Any, rows: Rows, features: Array, variance: Array, discount: Array | None) -> tuple[Any, Any]:
    """The last state and the predictions. The state is the posterior or, when forgetting, the statistics."""
    order, starts = row_order(rows)
    row_of = lambda array, axes, i: lax.dynamic_slice_in_dim(array, i, 1, array.ndim - 1 - axes)
    decay = None if discount is None else row_decay(rows, discount)

    def advance(state: Any, i: Array, start: Array, new: Rows, fading: Any) -> tuple[Any, Any]:
        """The state with `new` rows of the group of row i, and the family that it stood for before."""
        own = prior
        if rows.groups is not None:
            own = tree_at_rows(prior, rows._replace(groups=rows.groups[i][None]))
            own = own._map(lambda leaf, axes: leaf.squeeze(-1 - axes))
            state = select(start, own if decay is None else nothing, state)
        if decay is None:
            return state._update(Observations.of(new)), state
        return state._discount(fading)._merge(Observations.of(new)._compressed()), own._update(state._observations())

    def by_row(state: Any, place: tuple[Array, Array]) -> tuple[Any, Any]:
        i, start = place
        row = rows.map(lambda array, axes: row_of(array, axes, i))
        state, family = advance(state, i, start, row, None if decay is None else row_of(decay, 0, i)[..., 0])
        return state, predict(family, Rows((row_of(features, 1, i),)), row_of(variance, 0, i))[0]._full()

    def by_lane(state: Any, lane: tuple[Array, Array]) -> tuple[Any, Any]:
        """Take in all at once those rows of a lane that are in its last group."""
        index, starts = lane
        wanted = starts.cumsum() == starts.sum()
        new = rows.map(lambda array, axes: jnp.take(array, jnp.where(wanted, index, index[-1]), axis=-1 - axes))
        weights: Any = new.without(~wanted).weights
        fading = None
        if decay is not None:
            factors = lax.cumprod(jnp.take(decay, index, axis=-1), decay.ndim - 1, reverse=True)
            weights *= jnp.concatenate([factors[..., 1:], jnp.ones_like(factors[..., :1])], -1)
            fading = factors[..., 0]
        return advance(state, index[-1], starts.any(), new._replace(weights=weights), fading)[0], state

    nothing = Observations.of(rows.map(lambda array, axes: lax.slice_in_dim(array, 0, 0, axis=-1 - axes)))._compressed()
    state = nothing if discount is not None else prior if rows.groups is None else _first_group(prior)
    if rows.n < _LONG:
        state, predictions = scan(by_row, state, (order, starts))
    else:  # cut the rows into √n lanes, find the state at the head of each, then step along all of them together
        length = math.isqrt(rows.n)
        lanes = tuple(jnp.pad(a, (0, -rows.n % length), "edge").reshape(-1, length) for a in (order, starts))
        state, heads = scan(by_lane, state, lanes)
        predictions = jax.vmap(lambda head, lane: scan(by_row, head, lane)[1])(heads, lanes)
        predictions = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), predictions)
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


def _by_blocks(prior: Any, rows: Rows, features: Array, variance: Array) -> Any:
    """The Cholesky factor of a block's joint predictive holds the prediction of each of its rows from those before."""
    blocks, over = -(-rows.n // _BLOCK), Running(_BLOCK)
    # Repeats of earlier rows fill the last block. They come after every real row, so they influence none.
    pad = lambda array, axes: jnp.take(array, jnp.arange(blocks * _BLOCK) % rows.n, axis=-1 - axes)
    padded, features, variance = rows.map(pad), pad(features, 1), pad(variance, 0)

    def step(family: Any, number: Array) -> tuple[Any, Any]:
        cut = lambda array, axes: window(array, number * _BLOCK, _BLOCK, -1 - axes)
        block, query, multiple = padded.map(cut), cut(features, 1), cut(variance, 0)
        (mean, whitened), noise = family._whiten(query), noise_at_rows(family, block)
        weights = jnp.ones(_BLOCK, mean.dtype) if block.weights is None else block.weights
        own, covariance = noise_in_units(noise, multiple), linalg.gram(whitened, whitened)
        scales = jnp.sqrt(weights) * lax.rsqrt(own)
        kernel = covariance * linalg.outer(scales, scales) + linalg.identity_like(covariance)

        def factorise(kernel: Array, covariance: Array, scales: Array, own: Array) -> tuple[Array, Array, Array]:
            """The factor; how each row's mean moves with the surprises before it; and its predictive variance."""
            root = linalg.cholesky(kernel)
            if block.weights is None:
                return root, jnp.tril(root, -1) / scales[..., None], linalg.diagonal(root) ** 2 * own
            gains = jnp.tril(linalg.solve(root, scales[..., None] * covariance).mT, -1)
            return root, gains, linalg.diagonal(covariance) - (gains**2).sum(-1) + own

        root, _, spread = found = factorise(*lax.stop_gradient((kernel, covariance, scales, own)))
        limit = 1e5 if is_double(kernel) else 256
        accurate = (linalg.diagonal(kernel) <= limit * linalg.diagonal(root) ** 2) & (
            linalg.diagonal(covariance) <= limit * spread
        )

        def together() -> tuple[Any, Any]:
            factors = with_derivative_of(lambda _, *arrays: factorise(*arrays))(lambda found, *_: found)
            root, gains, spread = factors(found, kernel, covariance, scales, own)
            surprises = linalg.solve(root, scales[..., None] * (_targets(block) - mean))
            earlier = lambda terms, axes: over.previous(over.totals(terms, axes), axes)
            learned = noise._learn_noise(
                earlier(weights, 0), Twofold.of(earlier(linalg.outer(surprises, surprises), 2))
            )
            prediction = learned._scalar(mean + linalg.matmul(gains, surprises), spread)
            return family._update(Observations.of(block)), prediction._blanked(learned._noise_is_proper())._full()

        apart = jax.jit(lambda: _by_rows(family, block, query, multiple, None))
        unsafe = ~accurate.all(-1) | (linalg.diagonal(family.root) == 0).any(-1)
        return lax.cond(anywhere(unsafe), apart, lambda: like(together(), apart.eval_shape()))

    predictions = _join(scan(step, prior, jnp.arange(blocks))[1])
    return predictions._map(lambda leaf, axes: lax.slice_in_dim(leaf, 0, rows.n, axis=-1 - axes))
