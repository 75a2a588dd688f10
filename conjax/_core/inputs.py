"""From data as people hold it to arrays that JAX takes."""

import contextlib
import numbers
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")

Input = Any
"""A number, a list, a NumPy or JAX array, or a pandas or polars column or frame."""


def _unbox(name: str, objects: np.ndarray) -> np.ndarray:
    """Floats from an array of Python objects, with NaN for the missing ones."""
    for kind in set(map(type, objects.flat)):
        if kind.__name__ == "NAType":  # pandas' missing value, without importing pandas
            objects = np.array([None if type(item) is kind else item for item in objects.flat], object).reshape(
                objects.shape
            )
        elif issubclass(kind, complex) or not issubclass(kind, numbers.Number | np.bool_ | type(None)):
            raise _not_numeric(name, next(item for item in objects.flat if type(item) is kind))
    return objects.astype(float)


def _not_numeric(name: str, example: object) -> TypeError:
    if isinstance(example, str | bytes):
        return TypeError(
            f"`{name}` must hold numbers, but holds the text {str(example)!r}. Turn labels into integer codes with "
            "`pandas.factorize`, and numbers stored as text into numbers with `pandas.to_numeric`."
        )
    return TypeError(f"`{name}` must hold real numbers, but holds a {type(example).__name__}. Convert it first.")


def as_numbers(name: str, value: Input) -> Any:
    """A JAX array, NumPy array or Python float, in its own dtype. Missing and masked entries become NaN."""
    if isinstance(value, jax.Array):
        array: Any = value
    elif type(value) in (float, int, bool):
        return float(value)
    elif value is None:
        raise _not_numeric(name, value)
    elif isinstance(value, list | tuple) and _holds_tracer(value):
        array = jnp.asarray(value)
    else:
        try:
            array = np.asarray(_unmasked(value))
        except ValueError as error:
            raise ValueError(
                f"`{name}` has rows of different lengths. Join them and pass `groups=`, or pad them and pass `where=`."
            ) from error
        if array.dtype.kind == "O":
            array = _unbox(name, array)
    if array.dtype.kind not in "fiub" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise _not_numeric(name, array.ravel()[0] if array.size else array.dtype)
    if isinstance(array, np.ndarray):
        array = array.astype(float) if array.dtype.itemsize > 8 else array
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return array


def _holds_tracer(items: list | tuple) -> bool:
    kinds = set(map(type, items))
    nested = (item for item in items if isinstance(item, list | tuple)) if kinds & {list, tuple} else ()
    return any(issubclass(kind, jax.core.Tracer) for kind in kinds) or any(map(_holds_tracer, nested))


def _unmasked(value: Input) -> Input:
    """Masked entries as NaN, at any depth of lists."""
    if isinstance(value, list | tuple) and any(
        issubclass(k, list | tuple | np.ma.MaskedArray) for k in set(map(type, value))
    ):
        return [_unmasked(item) for item in value]
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "fiubO":
        return np.where(value.mask, np.nan, value.data) if value.mask.any() else value.data
    return value


def as_array(name: str, value: Input) -> Any:
    """`as_numbers`, made safe to hand to `jit`, which would wrap 64-bit integers around when x64 is off."""
    array = as_numbers(name, value)
    if isinstance(array, np.ndarray) and array.dtype.itemsize > 4 and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        with np.errstate(over="ignore"):
            return array.astype(np.float32)
    return array


def as_field(name: str, value: Input) -> Any:
    """`as_array`, with booleans and lists of Python numbers as weakly typed as one number is."""
    array = as_array(name, value)
    listed = isinstance(value, list | tuple) and all(
        type(leaf) in (float, int, bool) for leaf in jax.tree.leaves(value)
    )
    if listed or jnp.issubdtype(jnp.result_type(array), bool):
        with jax.ensure_compile_time_eval():
            return weaken(array)
    return array


def weaken(array: Any) -> Any:
    """The array in the default float dtype, weakly typed like a Python number. An indexed update keeps that type."""
    return jnp.full(array.shape, 0.0).at[...].set(jnp.asarray(array, float))


