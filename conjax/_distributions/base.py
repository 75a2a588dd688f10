"""What all distributions share."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

import jax.numpy as jnp
from jax import Array

from conjax._core.blocks import in_blocks
from conjax._core.checks import quietly
from conjax._core.methods import method
from conjax._core.tree import Tree

F = TypeVar("F", bound=Callable[..., Any])
Shape = int | tuple[int, ...]


def _validated_quietly(distribution: Tree) -> Tree:
    """A NaN member, such as a predictive that is still improper, gives NaN and raises nothing."""
    with quietly():
        return distribution._validated()


def formula(function: F, static: tuple[str, ...] = ()) -> F:
    """`method`, for a distribution."""
    return method(function, static=static, validate=_validated_quietly)


def pointwise(function: F) -> F:
    """`formula`, for a costly function of each member and one argument. A large batch goes in blocks."""

    @functools.wraps(function)
    def blocked(self: Any, **argument: Array) -> Any:
        (value,) = argument.values()
        if value.ndim < self._event_axes:
            return function(self, value)  # for its error
        valid = lambda self, value: function(_validated_quietly(self), value)
        return in_blocks(valid, self, value, scratch=self._scratch, axes=(None, self._event_axes))

    return method(cast(F, blocked), validate=lambda self: self)


sampler = functools.partial(formula, static=("shape",))


def as_shape(shape: Shape) -> tuple[int, ...]:
    return shape if isinstance(shape, tuple) else (shape,)


class Distribution(Tree):
    """A batch of probability distributions. Arguments broadcast against the batch as NumPy would."""

    _event_axes: ClassVar[int] = 0
    _scratch: ClassVar[float] = 4  # see `batch_kernel`

    @property
    def variance(self) -> Array:
        """The variance of each element."""
        raise NotImplementedError

    @property
    def stddev(self) -> Array:
        """The standard deviation of each element."""
        return jnp.sqrt(self.variance)
