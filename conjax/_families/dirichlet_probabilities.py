"""The probabilities of several categories."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from conjax._core.domains import NON_NEGATIVE, POSITIVE
from conjax._core.inputs import Input
from conjax._core.methods import method
from conjax._core.tree import Leaf, field
from conjax._distributions.beta import Dirichlet
from conjax._distributions.counts import DirichletMultinomial
from conjax._families.counts import STRENGTHS, CountFamily, log_dirichlet_evidence, multinomial_totals, overall_rates
from conjax._families.parameters import Probabilities
from conjax._numerics.elementary import total
from conjax._statistics.rows import Column, Rows
from conjax._statistics.totals import Totals


class DirichletProbabilities(CountFamily):
    """θ ~ Dirichlet(concentration) and each row of counts `(..., n, k)` ~ Multinomial(its total, θ).

    >>> DirichletProbabilities([1.0, 1.0, 1.0]).update([[2, 0, 5]])
    DirichletProbabilities(concentration=[3.0, 1.0, 6.0])
    """

    concentration: Leaf = field(POSITIVE, "k", running=True, together=True)

    _columns = (Column("counts", "k", NON_NEGATIVE, hint=" Labels go in as `jax.nn.one_hot(labels, k)`."),)
    _likelihood = "multinomial"
    _parameters = Probabilities

    @method
    def predictive(self, trials: Input = 1) -> DirichletMultinomial:
        """The distribution of the counts in new trials."""
        return self._predict(self._size_for("trials", trials))

    def _summarise(self, rows: Rows) -> Totals:
        return multinomial_totals(rows, rows.data[0], total(rows.data[0]))

    def _update(self, statistics: Totals) -> "DirichletProbabilities":
        return self._plus(concentration=statistics.events)

    def _log_evidence(self, statistics: Totals) -> Array:
        return log_dirichlet_evidence(self.concentration, statistics)

    def _marginals(self) -> tuple[Any, ...]:
        return (Dirichlet._make(self.concentration),)

    def _predictive(self, trials: Array) -> DirichletMultinomial:
        return DirichletMultinomial._make(trials, self.concentration)

    def _row_arguments(self, rows: Rows) -> tuple[Any, ...]:
        trials = rows.unmasked.data[0].sum(-1)
        return (jnp.where(NON_NEGATIVE.contains(trials), trials, 1),)

    def _starts(self, statistics: Totals) -> list[dict[str, Array]]:
        rates = overall_rates(statistics)
        return [{"concentration": strength * len(rates) * rates / rates.sum()} for strength in STRENGTHS]
