"""The compiled part of a fit: choose a start, climb, and condition on the result."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from conjax._core.checks import quietly, require, spoil
from conjax._core.inputs import cast_to
from conjax._evidence.chart import Chart, candidates
from conjax._evidence.constraints import specs_of, to_raw, value_of, with_values
from conjax._evidence.optimizers import implicit, with_optax
from conjax._evidence.traced import Traced
from conjax._families.actions import finish, usable
from conjax._numerics.ascent import DENSE, Local, Optimum, Terrain, expand_locally, newton, slope_at
from conjax._numerics.elementary import epsilon
from conjax._numerics.kernels import fold_rows, on_one_cpu
from conjax._numerics.transforms import anywhere
from conjax._statistics.base import Statistics

_PIECE = 8192  # members whose temporaries fit in cache. Larger pieces are quicker only on an idle machine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fit:
    """The result of `maximize_evidence`.

    Attributes:
        prior: the prior with the highest evidence.
        posterior: that prior updated with the data.
        params: the optimum of a prior given as a function; for a family, `unconstrain(prior, tune)`.
        log_marginal_likelihood: the log evidence of `prior`, summed over the batch, without any hyperprior.
        converged: whether the evidence is at a maximum, which may be on the boundary.
        at_boundary: for each tuned field, booleans that mark where it has gone to its limit.
        steps: how many points the search tried.
    """

    prior: Any
    posterior: Any
    params: Any
    log_marginal_likelihood: Array
    converged: Array
    at_boundary: Any
    steps: Array


class Search(NamedTuple):
    """Everything about a fit that is not an array. It is an action for `Model._run`."""

    names: tuple[str, ...]
    build: Traced | None
    hyperprior: Traced | None
    optimizer: Any
    max_steps: int

    def __call__(self, prior: Any, statistics: Any, valid: Array, init: Any, constants: Any) -> tuple[Fit, Array]:
        """The fit, and whether a prior variance has collapsed."""
        statistics = prior._reusable(statistics)
        ok = usable(statistics, valid)
        with quietly():
            find = self._for_family if self.build is None else self._for_function
            best, optimum, params, collapsed = find(prior, statistics, init, constants)
        ok &= best._in_domains(matrices=False)
        has_evidence = best._has_evidence()
        posterior, terms = best._condition(statistics)
        total = spoil(jnp.where(posterior._is_exact_fit(), jnp.inf, terms), ok & has_evidence).sum()
        require(~jnp.isnan(total), "The evidence is NaN at the start. Check `init`, and the prior that it gives.")
        ok = ~jnp.isnan(total)
        converged = optimum.converged & jnp.isfinite(total)
        best, params = jax.tree.map(lambda leaf: spoil(leaf, ok), (best, params))
        return Fit(best, finish(posterior, ok), params, total, converged, optimum.at_boundary, optimum.steps), collapsed

    def _terms(self, evidence: Array, prior: Any, constants: Any) -> Array:
        if self.hyperprior is None:
            return evidence
        return evidence + jnp.sum(self.hyperprior(constants[1], prior)).astype(evidence.dtype) / evidence.size

    def _climb(self, objective: Callable[[Array], Array], expand: Any, start: Array, terrain: Terrain) -> Optimum:
        if self.optimizer is not None:
            return with_optax(self.optimizer, objective, start, terrain, self.max_steps)
        return newton(expand or (lambda point, _: expand_locally(objective, point)), start, terrain, self.max_steps)

    def _for_function(self, prior: Any, statistics: Any, init: Any, constants: Any) -> tuple[Any, ...]:
        (start, unravel), dtype = ravel_pytree(init), jax.tree.leaves(prior)[0].dtype
        build = lambda point, constants: cast_to(self.build(constants[0], unravel(point)), dtype)  # type: ignore[misc]

        def objective(point: Array, inputs: Any) -> Array:
            with quietly():
                prior = build(point, inputs[1])
                evidence = spoil(prior._log_evidence(inputs[0]), prior._has_evidence())
            return self._terms(evidence, prior, inputs[1]).astype(point.dtype)

        inputs = statistics, constants
        start, frozen = lax.stop_gradient((start, inputs))
        terrain = Terrain(jnp.zeros(start.shape, bool), jnp.zeros_like(start))
        optimum = self._climb(lambda point: objective(point, frozen), None, start, terrain)
        point = implicit(objective, optimum.values, optimum.at_boundary, inputs)
        flags = jax.tree.map(lambda flag: flag > 0, unravel(optimum.at_boundary.astype(start.dtype)))
        return build(point, constants), optimum._replace(at_boundary=flags), unravel(point), jnp.array(False)

    def _for_family(self, prior: Any, statistics: Any, _: None, constants: Any) -> tuple[Any, ...]:
        inputs = prior, statistics, constants
        optimum, start, unit, point, fixed = self._search_family(*lax.stop_gradient(inputs))

        def rebuild(point: Array, prior: Any, start: Any, unit: Array) -> Any:
            return with_values(prior, Chart(prior, start, unit).values(point))

        def objective(point: Array, inputs: Any) -> Array:
            prior, statistics, constants, *chart = inputs
            with quietly():
                prior = rebuild(point, prior, *lax.stop_gradient(chart))
                return self._terms(prior._log_evidence(statistics), prior, constants)

        best = rebuild(implicit(objective, point, fixed, (*inputs, start, unit)), prior, start, unit)
        collapsed = jnp.array(False)
        flags: dict[str, Array] = {}
        for name, flag in optimum.at_boundary.items():
            outer = name.partition(".")[0]
            flags[outer] = flags.get(outer, False) | flag
            if end := specs_of(prior)[name].collapses:
                collapsed |= (flag & ((value_of(best, name) <= start[name]) == (end == "low"))).any()
        return best, optimum._replace(at_boundary=flags), to_raw(best, self.names), collapsed

    def _search_family(self, prior: Any, statistics: Any, constants: Any) -> tuple[Any, ...]:
        """The optimum; then its chart's start and unit, its point there, and the coordinates on the boundary."""
        unit = jnp.ones((), jax.tree.leaves(prior)[0].dtype)
        plain = self.optimizer is None and self.hyperprior is None
        if plain and (own := prior._maximize(statistics, self.names, self.max_steps)) is not None:
            fixed = ravel_pytree(own.at_boundary)[0]
            return own, own.values, unit, jnp.zeros(fixed.shape, unit.dtype), fixed

        evidence = prior._evidence_function(statistics, self.names)
        sample = _sample_of(prior, statistics) if plain else None

        def score(values: dict[str, Array]) -> Array:
            candidate = with_values(prior, values)
            return self._terms(evidence(candidate), candidate, constants)

        start = {name: value_of(prior, name) for name in self.names}
        if self.optimizer is None:
            guesses = prior._starts(statistics if sample is None else sample)
            rough = score if sample is None else lambda values: with_values(prior, values)._log_evidence(sample)
            start, unit = _best_start(prior, self.names, guesses, rough), guesses[0].get("unit", unit)
        chart = Chart(prior, start, unit)
        expand = None if sample is None or len(chart.origin) > DENSE else _in_pieces(prior, statistics, sample, chart)
        optimum = self._climb(lambda point: score(chart.values(point)), expand, chart.origin, chart.terrain())
        return optimum._replace(at_boundary=chart.at_boundary(optimum.at_boundary)), start, unit, *optimum[::2]


