"""Searching with a user's optax optimiser, and differentiating through any search."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.ascent import (
    Optimum,
    Terrain,
    conjugate_gradients,
    curvatures,
    expand_locally,
    is_converged,
    survey,
)
from conjax._numerics.elementary import epsilon, ratio
from conjax._numerics.transforms import mapped_with


def with_optax(
    optimizer: Any, objective: Callable[[Array], Array], start: Array, terrain: Terrain, max_steps: int
) -> Optimum:
    """Minimise the mean of `−objective`, keep the best point, and judge it as the default method would."""
    import optax  # here, as it would add a fifth to the time that `import conjax` takes

    optimizer = optax.with_extra_args_support(optimizer)
    loss = lambda point: -objective(point).mean()

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        point, memory, best, least, _, steps = state
        value, gradient = jax.value_and_grad(loss)(point)
        updates, memory = optimizer.update(gradient, memory, point, value=value, grad=gradient, value_fn=loss)
        better = jnp.isfinite(value) & (value <= least + 4 * epsilon(value) * jnp.abs(value))
        moving = jnp.isfinite(value) & (jnp.abs(gradient).max() > 4 * epsilon(value))
        best, least = jnp.where(better, point, best), jnp.where(better, jnp.minimum(value, least), least)
        return optax.apply_updates(point, updates), memory, best, least, moving, steps + 1

    state = start, optimizer.init(start), start, jnp.array(jnp.inf, start.dtype), jnp.array(True), jnp.array(0)
    _, _, best, _, _, steps = lax.while_loop(lambda state: state[4] & (state[5] < max_steps), advance, state)
    here = survey(expand_locally(objective, best), best, terrain, jnp.full_like(best, 1e6))
    return Optimum(best, is_converged(here, 1e-3) & ~here.escaping, here.at_boundary, steps)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit(objective: Callable[[Array, Any], Array], optimum: Array, fixed: Array, inputs: Any) -> Array:
    """`optimum`, with the derivative in `inputs` that keeps the gradient of `objective(point, inputs).sum()` at 0.

    The `fixed` coordinates, those on the boundary, stay there. Nothing is kept from the steps of the search.
    """
    return mapped_with(inputs, optimum)


@implicit.defjvp
def _implicit_jvp(
    objective: Callable[[Array, Any], Array], primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    (_, fixed, inputs), point = primals, implicit(objective, *primals)
    gradient = lambda inputs: jax.grad(lambda point: objective(point, inputs).sum())(point)
    push = jax.jvp(gradient, (inputs,), (tangents[2],))[1]
    hessian = expand_locally(lambda point: objective(point, inputs), point)[3]
    scale = lax.stop_gradient(jnp.where(fixed, 0, ratio(1.0, jnp.sqrt(curvatures(hessian, point)[1]))))
    pinned = (scale == 0).astype(scale.dtype)
    if callable(hessian):
        product = lambda v: pinned * v - scale * hessian(scale * v)
        solve = lambda product, b: conjugate_gradients(product, b, epsilon(point) ** 0.75, 10 * len(point))
        return point, scale * lax.custom_linear_solve(product, scale * push, solve, symmetric=True)
    inverse = jnp.linalg.pinv(linalg.diagonal_matrix(pinned) - scale[:, None] * hessian * scale, hermitian=True)
    return point, scale * linalg.matvec(inverse, scale * push)
