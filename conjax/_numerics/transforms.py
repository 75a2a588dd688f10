"""Loops, branches and derivative rules that hold up under `jax.vmap`, `jax.grad` and `jax.shard_map`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, items: Any) -> tuple[Any, Any]:
    """`lax.scan`, with the state first broadcast to the shapes and devices that the steps give it."""
    traced, first = jax.jit(step), jax.tree.map(lambda a: a[0], items)
    for _ in range(2):  # one part of the state may pass its new axes on to another
        state = like(state, traced.eval_shape(state, first)[0])
    return lax.scan(traced, state, items)


def loop(count: int, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """`lax.fori_loop` from 0, by `scan`."""
    return scan(lambda state, i: (body(i, state), None), state, jnp.arange(count))[0]


def like(tree: Any, types: Any) -> Any:
    """Broadcast the leaves to these types. Under `jax.shard_map`, a type includes the mesh axes it varies over."""

    def convert(leaf: Array, wanted: Any) -> Array:
        leaf = jnp.broadcast_to(leaf, wanted.shape)
        missing = _varying(wanted) - _varying(jax.typeof(leaf))
        return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(convert, tree, types)


def zeros_of(types: Any) -> Any:
    return like(jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype, out_sharding=t.sharding), types), types)


def _varying(array_type: Any) -> frozenset[Any]:
    manual = array_type.manual_axis_type
    return manual.varying if manual else frozenset()


def with_derivative_of(smooth: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a tuned function the derivatives of a plain one with the same values."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        wrapped = jax.custom_jvp(function)

        def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
            result, change = wrapped(*primals), jvp_where_moving(smooth, primals, tangents)[1]
            return result, like(change, jax.tree.map(jax.typeof, result))

        wrapped.defjvp(rule, symbolic_zeros=True)
        return wrapped

    return decorate


def unless_differentiated(tuned: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """`tuned`, which gives way to `plain` altogether under differentiation."""
    fully_mapped = lambda function: lambda *args: mapped_with(args, function(*args))
    wrapped = jax.custom_jvp(fully_mapped(tuned))
    wrapped.defjvp(functools.partial(jvp_where_moving, fully_mapped(plain)), symbolic_zeros=True)
    return wrapped


def derivative_only(function: Callable[..., Array], *args: Array) -> Array:
    """`function(*args)`, whose value is known to be 0, and so is worked out only under differentiation."""
    shape = jax.eval_shape(function, *args)
    zeros = lambda *args: mapped_with(args, like(jnp.zeros((), shape.dtype), shape))
    return with_derivative_of(function)(zeros)(*args)


@jax.custom_batching.custom_vmap
def _never(*sources: Array) -> Array:
    return jnp.array(False)


_never.def_vmap(lambda size, mapped, *sources: (jnp.broadcast_to(_never(*sources), size), True))


def mapped_with(sources: Any, values: Any) -> Any:
    """The same `values`, with every axis of `jax.vmap` that any of the `sources` has. It compiles to nothing.

    The value of a `custom_jvp` must have the mapped axes that its rule gives, or `jax.grad` of `jax.vmap` fails.
    """
    never = _never(*jax.tree.leaves(lax.stop_gradient(sources)))
    return jax.tree.map(lambda value: jnp.where(never, jnp.zeros((), value.dtype), value), values)


def jvp_where_moving(function: Callable[..., Any], primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(structure.flatten_up_to(tangents)) if not is_zero(t)}
    moved = lambda new: function(*structure.unflatten([new.get(i, leaf) for i, leaf in enumerate(leaves)]))
    return jax.jvp(moved, ({i: leaves[i] for i in moving},), (moving,))


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)


@jax.custom_batching.custom_vmap
def _anywhere(flags: Array) -> Array:
    mesh = jax.typeof(flags).sharding.mesh
    sharded = flags.size > 1 and mesh.size > 1 and not mesh.manual_axes
    return jnp.array(True) if sharded else flags.any()


_anywhere.def_vmap(lambda size, mapped, flags: (_anywhere(flags), False))


def anywhere(flags: Array) -> Array:
    """`flags.any()`, over the axes of `jax.vmap` too, so that a `lax.cond` on it stays a real branch.

    True must choose a method that is always right. Sharded flags get it unasked, as agreeing would take communication.
    """
    return _anywhere(lax.stop_gradient(flags))


def zero_unless(flags: Array, correction: Callable[[], Array]) -> Array:
    """`correction()` for every member if any of the `flags` is set, and otherwise zeros, at no cost."""
    traced = jax.jit(correction)
    return lax.cond(anywhere(flags), traced, lambda: zeros_of(traced.eval_shape()))
