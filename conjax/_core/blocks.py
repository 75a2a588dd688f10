"""Formulas over a large batch, worked out a block of members at a time."""

from collections.abc import Callable
from typing import Any

import jax

from conjax._core.checks import is_explaining, quietly
from conjax._core.tree import Tree
from conjax._numerics.kernels import batch_kernel, on_one_cpu, together
from conjax._numerics.transforms import unless_differentiated


def in_blocks(formula: Callable[..., Any], *args: Any, scratch: float, axes: tuple[Any, ...] | None = None) -> Any:
    """`formula(*args)`, for a formula that treats each member alone and gives results with the whole batch shape.

    `scratch` is as for `batch_kernel`. Trees know their event axes, and other arrays have those in `axes`, or none.
    """
    if is_explaining() or not on_one_cpu():
        return formula(*args)

    def quiet(*args: Any) -> Any:
        with quietly():
            return formula(*args)

    def event_axes(argument: Any, given: Any) -> Any:
        if isinstance(argument, Tree):
            return jax.tree.unflatten(jax.tree.structure(argument), [len(event) for *_, event in argument._items()])
        return jax.tree.map(lambda _: 0, argument) if given is None else given

    kernel = batch_kernel(*map(event_axes, args, axes or [None] * len(args)), scratch=scratch)
    is_tree = lambda node: isinstance(node, Tree)
    joined = lambda *args: jax.tree.map(together, quiet(*args), is_leaf=is_tree)
    return unless_differentiated(kernel(joined), quiet)(*args)
