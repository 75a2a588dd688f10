"""Log densities in saddle-point form, whose terms are no larger than their sum however large the shapes are."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics.elementary import LOG_2PI, divide, log, log1p, log1pmx, log1pmx_series, total
from conjax._numerics.gamma import log_gamma_mixture, log_poisson_peak, rising, stirling_error
from conjax._numerics.kernels import elementwise
from conjax._numerics.transforms import with_derivative_of


def _log_ratio(a: Array, m: Array, excess: Array) -> Array:
    """ln(m / a), for m = a + excess."""
    near, quotient = jnp.abs(excess) <= a / 2, divide(m, a)
    in_range = (quotient > 0) & (quotient < jnp.inf)
    far = log(jnp.where(in_range, quotient, m)) - log(jnp.where(in_range, 1, a))
    return jnp.where(near, log1p(divide(jnp.where(near, excess, 0), a)), far)


@jax.custom_jvp
def deviance(a: Array, m: Array, excess: Array) -> Array:
    """m − a − a ln(m / a). The caller supplies `excess` = m − a, which it may know more exactly."""
    return jnp.where(jnp.abs(excess) <= a / 2, -a * log1pmx_series(excess / a), excess - a * _log_ratio(a, m, excess))


@deviance.defjvp
def _deviance_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (_, m, excess), (da, dm, _) = primals, tangents
    return deviance(*primals), divide(excess, m) * dm - _log_ratio(*primals) * da


def log_gamma_kernel(a: Array, x: Array) -> Array:
    """ln(xᵃ e⁻ˣ / Γ(a)), the log density of the logarithm of a gamma variable."""
    return (log(a) - LOG_2PI) / 2 - stirling_error(a) - deviance(a, x, x - a)


def log_beta_kernel(a: Array, b: Array, x: Array, y: Array) -> Array:
    """ln(xᵃ yᵇ / B(a, b)) for x + y = 1, the log density of the logit of a beta variable."""
    n, excess = a + b, b * x - a * y
    peak = (log(a * divide(b, n)) - LOG_2PI) / 2 + stirling_error(n) - stirling_error(a) - stirling_error(b)
    unit = lax.stop_gradient(jnp.minimum(n, 1))  # the deviance is homogeneous, and n · x could underflow
    a, b, n, excess = a / unit, b / unit, n / unit, excess / unit
    return peak - unit * (deviance(a, n * x, excess) + deviance(b, n * y, -excess))


def _log_density_at_zero(a: Array, factor: Array) -> Array:
    """The limit at 0 of a log density that behaves as xᵃ⁻¹, and as `factor` if a is 1."""
    return log(factor) + jnp.where(a == 1, 0, jnp.where(a < 1, jnp.inf, -jnp.inf))


def log_gamma_density(a: Array, rate: Array, x: Array) -> Array:
    """The log density of Gamma(a, rate) at any x."""
    outside = (x <= 0) | (rate * x == jnp.inf)
    at = jnp.where(outside, 1, x)
    underflows = rate * at == 0
    scaled = jnp.where(underflows, 1, rate * at)
    # At small shapes the plain formula has nothing to cancel, and its slope near 0 is exact.
    plain = (a - 1) * jnp.where(underflows, log(rate) + log(at), log(scaled)) + log(rate) - rate * at - lax.lgamma(a)
    inside = jnp.where((a < 4) | underflows, plain, log_gamma_kernel(a, scaled) - log(at))
    return jnp.where(outside, jnp.where(x == 0, _log_density_at_zero(a, rate), -jnp.inf), inside)


def log_beta_density(a: Array, b: Array, x: Array) -> Array:
    """The log density of Beta(a, b) at any x."""
    outside = (x <= 0) | (x >= 1)
    at = jnp.where(outside, 0.5, x)
    edge = jnp.where(x == 0, _log_density_at_zero(a, b), jnp.where(x == 1, _log_density_at_zero(b, a), -jnp.inf))
    return jnp.where(outside, edge, log_beta_kernel(a, b, at, 1 - at) - log(at) - log1p(-at))


@with_derivative_of(lambda count, a, b: log_gamma_mixture(a, b, lax.stop_gradient(count), jnp.ones_like(b)))
def log_negative_binomial(count: Array, alpha: Array, beta: Array) -> Array:
    """The log probability of a count ≥ 0 from a Poisson whose mean is Gamma(α, β).

    At the posterior mean of that Poisson mean, it is a peak less the deviances of the count and of the prior.
    """
    k, keep = jnp.where(count == 0, 1, count), 1 / (1 + beta)
    mean, excess = (alpha + k) * keep, alpha * keep - k * (beta * keep)
    fit = k * log1pmx(excess / k, mean / k) + alpha * log1pmx(-excess / alpha, (1 + k / alpha) * (beta * keep))
    return jnp.where(count == 0, -alpha * log1p(1 / beta), log_poisson_peak(k) + rising(alpha, k) + fit)


def log_dirichlet_multinomial(counts: Array, trials: Array, concentration: Array) -> Array:
    """The log probability of counts (..., k) that sum to `trials`: negative binomials, given their total.

    Any common rate will do. This one puts the total at its mean, so that nothing large is subtracted.
    """
    strength = total(concentration)
    rate = lax.stop_gradient(strength / jnp.maximum(trials, 0.5))
    parts = total(elementwise(log_negative_binomial, counts, concentration, rate[..., None]))
    return jnp.where(trials == 0, 0 * strength, parts - log_negative_binomial(trials, strength, rate))


def log_beta_binomial(count: Array, trials: Array, a: Array, b: Array) -> Array:
    """`log_dirichlet_multinomial` for two categories."""
    rate = lax.stop_gradient((a + b) / jnp.maximum(trials, 0.5))
    parts = log_negative_binomial(count, a, rate) + log_negative_binomial(trials - count, b, rate)
    return jnp.where(trials == 0, 0 * rate, parts - log_negative_binomial(trials, a + b, rate))
