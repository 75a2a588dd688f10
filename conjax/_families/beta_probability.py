"""A success probability."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from conjax._core.checks import require, spoil
from conjax._core.domains import NON_NEGATIVE, POSITIVE
from conjax._core.inputs import Input
from conjax._core.methods import method
from conjax._core.tree import Leaf, field
from conjax._distributions.beta import Beta
from conjax._distributions.counts import BetaBinomial
from conjax._families.counts import STRENGTHS, CountFamily, log_dirichlet_evidence, multinomial_totals, overall_rates
from conjax._families.parameters import Probability
from conjax._statistics.rows import Column, Rows
from conjax._statistics.totals import Totals


class BetaProbability(CountFamily):
    """θ ~ Beta(alpha, beta) and successes ~ Binomial(trials, θ). The data is `(successes, trials=1)`.

    >>> BetaProbability(1.0, 1.0).update([3], trials=[10])
    BetaProbability(alpha=4.0, beta=8.0)
    """

    alpha: Leaf = field(POSITIVE, running=True)
    beta: Leaf = field(POSITIVE, running=True, per="alpha")

    _columns = (
        Column("successes", domain=NON_NEGATIVE),
        Column("trials", domain=NON_NEGATIVE, default=1.0, is_total=True),
    )
    _likelihood = "multinomial"
    _parameters = Probability

    @method
    def predictive(self, trials: Input = 1) -> BetaBinomial:
        """The distribution of the successes in new trials."""
        return self._predict(self._size_for("trials", trials))

    def _data_sizes(self) -> dict[str, int]:
        return {"k": 2}

    def _summarise(self, rows: Rows) -> Totals:
        successes, trials = jnp.broadcast_arrays(*rows.data)
        message = "`successes` must not exceed `trials`, which is 1 unless given, but holds {}."
        trials = spoil(trials, require(successes <= trials, message, successes))
        return multinomial_totals(rows, jnp.stack([successes, trials - successes], -1), trials)

    def _update(self, statistics: Totals) -> "BetaProbability":
        return self._plus(alpha=statistics.events[..., 0], beta=statistics.events[..., 1])

    def _log_evidence(self, statistics: Totals) -> Array:
        return log_dirichlet_evidence(jnp.stack(jnp.broadcast_arrays(self.alpha, self.beta), -1), statistics)

    def _marginals(self) -> tuple[Any, ...]:
        return (Beta._make(self.alpha, self.beta),)

    def _predictive(self, trials: Array) -> BetaBinomial:
        return BetaBinomial._make(trials, self.alpha, self.beta)

    def _starts(self, statistics: Totals) -> list[dict[str, Array]]:
        success, failure = overall_rates(statistics)
        return [{"alpha": s * jnp.maximum(success / failure, 1), "beta": failure / success} for s in STRENGTHS]
