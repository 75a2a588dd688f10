"""From a mean and a covariance or precision to the triangular factor that a regression family stores."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.checks import checked, require, spoil_events
from conjax._core.domains import DEFINITE, REAL
from conjax._core.inputs import Input, as_array, as_field, promote, weaken
from conjax._core.tree import broadcast_batches, constants_folded
from conjax._numerics import linalg


def blank(cls: Any, root: Array, projection: Array, fit_intercept: bool, **fields: Any) -> Any:
    """A prior that has seen no data, from the factor of its coefficients."""
    if fit_intercept:
        fields |= {"_centre": jnp.zeros_like(root, shape=root.shape[-1:])}
        fields |= {"_target_centre": jnp.zeros_like(root, shape=projection.shape[-1:])}
        root = jnp.pad(root, [(0, 0)] * (root.ndim - 2) + [(1, 0), (1, 0)])
        projection = jnp.pad(projection, [(0, 0)] * (projection.ndim - 2) + [(1, 0), (0, 0)])
    return cls._make(root, projection, **fields, _updated=jnp.zeros_like(root, shape=()))


def build(cls: Any, loc: Input, name: str, matrix: Input, fit_intercept: bool, **noise: Input) -> Any:
    if not isinstance(fit_intercept, bool):
        raise TypeError(f"`fit_intercept` must be True or False, but is {fit_intercept!r}.")
    arrays = {key: as_field(key, value) for key, value in ({"loc": loc, name: matrix} | noise).items()}
    with constants_folded(arrays):
        return _build(arrays, cls, name, fit_intercept)


def _build_checked(arrays: dict[str, Array], cls: Any, name: str, fit_intercept: bool) -> Any:
    arrays = promote(arrays)
    weak = all(array.weak_type for array in arrays.values())
    root, projection = _factor(cls, arrays.pop("loc"), name, arrays.pop(name))
    family = blank(cls, root, projection, fit_intercept, **arrays)._checked()
    return jax.tree.map(weaken, family) if weak else family


_build = checked(_build_checked, static=3)


def _factor(cls: Any, loc: Array, name: str, matrix: Array) -> tuple[Array, Array]:
    axes = 1 + cls._has_outputs
    if loc.ndim < axes or matrix.shape[-2:] != (loc.shape[-axes],) * 2:
        raise ValueError(
            f"`loc` must have shape (..., p{', k' * cls._has_outputs}) and `{name}` (..., p, p), but they have "
            f"{loc.shape} and {matrix.shape}. For independent coefficients, write `variance * jnp.eye(p)`."
        )
    broadcast_batches({"loc": loc.shape[:-axes], name: matrix.shape[:-2]})
    require(REAL.contains(loc), "`loc` must be finite, but holds {}.", loc)
    is_precision = name.startswith("precision")
    # A coefficient with zero precision or infinite variance, and no correlations, is flat.
    flat = linalg.diagonal(matrix) == (0 if is_precision else jnp.inf)
    off_diagonal = (flat[..., None] | flat[..., None, :]) & (linalg.identity_like(matrix) == 0)
    finite = jnp.where(flat[..., None] & (linalg.identity_like(matrix) == 1), 1, matrix)
    ok = DEFINITE.contains(finite) & ~(off_diagonal & (matrix != 0)).any((-2, -1))
    ok = require(ok, f"`{name}` must be {DEFINITE.description}. No jitter is added: mend it first.")
    root = (linalg.cholesky(finite) if is_precision else linalg.cholesky_of_inverse(finite)).mT
    root = spoil_events(jnp.where(flat[..., None], 0, root), ok, 2)
    return root, linalg.matmul(root, loc if cls._has_outputs else loc[..., None])


def replace(cls: Any, fields: dict[str, Any]) -> Any:
    """A family from its stored fields, with the coefficients' distribution changed if that is named too."""
    names = {"loc", cls._covariance_name, cls._precision_name}
    if "root" not in fields:
        raise TypeError(f"Build a {cls.__name__} with `from_covariance`, `from_precision` or `reference`.")
    if unknown := fields.keys() - names - cls._specs.keys():
        raise TypeError(f"{cls.__name__} has no field `{min(unknown)}` to replace.")
    arrays = {name: as_array(name, value) for name, value in fields.items() if value is not None}
    with constants_folded(arrays):
        return _replace(arrays, cls)


def _replace_checked(arrays: dict[str, Array], cls: Any) -> Any:
    arrays = promote(arrays)
    loc = arrays.pop("loc", None)
    given = {name: arrays.pop(name) for name in list(arrays) if name not in cls._specs}
    family = cls._make(**arrays)
    if loc is not None or given:
        loc = family._loc() if loc is None else loc
        root = family._block()[0]
        if loc.shape[-1 - cls._has_outputs :][:1] != root.shape[-1:]:
            raise ValueError(f"`loc` must have {root.shape[-1]} coefficients, but has shape {loc.shape}.")
        if len(given) > 1 or family._included is not None:
            raise ValueError(
                "Replace the covariance or the precision, not both; and neither, nor `loc`, after `include=`."
            )
        if given:
            root, projection = _factor(cls, loc, *given.popitem())
        else:
            projection = linalg.matmul(root, loc if cls._has_outputs else loc[..., None])
        if family.fit_intercept:
            root = _under(family.root[..., :1, :], jnp.pad(root, [(0, 0)] * (root.ndim - 1) + [(1, 0)]))
            projection = _under(family.projection[..., :1, :], projection)
        family = family._with(root=root, projection=projection)
    return family._checked()


_replace = checked(_replace_checked, static=1)


def _under(first_row: Array, rest: Array) -> Array:
    batch = jnp.broadcast_shapes(first_row.shape[:-2], rest.shape[:-2])
    return jnp.concatenate([jnp.broadcast_to(a, batch + a.shape[-2:]) for a in (first_row, rest)], -2)
