"""Predictive distributions of counts. Counts are held as floats, so that an invalid member can be NaN."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._core.checks import spoil
from conjax._core.domains import NON_NEGATIVE, POSITIVE, Domain
from conjax._core.inputs import Input
from conjax._core.tree import Leaf, field
from conjax._distributions.base import Distribution, Shape, formula, pointwise, sampler
from conjax._distributions.beta import Beta, Dirichlet, check_categories
from conjax._distributions.gamma import Gamma
from conjax._distributions.scalar import ScalarDistribution
from conjax._numerics import beta_binomial, draws, tails
from conjax._numerics.densities import log_beta_binomial, log_dirichlet_multinomial, log_negative_binomial
from conjax._numerics.elementary import divide, epsilon
from conjax._numerics.incomplete import BETA_ODDS
from conjax._numerics.roots import first_count


def _is_count(x: Array) -> Array:
    return NON_NEGATIVE.contains(x) & (x == jnp.floor(x))


COUNT = Domain("a whole number, 0 or more", _is_count)


def _smaller_tail(below: Array, above: Array) -> tuple[Array, Array]:
    """Whether the lower tail is the smaller, and its log mass, nudged so that rounding cannot break an exact tie."""
    lower = below < above
    log_mass = jnp.log(lax.stop_gradient(jnp.minimum(below, above)))
    return lower, log_mass + jnp.where(lower, -16, 16) * epsilon(below) * (1 - jnp.maximum(log_mass, -1e3))


class NegativeBinomial(ScalarDistribution):
    """A Poisson count whose mean is `Gamma(alpha, beta)`. In SciPy it is `nbinom(alpha, beta / (1 + beta))`."""

    alpha: Leaf = field(POSITIVE)
    beta: Leaf = field(POSITIVE)

    def _log_prob(self, x: Array) -> Array:
        possible = _is_count(x)
        return jnp.where(possible, log_negative_binomial(jnp.where(possible, x, 0), self.alpha, self.beta), -jnp.inf)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        """P(X ≤ k) is the mass that Beta(α, k + 1) has at odds under β."""
        odds = jnp.where(x < 0, 0, jnp.where(x == jnp.inf, jnp.inf, self.beta))
        count = jnp.floor(lax.stop_gradient(jnp.where((x < 0) | (x == jnp.inf), 0, x)))
        return tails.log_tails(BETA_ODDS, odds, self.alpha, count + 1)

    def _quantile(self, below: Array, above: Array) -> Array:
        (lower, log_mass), fixed = _smaller_tail(below, above), lax.stop_gradient(self)

        def reached(count: Array) -> Array:
            log_cdf, log_sf = fixed._log_tails(count)
            return jnp.where(lower, ~(log_cdf < log_mass), ~(log_sf > log_mass))

        return jnp.where(above == 0, jnp.inf, first_count(reached, log_mass + fixed.alpha))

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Draws of shape `shape + batch_shape`."""
        first, second = jax.random.split(key)
        return draws.poisson(second, Gamma._make(self.alpha, self.beta).sample(first, shape))

    @property
    @formula
    def mean(self) -> Array:
        """α / β."""
        return divide(self.alpha, self.beta)

    @property
    @formula
    def variance(self) -> Array:
        """mean · (1 + 1 / β)."""
        return self.mean + divide(self.mean, self.beta)

    @property
    @formula
    def mode(self) -> Array:
        """A most probable count: ⌊(α − 1) / β⌋, or 0 if α ≤ 1."""
        return jnp.floor(jnp.maximum(self.alpha - 1, 0) / self.beta)


