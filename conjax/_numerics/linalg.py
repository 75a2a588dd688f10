"""Linear algebra on batches of matrices, at full precision.

One matrix goes to LAPACK. A batch of small ones is factorised in plain JAX with the batch as the last axis, which is
faster, and avoids a deadlock between concurrent batched LAPACK calls in jaxlib 0.10. `jax.vmap` reaches the same code.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics.elementary import epsilon, log, total
from conjax._numerics.kernels import MANY, apart, batch_kernel, on_cpu, on_one_cpu, place, window
from conjax._numerics.transforms import loop

_TINY = 4  # up to this size a factorisation is written out, entry by entry
_UNROLLED = 8  # up to this size, a large batch is factorised with a kernel for each column
_SMALL = 24  # above this size a CPU does better with one LAPACK call per matrix


def diagonal(matrix: Array) -> Array:
    size = matrix.shape[-1]
    if size > _SMALL or matrix.shape[-2] != size or not size:
        return jnp.diagonal(matrix, axis1=-2, axis2=-1)
    flat = matrix.reshape(*matrix.shape[:-2], size * size)
    return lax.slice_in_dim(flat, 0, None, size + 1, -1)  # unlike a gather, it fuses


def diagonal_matrix(vector: Array) -> Array:
    return jnp.where(jnp.eye(vector.shape[-1], dtype=bool), vector[..., None], 0)


def identity_like(matrix: Array) -> Array:
    return jnp.eye(matrix.shape[-1], dtype=matrix.dtype)


def outer(a: Array, b: Array) -> Array:
    return a[..., :, None] * b[..., None, :]


def symmetrize(matrix: Array) -> Array:
    return matrix / 2 + matrix.mT / 2


def contract(subscripts: str, a: Array, b: Array) -> Array:
    """`jnp.einsum`. A GPU rounds float32 factors to 10 bits unless asked not to."""
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)


def _is_many_tiny(length: int, *factors: Array) -> bool:
    """Whether to write out a product over an axis of this length. It then fuses, but takes longer to compile."""
    return 0 < length <= _TINY and max(factor.size for factor in factors) >= MANY


def matmul(a: Array, b: Array) -> Array:
    if _is_many_tiny(a.shape[-1], a, b):
        return functools.reduce(jnp.add, map(outer, jnp.unstack(a, axis=-1), jnp.unstack(b, axis=-2)))
    return contract("...ij,...jk->...ik", a, b)


def matvec(matrix: Array, vector: Array) -> Array:
    if _is_many_tiny(matrix.shape[-1], matrix, vector):
        return total(matrix * vector[..., None, :])
    return contract("...ij,...j->...i", matrix, vector)


def gram(a: Array, b: Array) -> Array:
    """aᵀ b."""
    if a.shape == b.shape and a.shape[-1] == 1 and a.shape[-2] <= _SMALL and a.size >= MANY:
        return total((a * b).mT, _SMALL)[..., None]
    return matmul(a.mT, b) if _is_many_tiny(a.shape[-2], a, b) else contract("...ni,...nj->...ij", a, b)


def log_determinant(root: Array) -> Array:
    """ln |L Lᵀ| for a triangular L."""
    return 2 * total(log(jnp.abs(diagonal(root))))


def _batch_last(x: Array) -> Array:
    return lax.optimization_barrier(jnp.moveaxis(x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]), 0, -1))


def _batch_first(x: Array, batch: tuple[int, ...]) -> Array:
    return jnp.moveaxis(x, -1, 0).reshape(batch + x.shape[:2])


def _each(function: Callable[..., Array], batch: tuple[int, ...], *matrices: Array) -> Array:
    """Call LAPACK on every member: all at once, unless that could deadlock."""
    if math.prod(batch) == 1 or not on_cpu() or jax.__version_info__ >= (0, 12):
        return function(*matrices)
    flat = [m.reshape(math.prod(batch), *m.shape[-2:]) for m in matrices]
    result = lax.map(lambda members: function(*members), flat)
    return result.reshape(batch + result.shape[1:])


@batch_kernel(2, scratch=1)
def _cholesky(matrix: Array) -> Array:
    batch, size = matrix.shape[:-2], matrix.shape[-1]
    lapack = lambda m: lax.linalg.cholesky(m.mT, symmetrize_input=False)  # the transpose is in LAPACK's order
    if 0 < size <= _TINY:
        root: list[list[Array]] = []
        for i in range(size):
            root.append([])
            for j in range(i + 1):
                left = matrix[..., i, j] - sum(root[i][k] * root[j][k] for k in range(j))
                root[i].append(left / root[j][j] if j < i else jnp.where(left > 0, jnp.sqrt(left), jnp.nan))
        zero = jnp.zeros(batch, matrix.dtype)
        return jnp.stack([jnp.stack(row + [zero] * (size - len(row)), -1) for row in root], -2)
    if size > _SMALL or math.prod(batch) == 1 or not size:
        return _each(lapack, batch, matrix)
    if size <= _UNROLLED and matrix.size >= MANY:
        return _by_columns(matrix)
    columns, index = _batch_last(matrix), jnp.arange(size)[:, None]
    reduced = lambda column, done, known: column - sum(done[k] * known[k] for k in range(size - 1))

    def eliminate(j: Array, done: Array) -> Array:
        column = apart(reduced, window(columns, j, 1, 0)[0], done, window(done, j, 1, 1))
        return place(done, jnp.where(index >= j, column * lax.rsqrt(window(column, j, 1, 0)), 0)[None], j, 0)

    return _batch_first(loop(size, eliminate, jnp.zeros_like(columns)), batch).mT


def _by_columns(matrix: Array) -> Array:
    """A Cholesky factor. Unlike a loop, whose shapes are fixed, it skips the zeros: most of the arithmetic."""
    entries, columns = jnp.moveaxis(matrix, (-2, -1), (0, 1)), list[Array]()
    for j in range(len(entries)):
        left = entries[j, j:] - sum(column[j - k :] * column[j - k] for k, column in enumerate(columns))
        columns.append(left / jnp.sqrt(left[0]))
    whole = [
        lax.pad(c, jnp.zeros((), c.dtype), [(j, 0, 0)] + [(0, 0, 0)] * (c.ndim - 1)) for j, c in enumerate(columns)
    ]
    return jnp.moveaxis(jnp.stack(whole, 1), (0, 1), (-2, -1))


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    """The lower triangular L with L Lᵀ = matrix, for a symmetric matrix. It holds NaN if there is none."""
    return _cholesky(matrix)


def lower_half(matrix: Array) -> Array:
    """The lower triangular Φ with Φ + Φᵀ = matrix."""
    return jnp.tril(matrix) * (1 - identity_like(matrix) / 2)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = cholesky(*primals)
    return root, cholesky_tangent(root, *tangents)


def cholesky_tangent(root: Array, change: Array) -> Array:
    return matmul(root, lower_half(whiten(root, symmetrize(change))))


def _substitute(root: Array, right: Array, transpose: bool) -> Array:
    batch, size = jnp.broadcast_shapes(root.shape[:-2], right.shape[:-2]), root.shape[-1]
    right = jnp.broadcast_to(right, batch + right.shape[-2:])
    root = root.reshape((1,) * (right.ndim - root.ndim) + root.shape)
    if 0 < size <= _TINY:
        rows: dict[int, Array] = {}
        for i in reversed(range(size)) if transpose else range(size):
            known = sum((root[..., k, i, None] if transpose else root[..., i, k, None]) * rows[k] for k in rows)
            rows[i] = (right[..., i, :] - known) / root[..., i, i, None]
        return jnp.stack([rows[i] for i in range(size)], -2)
    # Batch axes along which the factor is shared become further right-hand sides.
    # LAPACK would gather a sharded batch, so one small factor for all is left to broadcast instead.
    shared = tuple(i for i, length in enumerate(batch) if root.shape[i] == 1)
    if shared and (on_one_cpu() or size > _SMALL or len(shared) < len(batch)):
        behind = tuple(range(-len(shared), 0))
        folded = jnp.moveaxis(right, shared, behind)
        lead = folded.shape[: right.ndim - len(shared) - 1]
        columns = folded.reshape(*lead, math.prod(folded.shape[len(lead) :]))
        return jnp.moveaxis(_substitute(root.squeeze(shared), columns, transpose).reshape(folded.shape), behind, shared)
    # The transpose is in LAPACK's order.
    lapack = lambda a, b: lax.linalg.triangular_solve(a.mT, b, left_side=True, transpose_a=not transpose)
    if size > _SMALL or not batch or not size:
        return _each(lapack, batch, root, right)
    triangle, index = _batch_last(root if transpose else root.mT), jnp.arange(size)[:, None, None]

    def eliminate(step: Array, x: Array) -> Array:
        j = size - 1 - step if transpose else step
        column = window(triangle, j, 1, 0)[0]
        row = window(x, j, 1, 0) / window(column, j, 1, 0)
        pending = index < j if transpose else index > j
        return jnp.where(index == j, row, jnp.where(pending, x - column[:, None] * row, x))

    return _batch_first(loop(size, eliminate, _batch_last(right)), batch)


_forward = batch_kernel(2, 2, scratch=1)(lambda root, right: _substitute(root, right, False))
_backward = batch_kernel(2, 2, scratch=1)(lambda root, right: _substitute(root, right, True))


def solve(root: Array, right: Array, *, transpose: bool = False) -> Array:
    """L⁻¹ right, or L⁻ᵀ right, for a lower triangular L."""
    batch = jnp.broadcast_shapes(root.shape[:-2], right.shape[:-2])
    first, second = (_backward, _forward) if transpose else (_forward, _backward)
    return lax.custom_linear_solve(
        lambda x: matmul(jnp.tril(root).mT if transpose else jnp.tril(root), x),
        jnp.broadcast_to(right, batch + right.shape[-2:]),
        lambda _, b: first(root, b),
        lambda _, b: second(root, b),
    )


def solve_vector(root: Array, vector: Array, *, transpose: bool = False) -> Array:
    return solve(root, vector[..., None], transpose=transpose)[..., 0]


def whiten(root: Array, matrix: Array) -> Array:
    """L⁻¹ matrix L⁻ᵀ, for a symmetric matrix."""
    return solve(root, solve(root, matrix).mT)


def inverse_root(root: Array) -> Array:
    return solve(root, identity_like(root))


def cholesky_of_inverse(matrix: Array) -> Array:
    """The Cholesky factor of matrix⁻¹, found without inverting first: factorise in reverse order."""
    return inverse_root(cholesky(matrix[..., ::-1, ::-1])).mT[..., ::-1, ::-1]


def has_full_rank(root: Array) -> Array:
    """Whether every pivot of a Cholesky factor stands clear of rounding."""
    return (diagonal(root) ** 2 > 4 * epsilon(root) * (root * root).sum(-1)).all(-1) & jnp.isfinite(root).all((-2, -1))


def is_definite(matrix: Array) -> Array:
    return has_full_rank(cholesky(lax.stop_gradient(matrix)))


def is_semidefinite(matrix: Array) -> Array:
    scale = diagonal(matrix)
    return is_definite(matrix + diagonal_matrix(jnp.where(scale == 0, 1e-30, epsilon(matrix) ** 0.5 * scale)))


def sums_before(x: Array) -> Array:
    """For each place along the last axis, the sum of the earlier ones."""
    if x.shape[-1] <= 8:
        return total(jnp.where(jnp.tri(x.shape[-1], k=-1, dtype=bool), x[..., None, :], 0))
    return jnp.cumsum(jnp.concatenate([jnp.zeros_like(x[..., :1]), x[..., :-1]], -1), -1)


def downdate(root: Array, whitened: Array, weight: Array) -> Array:
    """The Cholesky factor of L (I − w u uᵀ) Lᵀ for u = `whitened`, in O(d²)."""
    before = 1 - weight[..., None] * sums_before(whitened**2)
    left = before - weight[..., None] * whitened**2
    later = sums_before((root * whitened[..., None, :])[..., ::-1])[..., ::-1]
    return (
        root * jnp.sqrt(left / before)[..., None, :]
        - later * (weight[..., None] * whitened * lax.rsqrt(left * before))[..., None, :]
    )
