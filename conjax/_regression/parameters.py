"""The distribution of a regression's coefficients, intercept and noise."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from conjax._numerics import linalg
from conjax._numerics.design import coefficients
from conjax._numerics.elementary import LOG_2PI


def marginals(family: Any) -> tuple[Any, ...]:
    intercept = None
    if family.fit_intercept:
        mean, whitened = family._whiten(jnp.zeros_like(family._centre)[..., None, :])
        intercept = family._scalar(mean[..., 0, :], (whitened**2).sum((-2, -1)))
    loc = coefficients(*family._block())
    return family._vector(loc, family._covariance_root(), upper=True), intercept, *family._noise_marginal()


def _split(family: Any, everything: Array) -> tuple[Array, Array | None]:
    """The coefficients and intercept, from those of the centred columns."""
    w = everything[..., int(family.fit_intercept) :, :]
    w = w if family._included is None else jnp.where(family._included[..., None] > 0, w, 0)
    if not family.fit_intercept:
        return family._outputs(w), None
    intercept = family._target_centre + everything[..., 0, :] - linalg.matvec(w.mT, family._centre)
    return family._outputs(w), family._outputs(intercept)


def sample(family: Any, key: Array, shape: tuple[int, ...]) -> tuple[Any, ...]:
    first, second = jax.random.split(key)
    noise_root, noise = family._sample_noise(first, shape)
    draws = jax.random.normal(second, shape + family.projection.shape, family.root.dtype)
    return *_split(family, coefficients(family.root, family.projection + linalg.matmul(draws, noise_root.mT))), *noise


def mode(family: Any) -> tuple[Any, ...]:
    return *_split(family, coefficients(family.root, family.projection)), *family._noise_mode()


def log_prob(family: Any, parameters: Any) -> Array:
    if (parameters.intercept is None) == family.fit_intercept:
        raise ValueError("`parameters.intercept` must be given if there is an intercept, and `None` if not.")
    w, root = (
        parameters.coefficients if family._has_outputs else parameters.coefficients[..., None],
        jnp.triu(family.root),
    )
    if w.shape[-2:] != (wanted := family._block()[1].shape[-2:]):
        wanted, given = wanted[: 1 + family._has_outputs], parameters.coefficients.shape
        raise ValueError(f"`parameters.coefficients` must end in the shape {wanted}, but has shape {given}.")
    outside = False if family._included is None else ((family._included[..., None] <= 0) & (w != 0)).any((-2, -1))
    misfit = linalg.matmul(root[..., int(family.fit_intercept) :], w) - family.projection
    if family.fit_intercept:
        intercept = parameters.intercept if family._has_outputs else parameters.intercept[..., None]
        misfit += (
            root[..., :1] * (intercept - family._target_centre + linalg.matvec(w.mT, family._centre))[..., None, :]
        )
    noise_root, log_noise = family._noise_log_prob(*parameters[2:])
    squares = (linalg.solve(noise_root, misfit.mT) ** 2).sum((-2, -1))
    k, free = w.shape[-1], family._free()
    normal = k * linalg.log_determinant(root) - free * (k * LOG_2PI + linalg.log_determinant(noise_root)) - squares
    return jnp.where(outside | (log_noise == -jnp.inf), -jnp.inf, log_noise + normal / 2)
