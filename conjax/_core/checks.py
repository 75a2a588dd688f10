"""One mechanism for invalid values: NaN when traced, an explanation when concrete.

Formulas state what they need with `require` and turn violations into NaN with `spoil`. A `checked` function runs
compiled, and only if its concrete result holds a NaN is it traced again, to find the first requirement that failed.
Valid calls therefore pay nothing for the messages, and no host callback enters a user's program.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from conjax._numerics.elementary import expand

F = TypeVar("F", bound=Callable[..., Any])

_requirements: ContextVar[list[tuple[str, Array, Any]] | None] = ContextVar("requirements", default=None)
_explaining = ContextVar("explaining", default=False)


def is_explaining() -> bool:
    """Whether this trace is looking for a failed requirement, and so must keep them all out of loops."""
    return _explaining.get()


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def require(ok: ArrayLike, message: str, held: ArrayLike = 0.0) -> Array:
    """Record that `ok` must hold everywhere, and return it.

    In the message, `{}` shows the first offender in `held` with its index, and `{@}` the index alone.
    """
    ok = jnp.asarray(ok)
    if (recorded := _requirements.get()) is not None:
        recorded.append((message, ok, held))
    return ok


def spoil(value: Array, ok: Array) -> Array:
    """NaN, in value and derivative, wherever `ok` is false. Axes of `value` are matched from the right."""
    return value * jnp.where(ok, 1.0, jnp.nan)


def spoil_events(value: Array, ok: Array, event_axes: int) -> Array:
    return spoil(value, expand(ok, event_axes))


def shield(value: Array, ok: Array) -> Array:
    """`value`, with no derivative where `ok` is false, so that a NaN there cannot reach what it was computed from."""
    return jnp.where(ok, value, jax.lax.stop_gradient(value))


@contextlib.contextmanager
def quietly() -> Iterator[list[tuple[str, Array, Any]]]:
    """Violations inside this block stay NaN and raise nothing. The body of a loop or branch needs it."""
    recorded: list[tuple[str, Array, Any]] = []
    token = _requirements.set(recorded)
    try:
        yield recorded
    finally:
        _requirements.reset(token)


def _holds_nan(result: Any) -> Array:
    parts = jax.tree.leaves(result, is_leaf=lambda node: hasattr(node, "_witness"))
    arrays = [part._witness() if hasattr(part, "_witness") else part for part in parts]
    return functools.reduce(jnp.logical_or, [jnp.isnan(a).any() for a in jax.tree.leaves(arrays)], jnp.array(False))


def _first_offence(ok: Array, held: ArrayLike) -> tuple[Array, tuple[Array, ...], Array]:
    ok, values = jnp.broadcast_arrays(ok, jax.lax.stop_gradient(jnp.asarray(held)))
    index = jnp.unravel_index(jnp.argmin(ok), ok.shape)
    return ok.all(), index, values[index]


def _run(function: Callable[..., Any], *args: Any) -> tuple[Any, Array]:
    with quietly():
        result = function(*args)
    return result, _holds_nan(result)


def _diagnose(function: Callable[..., Any], *args: Any) -> dict[tuple[int, str], Any]:
    token = _explaining.set(True)
    try:
        with quietly() as recorded:
            function(*args)
    finally:
        _explaining.reset(token)
    return {(i, message): _first_offence(ok, held) for i, (message, ok, held) in enumerate(recorded) if ok.size}


# A compiled program takes a few hundred memory mappings, and Linux ends a process at 65,530. JAX alone would keep one
# for every shape that it has met, which crashes a long job over data of many sizes.
@functools.lru_cache(maxsize=100)
def _program(mode: Callable[..., Any], function: Callable[..., Any], static: tuple[Any, ...], signature: Any) -> Any:
    def program(*args: Any) -> Any:
        return mode(function, *args, *static)

    program.__name__ = function.__name__
    return jax.jit(program)


def checked(function: F, static: int = 0) -> F:
    """Compile `function`, and raise `ValueError` if a concrete call breaks one of its requirements.

    Its arguments are positional, and the last `static` of them are hashable constants.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if _requirements.get() is not None:  # inside another checked function, which answers for both
            return function(*arguments)
        args, fixed = arguments[: len(arguments) - static], arguments[len(arguments) - static :]
        leaves, structure = jax.tree.flatten(args)
        key = function, fixed, (structure, *[getattr(leaf, "shape", ()) for leaf in leaves])
        result, suspect = _program(_run, *key)(*args)
        if not isinstance(suspect, jax.core.Tracer) and suspect:
            for (_, message), (ok, index, held) in _program(_diagnose, *key)(*args).items():
                if not ok:
                    place = f" at index {[int(i) for i in index]}" if index else ""
                    raise ValueError(message.replace("{}", f"{np.asarray(held).item():.7g}{{@}}").replace("{@}", place))
        return result

    return cast(F, call)
