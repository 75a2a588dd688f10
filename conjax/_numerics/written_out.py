"""Sums over rows with every addition written out, for large batches of small matrices.

Such a sum compiles to one loop that keeps its terms in registers. That is several times as quick as XLA's batched
matrix product. It has no derivative worth taking.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from conjax._numerics.kernels import apart, on_cpu, on_one_cpu

_RUN = 32  # rows to a sum, once there are more than twice as many


def pays(*matrices: Array) -> bool:
    """Whether the columns are few, each member has its own rows, and there is enough work to repay compiling it."""
    (*batch, n, _), width = matrices[0].shape, max(matrix.shape[-1] for matrix in matrices)
    alike = all(matrix.shape[:-1] == (*batch, n) for matrix in matrices)
    suited = alike and width <= (32 if n <= 2 * _RUN else 16) and math.prod(batch) * n * width >= 2**15
    return suited and (on_one_cpu() or not on_cpu())  # see `apart`


def sum_rows(terms: Callable[..., Any], rows: tuple[Array, ...], constants: tuple[Array, ...] = ()) -> Any:
    """Add up `terms(*one row of each, *constants)`. Rows are `(..., n, columns)`, and constants `(..., columns)`."""
    n, one_row = rows[0].shape[-2], jax.jit(terms)
    whole = n - n % _RUN if n > 2 * _RUN else 0

    def of_all(rows: list[Array], constants: list[Array]) -> Any:
        row = lambda i: (lax.index_in_dim(a, i, -2, keepdims=False) for a in rows)
        return jax.tree.map(_add_in_pairs, *(one_row(*row(i), *constants) for i in range(rows[0].shape[-2])))

    def of_runs(rows: list[Array], constants: list[Array]) -> Any:
        runs = [a[..., :whole, :].reshape(*a.shape[:-2], -1, _RUN, a.shape[-1]) for a in rows]
        return of_all(runs, [c[..., None, :] for c in constants])

    def of_rest(rows: list[Array], constants: list[Array]) -> Any:
        return of_all([a[..., whole:, :] for a in rows], constants)

    sums = [apart(of_rest, rows, constants)] if whole < n else []
    if whole:
        sums.append(jax.tree.map(lambda a: a.sum(rows[0].ndim - 2), apart(of_runs, rows, constants)))
    return jax.tree.map(_add_in_pairs, *sums)


def _add_in_pairs(*parts: Array) -> Array:
    half = len(parts) // 2
    return lax.add(_add_in_pairs(*parts[:half]), _add_in_pairs(*parts[half:])) if half else parts[0]
