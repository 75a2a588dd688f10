"""Users' functions as programs with explicit inputs."""

from collections.abc import Callable
from typing import Any

import jax


class Traced:
    """A function traced afresh on each call, with the arrays that it closes over as `constants`.

    Keying a compiled fit on the function alone would go on using the old value of an array that has since been
    rebound, and could not differentiate one. Two are equal if they are the same function and did the same thing.
    """

    def __init__(self, function: Callable[[Any], Any], example: Any) -> None:
        closed, result = jax.make_jaxpr(lambda argument: function(argument), return_shape=True)(example)
        self._jaxpr = closed.jaxpr
        self._structure: Any = jax.tree.structure(result)
        self._key = function, str(closed.jaxpr), self._structure
        self._constants = closed.consts

    def release_constants(self) -> list[Any]:
        """Hand the constants over, so that a cached program does not keep them alive."""
        return vars(self).pop("_constants")

    def __call__(self, constants: list[Any], argument: Any) -> Any:
        leaves = (a.astype(v.aval.dtype) for a, v in zip(jax.tree.leaves(argument), self._jaxpr.invars, strict=True))
        return self._structure.unflatten(jax.core.eval_jaxpr(self._jaxpr, constants, *leaves))

    def __hash__(self) -> int:
        return hash(self._key[1:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self._key[0] is other._key[0] and self._key[1:] == other._key[1:]
