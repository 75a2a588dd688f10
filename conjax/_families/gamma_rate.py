"""The rate of a Poisson process, seen through counts or through waiting times."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from conjax._core.checks import require, spoil
from conjax._core.domains import BOOLEAN, NON_NEGATIVE, POSITIVE
from conjax._core.inputs import Input
from conjax._core.methods import method
from conjax._core.tree import Leaf, field
from conjax._distributions.counts import NegativeBinomial
from conjax._distributions.gamma import Gamma, Lomax
from conjax._families.counts import STRENGTHS, CountFamily, overall_rates
from conjax._families.parameters import Rate
from conjax._numerics.elementary import divide, log
from conjax._numerics.gamma import log_poisson
from conjax._statistics.rows import Column, Rows
from conjax._statistics.totals import Totals


class _PoissonProcess(CountFamily):
    alpha: Leaf = field(POSITIVE, running=True)
    beta: Leaf = field(POSITIVE, running=True, per="alpha")

    _parameters = Rate

    def _data_sizes(self) -> dict[str, int]:
        return {"k": 1}

    def _update(self, statistics: Totals) -> Self:
        return self._plus(alpha=statistics.events[..., 0], beta=statistics.exposure)

    def _log_evidence(self, statistics: Totals) -> Array:
        return statistics._log_mixture(self.alpha[..., None], self.beta)

    def _marginals(self) -> tuple[Any, ...]:
        return (Gamma._make(self.alpha, self.beta),)

    def _starts(self, statistics: Totals) -> list[dict[str, Array]]:
        return [{"alpha": jnp.array(strength), "beta": 1 / overall_rates(statistics)[0]} for strength in STRENGTHS]


class GammaRate(_PoissonProcess):
    """λ ~ Gamma(alpha, rate beta) and counts ~ Poisson(λ exposure). The data is `(counts, exposure=1)`.

    >>> GammaRate(1.0, 1.0).update([3, 4], exposure=[2.0, 0.5])
    GammaRate(alpha=8.0, beta=3.5)
    """

    _columns = (Column("counts", domain=NON_NEGATIVE), Column("exposure", domain=NON_NEGATIVE, default=1.0))
    _likelihood = "poisson"

    @method
    def predictive(self, exposure: Input = 1) -> NegativeBinomial:
        """The distribution of the count in a new exposure."""
        return self._predict(self._size_for("exposure", exposure))

    def _summarise(self, rows: Rows) -> Totals:
        counts, exposure = rows.data
        ok = require((counts == 0) | (exposure > 0), "`counts` must be 0 where `exposure` is 0, but holds {}.", counts)
        row = lambda counts, exposure, rates: log_poisson(counts[0], exposure * rates[0])
        return Totals._count(rows, counts[..., None], spoil(exposure, ok), row, self._likelihood)

    def _predictive(self, exposure: Array) -> NegativeBinomial:
        # With no exposure the count is 0 for certain, which the largest rate gives to rounding.
        rate = jnp.where(
            exposure == 0, jnp.finfo(self.beta.dtype).max ** 0.9, divide(self.beta, exposure + (exposure == 0))
        )
        return NegativeBinomial._make(self.alpha, rate)


class GammaHazard(_PoissonProcess):
    """λ ~ Gamma(alpha, rate beta) and durations ~ Exponential(λ). The data is `(durations, observed=True)`.

    A row with `observed=False` is censored: the event had not happened by then.

    >>> GammaHazard(1.0, 1.0).update([2.0, 5.0], observed=[True, False])
    GammaHazard(alpha=2.0, beta=8.0)
    """

    _columns = (Column("durations", domain=NON_NEGATIVE), Column("observed", domain=BOOLEAN, default=1.0))
    _likelihood = "exponential"

    @method
    def predictive(self) -> Lomax:
        """The distribution of a new duration."""
        return self._predict()

    def _summarise(self, rows: Rows) -> Totals:
        durations, observed = rows.data
        row = lambda events, time, rates: events[0] * log(rates[0]) - time * rates[0]
        return Totals._count(rows, observed[..., None], durations, row, self._likelihood)

    def _predictive(self) -> Lomax:
        return Lomax._make(self.alpha, self.beta)

    def _row_arguments(self, rows: Rows) -> tuple[Any, ...]:
        return ()