def _best_start(prior: Any, names: tuple[str, ...], guesses: list[dict[str, Array]], score: Any) -> dict[str, Array]:
    stacked = candidates(prior, names, guesses)
    totals, noise = lax.map(lambda values: ((terms := score(values)).sum(), jnp.abs(terms).sum()), stacked)
    # The user's own values must be inside the domain, and win by more than rounding: they may be on a plateau.
    inside = jnp.isfinite(ravel_pytree(to_raw(prior, names))[0]).all()
    totals = totals.at[0].add(jnp.where(inside, -1 - 8 * epsilon(noise) * noise[0], -jnp.inf))
    scores = jnp.where(jnp.isfinite(totals), totals, -jnp.inf)
    best = jnp.where(jnp.isfinite(scores).any(), scores.argmax(), 1)
    return {name: values[best] for name, values in stacked.items()}


def _sample_of(prior: Any, statistics: Any) -> Any:
    """Members from all through a large batch that shares one prior, or `None` if there is no such batch."""
    if not isinstance(statistics, Statistics) or prior.batch_shape or not on_one_cpu():
        return None
    size = math.prod(statistics.batch_shape)
    return None if size < 4 * _PIECE else statistics._flat()[np.linspace(0, size - 1, _PIECE).astype(int)]


def _in_pieces(prior: Any, statistics: Any, sample: Any, chart: Chart) -> Callable[[Array, Array], Local]:
    """Expand the evidence of a large batch a piece at a time, in cache and in little memory.

    The Hessian costs several gradients, and that of a sample is nearly as good. The whole batch gives it only near a
    boundary, where the sample says too little, or if the search has been slow.
    """
    flat, size = statistics._flat(), math.prod(statistics.batch_shape)
    evidence = lambda part, mask: lambda point: mask * with_values(prior, chart.values(point))._log_evidence(part)

    def summed(term: Callable[[Callable[[Array], Array]], Any], zeros: Any) -> Any:
        part = lambda take, fresh: evidence(flat._map(lambda leaf, _: take(leaf, 0)), fresh)
        return fold_rows(lambda total, *piece: jax.tree.map(jnp.add, total, term(part(*piece))), zeros, size, _PIECE)

    def expand(point: Array, steps: Array) -> Local:
        zero, hessian = jnp.zeros((), point.dtype), lambda objective: expand_locally(objective, point)[3]
        slope, (value, magnitude) = summed(lambda objective: slope_at(objective, point), (zero, (zero, zero)))
        rough = hessian(evidence(sample, size / _PIECE))
        trusted = (-jnp.diagonal(rough) > 10 * size / _PIECE).all() & (steps < 12)
        return value, magnitude, slope, lax.cond(anywhere(~trusted), lambda: summed(hessian, zero), lambda: rough)

    return expand
