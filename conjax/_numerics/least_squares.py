"""Adding rows to a least-squares problem that is held as a triangular factor.

Adding rows (X, Y) to ‖R w − Z‖² + E gives the R', Z' and E' of ‖R w − Z‖² + ‖X w − Y‖². Values come from the Gram
matrix where that loses nothing, and from Householder reflections elsewhere. They carry no derivative: see
`least_squares_derivative`.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from conjax._numerics import linalg, twofold
from conjax._numerics.design import Design, Factor, above_rounding, is_dead
from conjax._numerics.elementary import epsilon, is_double
from conjax._numerics.kernels import batch_kernel
from conjax._numerics.products import kernel_inner, weigh
from conjax._numerics.reflections import reflect
from conjax._numerics.transforms import anywhere, like
from conjax._numerics.twofold import Twofold


def absorb(factor: Factor, design: Design, gram: Array | None = None) -> tuple[Factor, Twofold]:
    """The factor with these rows added, and what they add to E. Pass XᵀWX as `gram` if it is at hand."""
    return (_absorb if design.runs is not None else _absorb_batches)(*lax.stop_gradient((factor, design, gram)))


def _absorb(factor: Factor, design: Design, gram: Array | None) -> tuple[Factor, Twofold]:
    if not factor.root.size or (design.runs is None and design.features.shape[-2] <= 2):
        return reflect(factor, design)
    if (
        gram is None
        and factor.root.shape[-1] > max(512, 2 * design.features.shape[-2])
        and _suits_lapack(factor, design)
    ):
        return _by_lapack(factor, design)  # for few rows the Gram matrix saves little, and is rarely accurate
    finish, accurate = _by_gram(factor, design, gram)
    careful = jax.jit(lambda: _by_lapack(factor, design) if _suits_lapack(factor, design) else reflect(factor, design))
    types = careful.eval_shape()
    return lax.cond(anywhere(~accurate), careful, lambda: like(finish(), types))


_absorb_batches = batch_kernel(Factor._make([2] * 4), Design(2, 2, 1, 1, 1, 1, 1, 0, None), 2, scratch=1)(_absorb)


def _by_gram(factor: Factor, design: Design, gram: Array | None) -> tuple[Callable[[], tuple[Factor, Twofold]], Array]:
    """The rest of the solution by the normal equations, and whether each member would be accurate."""
    old_root, old_projection = factor.root, factor.projection

    def products(part: Design) -> list[Array]:
        x, y = part.columns()
        return part.products((x, y), (y, y), *([(x, x)] if gram is None else []), by=kernel_inner)

    xy, yy, *computed = design.summed(products)
    xx = computed[0] if gram is None else gram
    old = _square(old_root)
    scale = linalg.diagonal(xx + old)
    unseen = (scale == 0).astype(scale.dtype)
    lower = linalg.cholesky(xx + old + linalg.diagonal_matrix(unseen))

    # The error grows with the variance inflation factors. The pivots bound them from below, and one solve against
    # irregular signs estimates their mean.
    limit = 1e4 if is_double(scale) else 32.0
    signs = jnp.sign(jnp.sin(1.0 + jnp.arange(scale.shape[-1], dtype=scale.dtype) ** 2))
    probe = linalg.solve_vector(lower, signs * jnp.sqrt(scale))
    accurate = (scale <= limit * linalg.diagonal(lower) ** 2).all(-1) & ((probe**2).sum(-1) <= limit * scale.shape[-1])
    # Rows that are a small step for the factor need its rounding error kept.
    accurate &= (64 * linalg.diagonal(xx) >= scale).any(-1) | (linalg.diagonal(xx) == 0).all(-1)

    def finish() -> tuple[Factor, Twofold]:
        projection = linalg.solve(lower, xy + linalg.gram(old_root, old_projection))
        total = yy + linalg.gram(old_projection, old_projection)
        residual = total - linalg.gram(projection, projection)
        # No rows change nothing, not even by rounding.
        idle = (linalg.diagonal(xx) == 0).all(-1)[..., None, None]
        unless_idle = lambda old, new: jax.tree.map(lambda a, b: jnp.where(idle, a, b), old, new)

        def refine() -> tuple[Array, Twofold]:
            """A close fit cancels in that difference, so form the residuals, and correct the solution with them."""
            w = linalg.solve(lower, projection, transpose=True)

            def products(part: Design) -> tuple[Array, Twofold]:
                x, y = part.columns()
                e = y - linalg.matmul(x.mT, part.over.spread(w, 2)).mT
                return part.products((x, e), by=kernel_inner)[0], part.scatter(e, kernel_inner)

            (xe, ee), e = design.summed(products), old_projection - linalg.matmul(old_root, w)
            step = linalg.solve(lower, xe + linalg.gram(old_root, e))
            squares = ee.plus(_scatter(e)).plus((-linalg.gram(step, step), 0.0))
            return linalg.gram(lower, w) + step, unless_idle(ee, above_rounding(squares, linalg.diagonal(yy)))

        # The evidence multiplies the residual's relative error by the number of rows.
        rows = design.features.shape[-2] * (
            1 if design.runs is None else 1 + len(design.runs.owner) // design.runs.number
        )
        close = linalg.diagonal(total) > max(limit * min(2048 / max(rows, 1), 1), 2) * linalg.diagonal(residual)
        if residual.shape[-1] > 1:
            close |= twofold.is_nearly_singular(residual, linalg.diagonal(total))
        quick = lambda: (projection, Twofold.of(unless_idle(yy, residual)))
        refined, squares = lax.cond(anywhere(close), refine, quick)
        return unless_idle(factor, Factor.of(lower.mT - linalg.diagonal_matrix(unseen), refined)), squares

    return finish, accurate


def _square(root: Array) -> Array:
    """RᵀR. A large R is often the diagonal of a ridge, and the product would then cost more than the rest."""
    if root.shape[-1] < 128:
        return kernel_inner(root.mT, root.mT)
    return lax.cond(anywhere(jnp.triu(root, 1) != 0), lambda: linalg.gram(root, root), lambda: root**2)


def _scatter(rows: Array) -> Twofold:
    """`Design.scatter` for plain rows."""
    return Twofold.of(linalg.gram(rows, rows)) if rows.shape[-1] == 1 else twofold.scatter(rows)


def _suits_lapack(factor: Factor, design: Design) -> bool:
    """Whether this is one large problem, for which blocked reflections are far quicker."""
    x, y = jax.eval_shape(design.columns)
    matrices = all(math.prod(a.shape[:-2]) == 1 for a in (*factor, x, y))
    single = matrices and design.runs is None and math.prod(np.shape(design.weights)[:-1]) == 1
    return single and x.shape[-2] >= 96 and x.shape[-2] <= 32 * x.shape[-1] <= 1024 * x.shape[-2]


def _by_lapack(factor: Factor, design: Design) -> tuple[Factor, Twofold]:
    """One QR decomposition of everything. It cannot tell dead pivots, so if any are in doubt, `reflect` takes over."""
    q, columns = factor.root.shape[-1], jnp.concatenate(design.columns(), -2)
    rows = (columns if design.weights is None else weigh(columns, jnp.sqrt(design.weights))).mT
    whole = jnp.linalg.qr(jnp.concatenate([rows, jnp.concatenate(factor[:2], -1)], -2), mode="r")
    top, rest = whole[..., :q, :] * jnp.sign(linalg.diagonal(whole))[..., :q, None], whole[..., q:, q:]
    clear = linalg.diagonal(top) ** 2 > epsilon(top) * (top[..., :q] ** 2).sum(-2)
    residual = above_rounding(_scatter(rest), (rows[..., q:] ** 2).sum(-2))
    quick, exact = (Factor.of(top[..., :q], top[..., q:]), residual), jax.jit(lambda: reflect(factor, design))
    large_step = (64 * (rows[..., :q] ** 2).sum(-2) >= (factor.root**2).sum(-2)).any()
    return lax.cond((clear | ~is_dead(factor.root)).all() & large_step, lambda: like(quick, exact.eval_shape()), exact)