def as_data(name: str, value: Input, event_axes: int = 0, keep: Any = None) -> Any:
    """`as_array`, refusing data whose spread float32 would round away. `keep` marks the rows that count."""
    wide = as_numbers(name, value)
    if isinstance(wide, float | jax.core.Tracer) or not wide.size or wide.ndim < event_axes or wide.dtype.itemsize < 4:
        return as_array(name, wide)
    if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        # Beside a float32 prior or weights, JAX would compute large integers in float32.
        return wide.astype(float) if wide.dtype.kind in "iu" and np.abs(np.asarray(wide)).max() > 2**24 else wide
    if wide.dtype != np.float32:
        _refuse_rounding(name, np.asarray(wide), event_axes, None if isinstance(keep, jax.core.Tracer) else keep)
    return as_array(name, wide)


def _refuse_rounding(name: str, wide: np.ndarray, event_axes: int, keep: Any) -> None:
    if keep is not None:
        with contextlib.suppress(ValueError):  # shapes that do not match get their own message later
            wide = np.where(np.reshape(keep, np.shape(keep) + (1,) * event_axes), wide, np.nan)
    columns = wide.reshape(-1, wide.shape[-1] if event_axes else 1)
    with np.errstate(all="ignore"):
        # The range of a sample of rows bounds the standard deviation from below, which clears most data cheaply.
        sample = columns[:: 1 + len(columns) // 256].astype(float)
        spread = (np.fmax.reduce(sample) - np.fmin.reduce(sample)) / np.sqrt(2 * len(columns))
        largest = max(float(np.fmax.reduce(columns, None)), -float(np.fmin.reduce(columns, None)))
        for j in np.flatnonzero(~(largest * 2.0**-24 <= 0.01 * spread) | (not 1e-30 < largest < 1e30)):
            column = columns[np.isfinite(columns[:, j]), j].astype(float)
            if column.size and np.ptp(column) > 8 * np.spacing(np.abs(column).max()):
                error, deviation = np.abs(column - column.astype(np.float32)).max(), column.std()
                if error > 0.01 * deviation:
                    raise ValueError(
                        f"float32 would round {f'column {j} of ' if event_axes else ''}`{name}` by {error:.3g}, over "
                        f"1% of its standard deviation of {deviation:.3g}. Subtract an offset such as "
                        f"{column[0]:.9g} first, or set `jax.config.update('jax_enable_x64', True)`."
                    )


def as_mask(name: str, value: Input) -> Any:
    """Booleans. Concrete zeros and ones pass too."""
    mask = as_numbers(name, value)
    if jnp.issubdtype(jnp.result_type(mask), bool):
        return mask
    if isinstance(mask, jax.core.Tracer) or not np.isin(mask, (0, 1)).all():
        raise TypeError(f"`{name}` must hold True or False, with nothing missing. Pass a comparison, or use `weights`.")
    return np.asarray(mask, bool)


def as_group_ids(value: Input, keep: Any = None) -> Any:
    """One integer per row. Concrete whole floats pass too, and anything in rows that `keep` drops."""
    ids = as_numbers("groups", value)
    if np.ndim(ids) != 1:
        raise ValueError(f"`groups` must have one id per row, shape (n,), but has shape {np.shape(ids)}.")
    if isinstance(ids, jax.core.Tracer):
        if ids.dtype.kind == "f":
            raise TypeError(f"`groups` must hold integers, but has dtype {ids.dtype}. Cast it with `astype(int)`.")
        return ids
    if ids.dtype.kind not in "iub" or (ids.dtype.itemsize > 4 and isinstance(ids, np.ndarray)):
        with np.errstate(invalid="ignore"):
            narrow = np.asarray(ids).astype(np.int32)
        if np.array_equal(narrow, ids):
            return narrow
        stray = narrow != ids
        if keep is None or (not isinstance(keep, jax.core.Tracer) and (stray & keep).any()):
            raise ValueError(
                f"`groups` must hold ids 0, 1, 2, ..., but holds {np.asarray(ids)[stray][0]}. Number the "
                "groups with `pandas.factorize`, and leave rows without a group out with `where=`."
            )
        return np.where(stray, -1, narrow)
    return ids


def float_dtype(tree: Any) -> np.dtype:
    """The dtype to compute in: JAX's promotion of the leaves, and at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(0.0, *jax.tree.leaves(tree)), jnp.float32)


def promote(tree: T) -> T:
    """Cast all leaves to their common float dtype. Python numbers alone stay weakly typed."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    if all(leaf.weak_type and leaf.dtype.kind == "f" for leaf in leaves):
        return jax.tree.map(jnp.asarray, tree)
    return cast_to(tree, float_dtype(tree))


def cast_to(tree: T, dtype: Any) -> T:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(dtype), tree)
