"""Derivatives of a least-squares factor, however its value was found.

The derivative of QR breaks down when the rows are rank deficient or have weight 0. This one goes through the scatter
of the rows and inverts only the final factor. Where that has dead rows, they carry the derivative as if they were
`revived`, which differs from the truth by a constant, so a later update still sees all of it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics import linalg
from conjax._numerics.design import Design, coefficients, revived
from conjax._numerics.transforms import is_zero, like, mapped_with

Solution = tuple[Array, Array, Array]


def differentiable(root: Array, projection: Array, residual: Array, *designs: Design) -> Solution:
    """R, Z and E, with the derivatives of the problem made of these rows and any constant others."""
    return _attach(lax.stop_gradient((root, projection, residual)), designs)


@jax.custom_jvp
def _attach(solution: Solution, designs: tuple[Design, ...]) -> Solution:
    projection, residual = mapped_with((solution, designs), solution[1:])  # R does not depend on the targets
    return solution[0], projection, residual


def _attach_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Solution, Solution]:
    root, projection, _ = solution = _attach(*primals)
    lower, w = revived(root).mT, coefficients(root, projection)
    terms = [
        t for design, change in zip(primals[1], tangents[1], strict=True) for t in _terms(lower, w, design, change)
    ]
    xx, xe, ee = (sum((term[i] for term in terms), jnp.zeros_like(part)) for i, part in enumerate(solution))
    half = linalg.lower_half(xx).mT
    change = linalg.matmul(half, lower.mT), linalg.matmul(half, projection) + xe, ee
    return solution, like(change, jax.tree.map(jax.typeof, solution))


_attach.defjvp(_attach_jvp, symbolic_zeros=True)


def _terms(lower: Array, w: Array, design: Design, change: Design) -> list[Solution]:
    """The changes in XᵀWX, XᵀWe and eᵀWe at fixed coefficients, with X whitened by the factor."""
    over, terms = design.over, []
    residuals = lambda x, y: y - linalg.gram(over.spread(w, 2), x)
    moving = [
        n for n in ("features", "targets", "lead") if getattr(design, n) is not None and not is_zero(getattr(change, n))
    ]
    x, y = design.columns()
    e = residuals(x, y)
    if moving:
        columns = lambda *arrays: design._replace(**dict(zip(moving, arrays, strict=True))).columns()
        values, changes = ([getattr(source, name) for name in moving] for source in (design, change))
        # With a dx for each product, their cotangents meet in the layout of the features, which saves a transpose.
        (dx, dy), (dx_again, _) = (jax.jvp(columns, values, changes)[1] for _ in range(2))
        dx_x, dx_e, x_dy, e_dy = design.products((dx, x), (dx_again, e), (x, dy), (e, dy))
        x_de, e_de = x_dy - linalg.matmul(dx_x.mT, w), e_dy - linalg.matmul(dx_e.mT, w)
        terms.append((linalg.whiten(lower, dx_x + dx_x.mT), linalg.solve(lower, x_de + dx_e), e_de + e_de.mT))
    if design.weights is not None and not is_zero(change.weights):
        white = linalg.solve(over.spread(lower, 2), x)  # first, as the product would square the condition number
        xx, xe, ee = design._replace(weights=change.weights).products((white, white), (white, e), (e, e))
        terms.append((xx, xe, ee))
    return terms
