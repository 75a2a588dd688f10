"""Derivatives of elementwise functions by forward mode.

Reverse mode then sees only a product with each partial derivative, so it need neither store the steps of a loop nor
visit the branches that were not selected.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero


def moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero)


def partials(function: Callable[..., Array], primals: Sequence[Array], tangents: Sequence[Any]) -> list[Any]:
    """Pairs (partial derivative, tangent), for the arguments that move."""
    moving = [i for i, tangent in enumerate(tangents) if moves(tangent)]
    if not moving:
        return []

    def of_moving(*values: Array) -> Array:
        replaced = dict(zip(moving, values, strict=True))
        return function(*(replaced.get(i, primal) for i, primal in enumerate(primals)))

    def partial(chosen: Array) -> Array:
        direction = [jnp.where(chosen == i, jnp.ones_like(primals[i]), 0) for i in moving]
        return jax.jvp(of_moving, [primals[i] for i in moving], direction)[1]

    slopes = jax.vmap(partial)(jnp.array(moving))  # one copy of the function to compile
    return [(slope, tangents[i]) for slope, i in zip(slopes, moving, strict=True)]


def forward_differentiated(function: Callable[..., Array]) -> Callable[..., Array]:
    """Give an elementwise function a derivative rule made of its `partials`."""
    wrapped = jax.custom_jvp(function)

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        value, slopes = wrapped(*primals), partials(function, primals, tangents)
        return value, sum((slope * tangent for slope, tangent in slopes), jnp.zeros_like(value))

    return wrapped