class BetaBinomial(ScalarDistribution):
    """The successes in `trials` trials whose common probability is `Beta(alpha, beta)`.

    Tail probabilities and quantiles are sums, which take time in proportion to `trials` at worst, and little memory.
    """

    trials: Leaf = field(COUNT)
    alpha: Leaf = field(POSITIVE)
    beta: Leaf = field(POSITIVE)

    def _log_prob(self, x: Array) -> Array:
        possible = _is_count(x) & (x <= self.trials)
        log_prob = log_beta_binomial(jnp.where(possible, x, 0), self.trials, self.alpha, self.beta)
        return jnp.where(possible, log_prob, -jnp.inf)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return beta_binomial.log_tails(jnp.floor(x), self.trials, self.alpha, self.beta)

    def _quantile(self, below: Array, above: Array) -> Array:
        return beta_binomial.quantile(*_smaller_tail(below, above), self.trials, self.alpha, self.beta)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Draws of shape `shape + batch_shape`."""
        first, second = jax.random.split(key)
        probabilities = Beta._make(self.alpha, self.beta)._as_dirichlet().sample(first, shape)
        return draws.binomial(second, self.trials, probabilities[..., 0], probabilities[..., 1])

    @property
    @formula
    def mean(self) -> Array:
        """trials · α / (α + β)."""
        return self.trials * Beta._make(self.alpha, self.beta).mean

    @property
    @formula
    def variance(self) -> Array:
        """The beta's variance times trials · (trials + α + β)."""
        return Beta._make(self.alpha, self.beta).variance * self.trials * (self.trials + self.alpha + self.beta)

    @property
    @formula
    def mode(self) -> Array:
        """A most probable count."""
        interior = jnp.floor((self.trials + 1) * (self.alpha - 1) / (self.alpha + self.beta - 2))
        end = jnp.where(self.alpha > self.beta, self.trials, 0)
        return jnp.where((self.alpha <= 1) | (self.beta <= 1), end, jnp.minimum(interior, self.trials))


class DirichletMultinomial(Distribution):
    """The counts in k categories from `trials` trials whose common probabilities are `Dirichlet(concentration)`."""

    trials: Leaf = field(COUNT)
    concentration: Leaf = field(POSITIVE, "k")

    _event_axes = 1

    @pointwise
    def log_prob(self, x: Input) -> Array:
        """The log probability of counts `x` (..., k). It is −inf unless they are whole and sum to `trials`."""
        check_categories(x, self.concentration)
        # Totals too large for the dtype to hold exactly can only be compared to within their rounding.
        slack = jnp.where(self.trials * epsilon(x) < 2, 0, 4 * epsilon(x) * self.trials)
        possible = _is_count(x).all(-1) & (jnp.abs(x.sum(-1) - self.trials) <= slack)
        log_prob = log_dirichlet_multinomial(jnp.where(_is_count(x), x, 0), self.trials, self.concentration)
        return spoil(jnp.where(possible, log_prob, -jnp.inf), ~jnp.isnan(self.trials) & ~jnp.isnan(x).any(-1))

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Draws of shape `shape + batch_shape + (k,)`."""
        first, second = jax.random.split(key)
        return draws.multinomial(second, self.trials, Dirichlet._make(self.concentration).sample(first, shape))

    @property
    @formula
    def mean(self) -> Array:
        """trials · α / Σα."""
        return self.trials[..., None] * Dirichlet._make(self.concentration).mean

    @property
    @formula
    def variance(self) -> Array:
        """The Dirichlet's variance times trials · (trials + Σα)."""
        growth = self.trials * (self.trials + self.concentration.sum(-1))
        return Dirichlet._make(self.concentration).variance * growth[..., None]

    @property
    @formula
    def mode(self) -> Array:
        """A most probable vector of counts.

        One more count in a category multiplies the probability by 1 + (α − 1) / (count + 1), so the trials are shared
        out as seats are by D'Hondt's rule, with α − 1 votes. If no α exceeds 1, the largest takes them all.
        """
        alpha, trials = lax.stop_gradient((self.concentration, self.trials[..., None]))
        categories = jnp.arange(alpha.shape[-1])
        is_best = lambda scores: categories == scores.argmax(-1, keepdims=True)
        votes = jnp.where((alpha <= 1).all(-1, keepdims=True), is_best(alpha), jnp.maximum(alpha - 1, 0))

        def seat_one(_: int, counts: Array) -> Array:
            return jnp.where(
                is_best(votes / (counts + 1)) & (counts.sum(-1, keepdims=True) < trials), counts + 1, counts
            )

        # Quotas are shaved so that rounding cannot overfill them, which leaves a few more seats than categories.
        quotas = jnp.floor(trials * (1 - 2 * epsilon(alpha)) * (votes / votes.sum(-1, keepdims=True)))
        return lax.fori_loop(0, len(categories) + 8, seat_one, quotas)
