"""How tuned kernels meet the hardware: whole batches, cache-sized pieces, and what XLA may fuse."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics.transforms import is_zero, jvp_where_moving, loop, unless_differentiated, zeros_of

CACHE_BYTES = 2**21
MANY = 4096  # with fewer elements, a quicker kernel does not repay compiling it
_THREADED_BYTES = 2**18  # XLA leaves arithmetic on a smaller array to one core


def on_cpu() -> bool:
    """The one place where kernels learn their platform. Either answer gives right results anywhere."""
    return jax.default_backend() == "cpu"


def on_one_cpu() -> bool:
    """Whether to work in cache-sized pieces, which would starve a GPU and gather a sharded array."""
    return on_cpu() and jax.device_count() == 1


def batch_kernel(*event_axes: Any, scratch: float) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Mark a function that broadcasts over leading axes, so that `jax.vmap` hands it one more of them.

    `event_axes` mirrors the arguments and counts each leaf's trailing axes. The function gets all leaves at one batch
    rank, and must return that rank. It has no derivative, so its callers supply one.

    A CPU takes a large batch in pieces, as temporaries that leave the cache cost more than the arithmetic. `scratch`
    weighs them against the inputs: more makes smaller pieces. With 0, only a batch of odd length is cut, which XLA
    would share unevenly between threads and then fail to vectorise, at ten times the cost.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def kernel(rank: int) -> Callable[..., Any]:
            mappable = jax.custom_batching.custom_vmap(lambda *args: _in_blocks(function, rank, scratch, *args))

            @mappable.def_vmap
            def _(size: int, mapped: list[Any], *args: Any) -> tuple[Any, Any]:
                result = kernel(rank + 1)(*jax.tree.map(lambda a, m: a if m else a[None], args, tuple(mapped)))
                varies = jax.tree.map(lambda a: len(a) == size, result)
                return jax.tree.map(lambda a, m: a if m else a[0], result, varies), varies

            return jax.jit(mappable)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            over_leaves = lambda f: jax.tree.map(
                lambda a, axes: None if a is None else f(a, a.ndim - axes),
                args,
                event_axes,
                is_leaf=lambda a: a is None,
            )
            rank = max(jax.tree.leaves(over_leaves(lambda _, own: own)))
            return kernel(rank)(*over_leaves(lambda a, own: a.reshape((1,) * (rank - own) + a.shape)))

        return call

    return decorate


def _in_blocks(function: Callable[..., Any], rank: int, scratch: float, *args: Any) -> Any:
    """Run `function` on slices of the longest batch axis, unless the slices would repeat shared work."""
    leaves = jax.tree.leaves(args)
    batch = jnp.broadcast_shapes(*(a.shape[:rank] for a in leaves))
    explicit = any(jax.typeof(a).sharding.mesh.explicit_axes for a in leaves)  # whose axes slices would lose
    if math.prod(batch) <= 1 or explicit or not on_one_cpu():
        return function(*args)
    alike = scratch and all(a.ndim == rank and a.size in (1, math.prod(batch)) for a in leaves)
    if (alike or scratch >= 4) and rank > 1 and batch[-1] < 256 and math.prod(batch) > 4096:
        # Arithmetic runs best along one long axis. If it is costly, that outweighs repeating what members share.
        spread = lambda a: jnp.broadcast_to(a, batch + a.shape[rank:]) if math.prod(a.shape[:rank]) > 1 else a
        flat = jax.tree.map(lambda a: spread(a).reshape(-1, *a.shape[rank:]), args)
        result = _in_blocks(function, 1, scratch, *flat)
        return jax.tree.map(lambda a: a.reshape((batch if len(a) > 1 else (1,) * rank) + a.shape[1:]), result)
    axis, length = batch.index(max(batch)), max(batch)
    volume = max(sum(a.nbytes for a in leaves if a.shape[axis] > 1), 4 * math.prod(batch))
    uneven = length % 2 == 1 and length > 256 and volume > CACHE_BYTES // 8
    pieces = min(length, max(int(scratch * volume) // CACHE_BYTES, 2 * uneven))
    if pieces < 2 or sum(a.nbytes for a in leaves if a.shape[axis] == 1) > CACHE_BYTES // 16:
        return function(*args)
    size = _piece_size(length, pieces)
    cut = lambda start: jax.tree.map(lambda a: window(a, start, size, axis) if a.shape[axis] > 1 else a, args)
    piece = jax.jit(function)
    shapes = piece.eval_shape(*cut(0))
    if any(s.shape[axis] != size for s in jax.tree.leaves(shapes)):
        return function(*args)

    def fill(i: Array, whole: Any) -> Any:  # the last slice is clamped, and repeats a few members
        parts = apart(piece, *cut(i * size))
        return jax.tree.map(lambda into, part: place(into, part, i * size, axis), whole, parts)

    empty = jax.tree.map(lambda s: jnp.zeros((*s.shape[:axis], length, *s.shape[axis + 1 :]), s.dtype), shapes)
    return lax.fori_loop(0, -(-length // size), fill, empty)


def window(array: Array, start: Array | int, size: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, size, axis % array.ndim, allow_negative_indices=False)


def place(array: Array, part: Array, start: Array, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(array, part, start, axis, allow_negative_indices=False)


def _piece_size(length: int, pieces: int) -> int:
    """About length / pieces. A CPU vectorises only sizes that split evenly, and powers of two clash in its cache."""
    size = -(-length // pieces)
    return size if size < 128 else min(size // 64 * 64 + (96 if size % 64 > 32 else 32), length)


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, of which XLA fuses nothing with what is around it.

    For a CPU it fuses across barriers, so there the function goes in a branch that is always taken.
    """
    if not on_one_cpu():
        return lax.optimization_barrier(function(*args))
    traced = jax.jit(function)
    types = traced.eval_shape(*args)
    return lax.cond(lax.optimization_barrier(True), traced, lambda *_: zeros_of(types), *args)


