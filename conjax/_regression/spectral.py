"""The evidence of a ridge as a function of its penalty: one decomposition, then O(p) for each value."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.elementary import divide, epsilon, expand, log, log1p, ratio
from conjax._numerics.transforms import loop
from conjax._numerics.twofold import Twofold
from conjax._statistics.regression import Observations


class Problem(NamedTuple):
    """A few unweighted rows with the same evidence as the data, once the flat columns have been projected out."""

    columns: Array  # (p, m); flat and excluded ones are 0
    targets: Array  # (m,)
    residual: Array
    rows: Array
    flat: Array  # how many degrees of freedom the flat columns took

    def log_evidence(self, noise: Any, squares: Array, log_shrinkage: Array) -> Array:
        """Up to a constant, from the penalised sum of squares and ½ ln(|Λ'| / |Λ|), both relative to the noise."""
        if (weight := noise._noise_weight()) is not None:
            squares, log_shrinkage = squares * weight, log_shrinkage + self.flat * log(weight) / 2
        return noise._noise_evidence(self.rows, self.rows - self.flat, Twofold.of(expand(squares, 2))) - log_shrinkage


def penalised(data: Observations, fit_intercept: bool, flat: np.ndarray, include: Array | None) -> Problem:
    design = data.rows(data.mean() if fit_intercept else None)[0]
    x, y = design._replace(included=None if include is None else include > 0).columns()
    if design.weights is not None:
        x, y = (columns * jnp.sqrt(design.weights)[..., None, :] for columns in (x, y))
    is_flat = np.concatenate([[True] * fit_intercept, flat]).astype(bool)
    positions, sizes = jnp.asarray(np.flatnonzero(is_flat)), (x * x).sum(-1)

    def project(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, y, spent = state
        column = x[..., positions[i], None, :]
        squares = (column**2).sum(-1, keepdims=True)
        live = squares > (16 * epsilon(x)) ** 2 * expand(sizes[..., positions[i]], 2)
        rest = lambda a: a - ratio((a * column).sum(-1, keepdims=True), jnp.where(live, squares, 0)) * column
        return rest(x), rest(y), spent + live[..., 0, 0]

    spent = jnp.zeros((), x.dtype)
    x, y, spent = loop(len(positions), project, (x, y, spent)) if len(positions) else (x, y, spent)
    # What is left of a flat, constant or redundant column is rounding error.
    kept = ~is_flat & ((x * x).sum(-1) > (16 * epsilon(x)) ** 2 * sizes)
    residual = jnp.zeros((), x.dtype) if data.moments is None else data.moments.residual[..., 0, 0]
    return Problem(
        jnp.where(kept[..., None], x, 0)[..., int(fit_intercept) :, :], y[..., 0, :], residual, data.count, spent
    )


class Spectrum(NamedTuple):
    problem: Problem
    strengths: Array  # the squared singular values
    signals: Array  # the targets' squared component along each
    residual: Array

    def log_evidence(self, penalty: Array, noise: Any) -> Array:
        gain = divide(self.strengths, penalty[..., None])
        squares = self.residual + divide(self.signals, 1 + gain).sum(-1)
        # Below this a fit is exact to rounding, and a search for an unbounded evidence must stop short of it.
        exact = squares < (32 * epsilon(gain)) ** 2 * self.signals.sum(-1)
        return jnp.where(exact, jnp.nan, self.problem.log_evidence(noise, squares, log1p(gain).sum(-1) / 2))


def decompose(problem: Problem, unit: bool = False) -> Spectrum:
    """With `unit`, the spectrum of an orthonormal basis for the columns."""
    columns = problem.columns
    if unit:
        columns = ratio(columns, jnp.linalg.norm(columns, axis=-1, keepdims=True))
    if columns.shape[-2] > 2 * columns.shape[-1]:
        columns = jnp.linalg.qr(columns, mode="r")
    _, values, basis = lax.linalg.svd(columns, full_matrices=False)
    components = linalg.matvec(basis, problem.targets)
    unexplained = ((problem.targets - linalg.matvec(basis.mT, components)) ** 2).sum(-1)
    # Rounding error would pass for noise, and give an exact fit a maximum.
    noise = lambda squares: jnp.where(
        squares > (4 * epsilon(values)) ** 2 * expand((problem.targets**2).sum(-1), squares.ndim - unexplained.ndim),
        squares,
        0,
    )
    real = values > epsilon(values) * (8 if unit else 1) * values.max(-1, keepdims=True, initial=0)
    strengths = jnp.where(real, 1 if unit else values**2, 0).astype(values.dtype)
    return Spectrum(problem, strengths, noise(components**2), problem.residual + noise(unexplained))
