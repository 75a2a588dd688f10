"""What the families for counts and waiting times share."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from conjax._core.checks import require, spoil
from conjax._core.domains import NON_NEGATIVE
from conjax._families import sequential
from conjax._families.family import Family
from conjax._numerics.elementary import total
from conjax._numerics.gamma import log_poisson_mixture, log_poisson_peak, poisson_deviance, rising
from conjax._numerics.transforms import with_derivative_of
from conjax._statistics.base import Statistics
from conjax._statistics.rows import Rows
from conjax._statistics.totals import Totals, over_kinds

STRENGTHS = (0.3, 3.0, 30.0, 1000.0)  # starting values for a prior's shape


class CountFamily(Family):
    """A family whose likelihood is, in its parameters, a product of Poisson terms."""

    _likelihood: ClassVar[str]
    _statistics = Totals
    _is_gaussian = False

    def _accept(self, statistics: Statistics) -> Any:
        totals = super()._accept(statistics)
        if totals.likelihood != self._likelihood:
            raise TypeError(f"{type(self).__name__} takes {self._likelihood} totals, not {totals.likelihood} ones.")
        return totals

    def _summarise_each(self, rows: Rows) -> Totals:
        return self._summarise(rows.singly())

    def _leave_one_out(self, rows: Rows) -> Any:
        """Add the rows before to the rows after. In sparse counts, subtracting would often leave only rounding."""
        reverse = lambda array, axes: jnp.flip(array, -1 - axes) if array.ndim > axes else array
        backwards = rows.map(reverse)._replace(groups=None if rows.groups is None else rows.groups[::-1])
        before = sequential.earlier(self, rows)
        after = sequential.earlier(self, backwards._replace(num_groups=rows.num_groups))._map(reverse)
        others = before._with(events=before.events + after.events, exposure=before.exposure + after.exposure)
        return sequential.predict(self, rows, others)

    def _size_for(self, name: str, value: Array) -> Array:
        """The trials or exposure of a prediction."""
        return spoil(
            value, require(NON_NEGATIVE.contains(value), f"`{name}` must be non-negative, but holds {{}}.", value)
        )

    def _row_arguments(self, rows: Rows) -> tuple[Any, ...]:
        size = rows.unmasked.data[1]
        return (jnp.where(NON_NEGATIVE.contains(size), size, 1),)


def multinomial_totals(rows: Rows, counts: Array, trials: Array) -> Totals:
    """A multinomial is independent Poisson counts, given their total."""

    def row(counts: Any, trials: Array, rates: Any) -> Array:
        peaks = over_kinds(log_poisson_peak, counts) - log_poisson_peak(trials)  # first: exactly 0 for one trial
        return peaks - over_kinds(lambda count, rate: poisson_deviance(count, trials * rate), counts, rates)

    return Totals._count(rows, counts, trials, row, "multinomial")


def log_dirichlet_evidence(concentration: Array, totals: Totals) -> Array:
    """Likewise a Dirichlet is independent gammas, given their total."""
    strength, trials = total(concentration), totals.exposure
    # The mixture for the total is at its mean, where it has no deviances to work out.
    given = with_derivative_of(lambda a, n: log_poisson_mixture(a, a, n, n, jnp.ones_like(a)))(rising)
    return totals._log_mixture(concentration, strength) - given(strength, trials)


def overall_rates(totals: Totals) -> Array:
    """The positive rate of each kind of event over the whole batch."""
    whole = totals._full()
    exposure = whole.exposure.sum()
    return (whole.events.reshape(-1, whole.events.shape[-1]).sum(0) + 0.5) / jnp.where(exposure > 0, exposure, 1)
