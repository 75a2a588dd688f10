"""Maximising the evidence of ARD, with one factorisation a step however many penalties there are.

Write u for a column's prior variance over the variance of its estimate given the other columns, and ρ for that
estimate's squared z-score. Alone, the column is best at u = max(ρ − 1, 0) (Tipping and Faul, 2003). Taking that step in
all columns at once is quick, but can overshoot when they are correlated. MacKay's u ρ / (1 + u) is safe, but slow to
prune. So each step goes from MacKay's value towards the other, as far as has lately been working.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.ascent import Optimum
from conjax._numerics.design import Design, Factor
from conjax._numerics.elementary import epsilon, is_double, ratio
from conjax._numerics.least_squares import absorb
from conjax._regression.spectral import Problem


class _Point(NamedTuple):
    variance: Array  # the prior variances, of columns scaled to unit length
    evidence: Array
    u: Array
    rho: Array


def maximize(problem: Problem, noise: Any, max_steps: int, start: Array | None = None) -> Optimum:
    """Climb from a wide prior. A column that the evidence does not depend on keeps its penalty in `start`."""
    sizes = (problem.columns**2).sum(-1)
    used, dtype = sizes > 0, sizes.dtype
    columns = ratio(problem.columns, jnp.sqrt(sizes)[:, None])
    gram, p = linalg.matmul(columns, columns.mT), len(sizes)
    tolerance, pruned = (1e-11, 1e-14) if is_double(sizes) else (1e-6, 1e-10)

    def evaluate(variance: Array) -> _Point:
        prior = Factor.of(linalg.diagonal_matrix(lax.rsqrt(variance)), jnp.zeros((p, 1), dtype))
        factor, added = absorb(prior, Design(columns.mT, problem.targets[:, None]), gram)
        inverse = linalg.inverse_root(factor.root.mT)
        mean, spread = linalg.matvec(inverse.mT, factor.projection[:, 0]), (inverse**2).sum(0)
        # γ = 1 − spread / variance = u / (1 + u). For a pruned column that cancels, so expand the small side.
        coupling = (jnp.tril(factor.root.mT, -1) ** 2).sum(-1)
        later = (jnp.tril(inverse, -1) ** 2).sum(0)
        pivots = linalg.diagonal(factor.root) ** 2
        gamma = jnp.where(spread > variance / 2, (1 - coupling) / pivots - later / variance, 1 - spread / variance)
        gamma = jnp.where(used, jnp.maximum(gamma, epsilon(sizes) ** 2 * jnp.minimum(variance, 1)), 1)
        squares = problem.residual + added.high[0, 0]
        evidence = lambda squares: problem.log_evidence(noise, squares, jnp.log(pivots * variance).sum() / 2)
        value, slope = jax.value_and_grad(evidence)(squares)  # the slope is minus half the noise precision
        return _Point(variance, value, gamma * variance / spread, -2 * slope * mean**2 / (gamma * spread))

    def best_alone(point: _Point) -> Array:
        return jnp.maximum(point.rho - 1, pruned)

    def gain(point: _Point) -> Array:
        """What the columns would gain, one at a time."""
        best = best_alone(point)
        change = (best - point.u) / (1 + jnp.maximum(best, point.u))
        return jnp.where(used, change**2 / 4 + jnp.maximum(1 - point.rho, 0) * point.u / (1 + point.u) / 2, 0).sum()

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        point, reach, idle, steps = state
        safe = jnp.maximum(point.u * point.rho / (1 + point.u), pruned)
        target = jnp.clip(best_alone(point), safe - reach * (1 + safe), safe + reach * (1 + safe))
        variance = jnp.clip(point.variance * target / point.u, pruned, 16 / epsilon(sizes) ** 2)
        trial = evaluate(jnp.where(used & (steps > 0), variance, point.variance))
        slack = 8 * epsilon(sizes) * (jnp.abs(point.evidence) + problem.rows)
        rose = trial.evidence > point.evidence + slack
        level = (trial.evidence >= point.evidence - slack) & (gain(trial) < gain(point))
        better = rose | level | (steps == 0)
        accept = better | ((reach < 1e-3) & (trial.evidence >= point.evidence - slack))
        point = jax.tree.map(lambda new, old: jnp.where(accept, new, old), trial, point)
        reach = jnp.where(accept, jnp.minimum(1.5 * reach, 1), reach / 4)
        return point, reach, jnp.where(better, 0, idle + 1), steps + 1

    def unfinished(state: tuple[Any, ...]) -> Array:
        point, _, idle, steps = state
        return (steps == 0) | ((gain(point) > tolerance) & (idle < 30) & (steps < max_steps))

    ones = jnp.ones(p, dtype)
    wide = jnp.clip((problem.rows - problem.flat) / p, 1, 1e3)
    first = _Point(wide * ones, jnp.zeros((), dtype), ones, ones)
    point, _, _, steps = lax.while_loop(unfinished, step, (first, jnp.array(0.5, dtype), jnp.array(0), jnp.array(0)))
    penalty = jnp.where(used, sizes / point.variance, 1 if start is None else start)
    converged = (gain(point) < 1e-5) & jnp.isfinite(point.evidence)
    return Optimum({"penalty": penalty}, converged, {"penalty": used & (point.rho <= 1)}, steps)
