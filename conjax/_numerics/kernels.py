"""How tuned kernels meet `jax.vmap`, branches and the hardware."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def on_one_cpu() -> bool:
    """Whether to work through a batch in cache-sized pieces, which would starve a GPU and gather a sharded batch."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def batch_kernel(*event_axes: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Mark a function that broadcasts over leading axes, so that `jax.vmap` hands it one more of them.

    `event_axes` counts the trailing axes of each argument. Every result must carry the whole batch. The function
    gets no derivative, so its callers supply one.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        kernel = jax.custom_batching.custom_vmap(function)

        @kernel.def_vmap
        def _(size: int, mapped: list[bool], *arrays: Array) -> tuple[Any, Any]:
            ranks = [a.ndim - axes - m for a, axes, m in zip(arrays, event_axes, mapped, strict=True)]
            aligned = [
                jnp.expand_dims(a, range(1, 1 + max(ranks) - rank)) if m else a
                for a, rank, m in zip(arrays, ranks, mapped, strict=True)
            ]
            result = kernel(*aligned)
            return result, jax.tree.map(lambda _: True, result)

        return functools.wraps(function)(lambda *arrays: kernel(*arrays))

    return decorate


@jax.custom_batching.custom_vmap
def _anywhere(flags: Array) -> Array:
    return flags.any()


_anywhere.def_vmap(lambda size, mapped, flags: (_anywhere(flags), False))


def anywhere(flags: Array) -> Array:
    """`flags.any()`, over the axes of `jax.vmap` too, so that a `lax.cond` on it stays a real branch."""
    return _anywhere(jax.lax.stop_gradient(flags))
