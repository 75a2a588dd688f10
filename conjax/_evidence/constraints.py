"""A prior's tunable fields, and unconstrained arrays that stand for them."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from conjax._core.checks import checked, require
from conjax._core.inputs import as_array, promote
from conjax._core.tree import Spec, Tree
from conjax._families.model import Model

Prior = TypeVar("Prior", bound=Model)


def specs_of(prior: Any) -> dict[str, Spec]:
    """The tunable arrays. Those of a nested `InverseGamma` are `noise_variance.alpha` and `noise_variance.beta`."""
    specs = {}
    for name, spec in prior._tunable().items():
        if isinstance(vars(prior).get(name), Tree):
            specs[f"{name}.alpha"] = spec
            specs[f"{name}.beta"] = spec._replace(per=f"{name}.alpha")
        else:
            specs[name] = spec
    return specs


def tuned_names(prior: Any, tune: str | Iterable[str] | None) -> tuple[str, ...]:
    """The names of the arrays that `tune` stands for, in the order of the fields."""
    if not isinstance(prior, Model):
        raise TypeError(f"`prior` must be a conjax family or structured prior, but is a {type(prior).__name__}.")
    specs, valid = specs_of(prior), prior._tunable()
    if tune is None:
        return tuple(name for name, spec in specs.items() if not spec.known)
    asked = (tune,) if isinstance(tune, str) else tuple(tune)
    if not asked or any(name not in valid and name not in specs for name in asked):
        raise ValueError(
            f"`tune` is {asked}, but the names that this {type(prior).__name__} can tune are {tuple(valid)}."
        )
    if sum(name.startswith(("covariance", "precision")) for name in set(asked)) > 1:
        raise ValueError("`tune` names both the covariance and the precision, which are one field. Name one.")
    return tuple(name for name in specs if name in asked or name.partition(".")[0] in asked)


def value_of(prior: Any, name: str) -> Array:
    outer, _, inner = name.partition(".")
    return getattr(getattr(prior, outer), inner) if inner else getattr(prior, outer)


def with_values(prior: Prior, values: dict[str, Array]) -> Prior:
    fields: dict[str, Any] = {}
    for name, value in values.items():
        outer, _, inner = name.partition(".")
        fields[outer] = fields.get(outer, getattr(prior, outer))._with(**{inner: value}) if inner else value
    return prior._retuned(fields)


def floor_of(prior: Any, spec: Spec) -> int:
    return prior._sizes()[spec.above] - 1 if spec.above else 0


def unconstrain(prior: Model, tune: str | Iterable[str] | None = None) -> dict[str, Array]:
    """The fields named by `tune` as a dict of unconstrained arrays, for a training loop of your own.

    Scales become logarithms, and matrices log-Cholesky factors. `tune` is as for `maximize_evidence`.
    """
    names = tuned_names(prior, tune)
    if "g" in names and vars(prior)["g"] is None:
        raise ValueError("`g` is None, which depends on the data. Give GPrior a number to start from.")
    return _unconstrain(prior, names)


def to_raw(prior: Any, names: tuple[str, ...]) -> dict[str, Array]:
    raw, specs = {}, specs_of(prior)
    for name in names:
        value = specs[name].domain.unconstrain(value_of(prior, name) - floor_of(prior, specs[name]))  # type: ignore[union-attr]
        message = (
            f"`{name}` is improper or on its boundary, so it has no unconstrained value. Start from a proper prior."
        )
        raw[name] = jnp.where(require(jnp.isfinite(value), message), value, jnp.nan).astype(value.dtype)
    return raw


_unconstrain = checked(to_raw, static=1)


def constrain(prior: Prior, raw: dict[str, Any]) -> Prior:
    """`prior` with the fields in `raw` replaced: the inverse of `unconstrain`. Any `raw` of ordinary size is valid."""
    tuned_names(prior, raw)
    return _constrain(prior, {name: as_array(name, value) for name, value in raw.items()})


@checked
def _constrain(prior: Prior, raw: dict[str, Array]) -> Prior:
    (prior, raw), values = promote((prior, raw)), {}
    for name, spec in specs_of(prior).items():
        if name in raw:
            require(jnp.isfinite(raw[name]), f"`raw['{name}']` must be finite, but holds {{}}.", raw[name])
            values[name] = spec.domain.constrain(raw[name])  # type: ignore[union-attr]
            if floor := floor_of(prior, spec):  # stay above it after rounding
                values[name] = jnp.maximum(floor + values[name], floor * (1 + 2 * jnp.finfo(values[name].dtype).eps))
    result = with_values(prior, values)
    _ = result._sizes(), result.batch_shape
    return result
