"""Public methods made from formulas."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from conjax._core.checks import checked
from conjax._core.inputs import as_array, promote
from conjax._core.tree import Tree, constants_folded

F = TypeVar("F", bound=Callable[..., Any])


def method(function: F, *, static: tuple[str, ...] = (), validate: Callable[[Any], Any] | None = None) -> F:
    """Make a public method of a formula: convert its arguments, promote them, validate `self`, and compile.

    Arguments named in `static` must be hashable, and one named `key` is left as it is.
    """
    signature = inspect.signature(function)
    names = list(signature.parameters)[1:]

    def body(self: Any, arrays: dict[str, Any], keys: dict[str, Any], fixed: tuple[tuple[str, Any], ...]) -> Any:
        self, arrays = promote((self, arrays))
        try:
            return function(validate(self) if validate else self._validated(), **arrays, **keys, **dict(fixed))
        except (TypeError, ValueError) as error:
            if "broadcast" not in str(error) or "`" in str(error):
                raise
            shapes = ", ".join(f"`{name}` {jax.tree.map(jnp.shape, array)}" for name, array in arrays.items())
            raise ValueError(f"The shapes of {shapes} do not fit a batch of shape {self.batch_shape}.") from error

    body.__name__ = function.__name__
    compiled = checked(body, static=1)
    defaults = {n: p.default for n, p in signature.parameters.items() if p.default is not p.empty}

    @functools.wraps(function)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(names):
            signature.bind(self, *args, **kwargs)
        given = defaults | dict(zip(names, args, strict=False)) | kwargs
        fixed = tuple((name, _hashable(given.pop(name))) for name in static)
        keys = {"key": given.pop("key")} if "key" in given else {}
        return compiled(self, {name: _convert(name, v) for name, v in given.items()}, keys, fixed)

    return cast(F, call)


def formula_of(function: F) -> F:
    """`method`, for a function without a `self`, such as another way to construct a class."""
    signature, compiled = inspect.signature(function), checked(lambda arrays: function(**promote(arrays)))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays = {name: _convert(name, value) for name, value in signature.bind(*args, **kwargs).arguments.items()}
        with constants_folded(arrays):
            return compiled(arrays)

    return cast(F, call)


def _hashable(value: Any) -> Any:
    """Indices or a shape as Python integers. Booleans and floats would hash like them, so are refused."""
    value = value.tolist() if hasattr(value, "tolist") else value
    value = tuple(value) if isinstance(value, list | range) else value
    if any(isinstance(item, bool | float | slice) for item in (value if isinstance(value, tuple) else (value,))):
        raise TypeError(f"`indices` and `shape` must be integers, but one is {value}.")
    return value


def _convert(name: str, value: Any) -> Any:
    if value is None or isinstance(value, Tree):
        return value
    if hasattr(value, "_fields"):
        return type(value)(*(_convert(inner, v) for inner, v in zip(value._fields, value, strict=True)))
    return as_array(name, value)
