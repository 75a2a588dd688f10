"""Newton's method for a maximum that may lie at infinity, in float32 too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.elementary import epsilon, is_double, ratio

DENSE = 32  # up to this many coordinates the Hessian is formed; beyond, only its products with vectors


class Optimum(NamedTuple):
    values: Any
    converged: Array
    at_boundary: Any
    steps: Array


class Terrain(NamedTuple):
    """What is known of each coordinate."""

    logarithmic: Array  # True if 1 is a large step, as for the logarithm of a scale
    resolution: Array  # the smallest change that survives rounding


class Survey(NamedTuple):
    """The objective at a point, and the step to take from there."""

    point: Array
    value: Array
    noise: Array  # the rounding error of `value`
    gradient: Array
    step: Array
    gain: Array  # what the full step promises
    at_boundary: Array  # the coordinates along which the objective has levelled off, still rising
    escaping: Array  # whether the point is on a plateau that rises away from its limit


Local = tuple[Array, Array, Array, Any]
"""A value, the sum of its terms' magnitudes, the gradient, and the Hessian as a matrix or as a linear function."""


def slope_at(objective: Callable[[Array], Array], point: Array) -> tuple[Array, tuple[Array, Array]]:
    """The gradient of the sum of `objective`'s terms; then that sum, and the sum of their magnitudes."""

    def total(point: Array) -> tuple[Array, Array]:
        terms = objective(point)
        return terms.sum(), jnp.abs(terms).sum()

    return jax.value_and_grad(total, has_aux=True)(point)[::-1]


def expand_locally(objective: Callable[[Array], Array], point: Array) -> Local:
    """The second-order expansion of the sum of `objective`'s terms."""
    slope, product, (value, magnitude) = jax.linearize(lambda point: slope_at(objective, point), point, has_aux=True)
    return (
        value,
        magnitude,
        slope,
        jax.vmap(product)(jnp.eye(len(point), dtype=point.dtype)) if len(point) <= DENSE else product,
    )


def curvatures(hessian: Any, like: Array) -> tuple[Array, Array]:
    """The Hessian's diagonal and a positive scale for each row, estimated from a few products if need be."""
    if not callable(hessian):
        return linalg.diagonal(hessian), jnp.abs(linalg.diagonal(hessian))
    probes = jax.random.rademacher(jax.random.key(0), (4, len(like)), like.dtype)
    products = lax.map(hessian, probes)
    return (probes * products).mean(0), jnp.abs(products).mean(0)


def _dense_step(matrix: Array, gradient: Array) -> Array:
    """Newton's step with the eigenvalues made positive, so that it leads away from saddles."""
    values, vectors = jnp.linalg.eigh(matrix)
    floor = epsilon(matrix) ** 0.75
    return linalg.matvec(vectors, linalg.matvec(vectors.mT, gradient) / jnp.maximum(jnp.abs(values), floor))


def conjugate_gradients(product: Callable[[Array], Array], gradient: Array, tolerance: float, most: int) -> Array:
    """Solve `product(step) = gradient` to a relative `tolerance`, stopping early where the curvature turns."""
    size = (gradient**2).sum()

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        step, residual, direction, count, _ = state
        image, squares = product(direction), (residual**2).sum()
        curvature = (direction * image).sum()
        turned = curvature <= 1e-6 * (direction**2).sum()
        length = ratio(squares, jnp.maximum(jnp.abs(curvature), jnp.where(turned, 0.1, 0) * (direction**2).sum()))
        residual = residual - length * image
        done = turned | ((residual**2).sum() <= tolerance**2 * size)
        return (
            step + length * direction,
            residual,
            residual + ratio((residual**2).sum(), squares) * direction,
            count + 1,
            done,
        )

    start = jnp.zeros_like(gradient), gradient, gradient, 0, jnp.array(False)
    return lax.while_loop(lambda state: ~state[4] & (state[3] < most), iterate, start)[0]