def together(tree: Any) -> Any:
    """The same leaves, with those of one shape written by one loop, which works out what they share just once.

    For a CPU, the only loop with several results that XLA has is a reduction. So each value is added to a 0. Such a
    loop is not vectorised across a batch with short rows, so those are left alone.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    for shape in dict.fromkeys(leaf.shape for leaf in leaves if leaf.size >= MANY and not _has_short_rows(leaf)):
        places = [i for i, leaf in enumerate(leaves) if leaf.shape == shape]
        if len(places) > 1:
            padded = [jnp.where(jnp.arange(2) == 0, leaves[i][..., None], 0) for i in places]
            for i, leaf in zip(places, sums_in_one_loop(*padded), strict=True):
                leaves[i] = leaf
    return structure.unflatten(leaves)


def sums_in_one_loop(*terms: Array, axis: int = -1) -> tuple[Array, ...]:
    zeros = tuple(jnp.zeros((), term.dtype) for term in terms)
    return lax.reduce(terms, zeros, lambda a, b: tuple(map(operator.add, a, b)), (axis % terms[0].ndim,))


def elementwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, for a costly function of arrays with a short last axis, which a CPU would not vectorise."""
    shape = jnp.broadcast_shapes(*(a.shape for a in arrays))
    if math.prod(shape) < MANY or not on_one_cpu():
        return function(*arrays)
    flat = lambda *arrays: apart(function, *(a.ravel() for a in jnp.broadcast_arrays(*arrays))).reshape(shape)
    return unless_differentiated(flat, function)(*arrays)


def _has_short_rows(array: Any) -> bool:
    """Whether a CPU must vectorise across the members of this batch, as its last axis is too short."""
    return array.ndim > 1 and array.shape[-1] <= 2 and array.size >= MANY and on_one_cpu()


def across_batch(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for matrices of one shape. XLA vectorises across 2 × 2 ones only if they are flat."""
    matrices = jax.tree.leaves(jax.eval_shape(function, *args))[0]
    if not _has_short_rows(matrices):
        return function(*args)
    flat = lambda *args: jax.tree.map(lambda matrix: lax.collapse(matrix, -2), function(*args))
    tuned = lambda *args: jax.tree.map(lambda rows: rows.reshape(matrices.shape), apart(flat, *args))
    return unless_differentiated(tuned, function)(*args)


def map_in_pieces(function: Callable[[Any, Any], Array], shared: Any, members: Any) -> Array:
    """`function(shared, members)`, one value per member along the leading axis, worked out a piece at a time.

    A derivative in `shared` goes piece by piece too, and stores nothing per member.
    """
    leaf = jax.tree.leaves(members)[0]
    size = _piece_size(len(leaf), max(len(leaf) * leaf.dtype.itemsize // _THREADED_BYTES, 2))
    whole = (len(leaf) - 1) // size  # and a last piece, which is clamped

    def pieces(shared: Any, members: Any) -> Array:
        cut = lambda start: jax.tree.map(lambda a: window(a, start, size, 0), members)
        one = jax.checkpoint(lambda shared, start: apart(function, shared, cut(start)), prevent_cse=False)
        values = lax.map(lambda start: one(shared, start), size * jnp.arange(whole + 1))
        return jnp.concatenate([values[:-1].ravel(), values[-1, whole * size - len(leaf) :]])

    @jax.custom_jvp
    def mapped(shared: Any, members: Any) -> Array:
        return pieces(shared, members)

    def rule(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        fixed_members = all(map(is_zero, jax.tree.leaves(tangents[1])))
        return jvp_where_moving(pieces if fixed_members else function, primals, tangents)

    mapped.defjvp(rule, symbolic_zeros=True)
    return mapped(shared, members)


def fold_rows(step: Callable[[Any, Callable[[Array, int], Array], Array], Any], state: Any, n: int, size: int) -> Any:
    """Carry `state` through n rows, about `size` at a time: `step(state, take, fresh)`.

    `take(array, axis)` cuts out the current rows. The last piece overlaps the one before; `fresh` marks its new rows.
    """
    size = _piece_size(n, -(-n // size))

    def body(i: Array, state: Any) -> Any:
        start = jnp.minimum(i * size, n - size)
        take = lambda array, axis: window(array, start, size, axis)
        return step(state, take, start + jnp.arange(size) >= i * size)

    return loop(-(-n // size), body, state)
