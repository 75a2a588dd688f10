"""What all distributions share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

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


sampler = functools.partial(formula, static=("shape",))


def as_shape(shape: Shape) -> tuple[int, ...]:
    return shape if isinstance(shape, tuple) else (shape,)


class Distribution(Tree):
    """A batch of probability distributions. Arguments broadcast against the batch as NumPy would."""

    @property
    def variance(self) -> Array:
        """The variance of each element."""
        raise NotImplementedError

    @property
    def stddev(self) -> Array:
        """The standard deviation of each element."""
        return jnp.sqrt(self.variance)