def survey(local: Local, point: Array, terrain: Terrain, reach: Array) -> Survey:
    """Plan a step that moves no coordinate by more than its `reach`."""
    value, magnitude, gradient, hessian = local
    (diagonal, size), slope = curvatures(hessian, point), jnp.abs(gradient)
    # Towards a limit the objective is like −exp(−θ), whose slope and curvature are equal, and are all that is left.
    negligible = (1e-9 if is_double(point) else 2e-5) / len(point)
    tail = (size < 1e-3) & ((slope > 0.2 * size) | (size < negligible))
    escaping = tail & (diagonal > 0.3 * slope) & (diagonal < 3 * slope)
    settled = tail & (slope < negligible) & ~escaping & (terrain.logarithmic | (diagonal < 0) & (size < 3 * slope))
    resolution = terrain.resolution + epsilon(point) * jnp.abs(point)
    rounded_away = ~terrain.logarithmic & (size * resolution**2 > 1e-6) & (slope <= size * resolution)
    free = ~settled & ~rounded_away

    damping = jnp.maximum(slope / reach - size, 0)
    scale = jnp.where(free, ratio(1.0, jnp.sqrt(size + damping)), 0)
    if callable(hessian):
        shift = damping + 2 * jnp.where(diagonal > size / 2, jnp.minimum(diagonal, 2 * slope), 0)  # convex coordinates
        step = conjugate_gradients(
            lambda v: scale * (shift * scale * v - hessian(scale * v)), scale * gradient, 0.03, 100
        )
    else:
        matrix = scale[:, None] * (linalg.diagonal_matrix(jnp.where(diagonal > 0, -damping, damping)) - hessian) * scale
        step = _dense_step(matrix + linalg.diagonal_matrix((scale == 0).astype(scale.dtype)), scale * gradient)
    step *= scale
    gain = (gradient * step).sum() / 2
    step /= jnp.maximum(jnp.max(jnp.abs(step) / reach), 1)
    limit = tail & (terrain.logarithmic | (slope > 0.2 * size) & (size > 0))
    return Survey(point, value, 4 * epsilon(value) * magnitude, gradient, step, gain, limit, escaping.any())


class _State(NamedTuple):
    here: Survey
    reach: Array
    length: Array  # the share of the planned step to try
    boost: Array
    least_gain: Array
    highest: Array
    idle: Array  # steps since the value last rose, or the promised gain last halved
    steps: Array


def newton(expand: Callable[[Array, Array], Local], start: Array, terrain: Terrain, max_steps: int) -> Optimum:
    """Maximise from `start`. Each pass calls `expand(point, steps)` once, so the objective is compiled once."""
    tolerance, farthest = (1e-13, 70.0) if is_double(start) else (1e-8, 40.0)
    bound = jnp.where(terrain.logarithmic, farthest, jnp.inf)

    def attempt(state: _State) -> _State:
        here, first = state.here, state.steps == 0
        point = jnp.clip(here.point + state.length * state.boost * here.step, -bound, bound)
        moved = point - here.point
        reach = jnp.where(~terrain.logarithmic & (jnp.abs(moved) > 0.4 * state.reach), 4 * state.reach, state.reach)
        there = survey(expand(point, state.steps), point, terrain, reach)
        # Where the change is lost in the value's rounding error, the gradients still measure it.
        change = there.value - here.value
        change = jnp.where(jnp.abs(change) > here.noise, change, ((here.gradient + there.gradient) * moved).sum())
        accept = first | ((change >= 0) & jnp.isfinite(there.value + there.gain))
        # Newton's method walks along an exponential tail one unit at a time. Run instead.
        steady = (jnp.abs(there.step - here.step) < 0.15) & (jnp.abs(jnp.abs(there.step) - 1) < 0.2)
        boost = jnp.where(accept & steady, 3.0, 1.0).astype(start.dtype)
        length = jnp.where(accept, 1, jnp.where((state.boost > 1).any(), 1, state.length / 4))
        here, reach = jax.tree.map(lambda new, old: jnp.where(accept, new, old), (there, reach), (here, state.reach))
        higher = first | (here.value > state.highest + here.noise)
        leaving = accept & here.escaping & (moved != 0).any() & (state.steps < 100)
        progress = higher | leaving | (here.gain < state.least_gain / 2)
        least_gain, highest = (
            jnp.where(progress, here.gain, state.least_gain),
            jnp.where(higher, here.value, state.highest),
        )
        return _State(
            here, reach, length, boost, least_gain, highest, jnp.where(progress, 0, state.idle + 1), state.steps + 1
        )

    def unfinished(state: _State) -> Array:
        here = state.here
        going = ((here.gain > tolerance) & ~_nearly_there(here) | here.escaping) & (
            state.idle < jnp.where(here.gain < 1e-5, 3, 16)
        )
        return (state.steps == 0) | (going & (state.steps <= max_steps))

    zero, zeros, no = jnp.zeros((), start.dtype), jnp.zeros_like(start), jnp.array(False)
    nowhere = Survey(start, zero, zero, zeros, zeros, zero, zeros > 0, no)
    state = _State(nowhere, zeros + 3, zero + 1, zeros + 1, zero + jnp.inf, zero, jnp.array(0), jnp.array(0))
    state = lax.while_loop(unfinished, attempt, state)
    here = state.here
    point = here.point + jnp.where(_nearly_there(here), here.step, 0)
    return Optimum(point, is_converged(here, 5e-5), here.at_boundary, state.steps - 1)


def _nearly_there(here: Survey) -> Array:
    """Whether the next step is so short that it lands on the maximum, and need not be checked."""
    return (here.gain < 1e-6) & (jnp.abs(here.step).max() < 1e-4) & (len(here.step) <= DENSE)


def is_converged(here: Survey, tolerance: float) -> Array:
    return (here.gain < tolerance) & jnp.isfinite(here.value)
