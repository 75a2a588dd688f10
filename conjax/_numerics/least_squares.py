"""Adding rows to a least-squares problem that is held as a triangular factor.

The problem is ‖R w − Z‖² + E. Adding rows (X, Y) gives the R', Z' and E' of ‖R w − Z‖² + ‖X w − Y‖². A direction that
nothing has informed yet is a row of exact zeros in R, called dead.

Values come from the Gram matrix where that loses nothing, and from Householder reflections elsewhere. They carry no
derivative: see `least_squares_derivative`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from conjax._numerics import linalg, twofold, written_out
from conjax._numerics.elementary import accumulate, epsilon, is_double, ratio
from conjax._numerics.kernels import batch_kernel, fold_rows
from conjax._numerics.packing import Alone, Runs
from conjax._numerics.products import inner, kernel_inner, piece_rows, sum_over_pieces, weigh
from conjax._numerics.sums import Take
from conjax._numerics.transforms import anywhere, like, scan
from conjax._numerics.twofold import Twofold


class Factor(NamedTuple):
    """R and Z, each with its rounding error."""

    root: Array  # (q, q), upper triangular
    projection: Array  # (q, k)
    root_low: Array
    projection_low: Array

    @classmethod
    def of(cls, root: Array, projection: Array) -> "Factor":
        return cls(root, projection, jnp.zeros_like(root), jnp.zeros_like(projection))


class Design(NamedTuple):
    """Weighted rows. With a `lead`, the columns are [lead, features − lead ⊗ centre], and the targets likewise."""

    features: Any  # (n, p)
    targets: Any  # (n, k)
    weights: Any = None  # (n,), or (1,) for all alike
    lead: Any = None  # (n,): the intercept's column, which is 1 for rows of data
    centre: Any = None  # (p,)
    target_centre: Any = None  # (k,)
    included: Any = None  # (p,) booleans
    judges_rank: Any = None  # set when a doubtful pivot should stay dead. Statistics keep it, to lose nothing
    runs: Any = None  # if the rows come in blocks, the group of each; the centres then have a value per group

    @property
    def over(self) -> Runs | Alone:
        return Alone() if self.runs is None else self.runs

    def columns(self) -> tuple[Array, Array]:
        """Xᵀ and Yᵀ."""
        x, y = self.features, self.targets
        if self.lead is not None:
            x = x - self.lead[..., None] * self.over.spread(self.centre, 1)[..., None, :]
            y = y - self.lead[..., None] * self.over.spread(self.target_centre, 1)[..., None, :]
        if self.included is not None:
            x = jnp.where(self.over.spread(self.included, 1)[..., None, :], x, 0)
        if self.lead is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.lead[..., None], (*x.shape[:-1], 1)), x], -1)
        return x.mT, y.mT

    def products(self, *pairs: tuple[Array, Array], by: Callable[[Array, Array], Array] = inner) -> list[Array]:
        """a W bᵀ for each pair of columns, summed within groups."""
        if self.weights is not None and self.weights.shape[-1] == 1:
            return [self.over.total(self.weights[..., None] * by(a, b), 2) for a, b in pairs]
        return [self.over.total(by(a, weigh(b, self.weights)), 2) for a, b in pairs]

    def scatter(self, residuals: Array, by: Callable[[Array, Array], Array] = inner) -> Twofold:
        """e W eᵀ. The residuals of several outputs can be collinear, and so get twice the precision."""
        if residuals.shape[-2] == 1:
            return Twofold.of(self.products((residuals, residuals), by=by)[0])
        return twofold.scatter(residuals.mT, self.weights).total(self.over)

    def piece(self, take: Take, fresh: Array) -> "Design":
        return self._replace(
            features=jnp.where(fresh[:, None], take(self.features, -2), 0),
            targets=jnp.where(fresh[:, None], take(self.targets, -2), 0),
            weights=self.weights if self.weights is None or self.weights.shape[-1] == 1 else take(self.weights, -1),
            lead=None if self.lead is None else jnp.where(fresh, take(self.lead, -1), 0),
        )

    def summed(self, terms: Callable[["Design"], Any]) -> Any:
        """`terms(self)`, which add over rows. A tall design goes in pieces, unless one product can read it whole."""
        copied = self.lead is not None or self.included is not None or np.shape(self.weights)[-1:] > (1,)
        whole = not copied and not written_out.pays(self.features)
        if whole or self.runs is not None or (size := piece_rows(self.features)) is None:
            return terms(self)
        return sum_over_pieces(lambda take, fresh: terms(self.piece(take, fresh)), self.features.shape[-2], size)


def is_dead(root: Array) -> Array:
    return linalg.diagonal(root) == 0


def revived(root: Array) -> Array:
    """The factor with 1 on the diagonal of its dead rows, so that it can be inverted."""
    return root + linalg.diagonal_matrix(is_dead(root).astype(root.dtype))


def coefficients(root: Array, projection: Array) -> Array:
    return linalg.solve(revived(root).mT, projection, transpose=True)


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
            return linalg.gram(lower, w) + step, unless_idle(ee, _above_rounding(squares, linalg.diagonal(yy)))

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


def _above_rounding(squares: Twofold, before: Array) -> Twofold:
    """Residuals that are only the rounding error of the targets are 0."""
    return squares.without((linalg.diagonal(squares.high) <= (2 * epsilon(before)) ** 2 * before) & (before >= 0))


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
    residual = _above_rounding(_scatter(rest), (rows[..., q:] ** 2).sum(-2))
    quick, exact = (Factor.of(top[..., :q], top[..., q:]), residual), jax.jit(lambda: reflect(factor, design))
    large_step = (64 * (rows[..., :q] ** 2).sum(-2) >= (factor.root**2).sum(-2)).any()
    return lax.cond((clear | ~is_dead(factor.root)).all() & large_step, lambda: like(quick, exact.eval_shape()), exact)


def reflect(factor: Factor, design: Design) -> tuple[Factor, Twofold]:
    """`absorb` by Householder reflections, in O(n q²). Negative weights take rows out."""
    if design.runs is not None or (size := piece_rows(design.features)) is None:
        return _reflect(factor, design)

    def step(state: tuple[Factor, Twofold], take: Take, fresh: Array) -> tuple[Factor, Twofold]:
        factor, residual = _reflect(state[0], design.piece(take, fresh))
        return factor, state[1].plus(residual)

    return fold_rows(step, (factor, Twofold.of(jnp.zeros((), factor.root.dtype))), design.features.shape[-2], size)


def _reflect(factor: Factor, design: Design) -> tuple[Factor, Twofold]:
    (x, y), over = design.columns(), design.over
    weights = jnp.broadcast_to(1.0, x.shape[-1:]).astype(x.dtype) if design.weights is None else design.weights
    weights = jnp.broadcast_to(weights, (*weights.shape[:-1], x.shape[-1]))
    dot = lambda columns, weighted: over.total((columns * weighted[..., None, :]).sum(-1), 1)
    index = jnp.arange(x.shape[-2])
    if not len(index):
        return factor, design.scatter(y)

    # What is left of a column below this is rounding error, of the arithmetic or of data far from its centre.
    noise = (16 * epsilon(x)) ** 2 * (dot(x * x, jnp.abs(weights)) + (factor.root**2).sum(-2))
    if design.lead is not None:
        centre = jnp.concatenate(
            [jnp.zeros_like(design.centre, shape=(*design.centre.shape[:-1], 1)), design.centre], -1
        )
        noise += (epsilon(x) / 2 * centre) ** 2 * dot(x[..., :1, :] ** 2, jnp.abs(weights))
    own_noise, unused_rows = noise, over.total((weights != 0).sum(-1), 0)

    def eliminate(state: tuple[Array, ...], row: tuple[Array, Factor]) -> tuple[tuple[Array, ...], Factor]:
        """Reflect column j of the rows into row j of the factor."""
        (x, y, unused_rows, noise), (j, before) = state, row
        entry = lambda vector: lax.dynamic_index_in_dim(vector, j, vector.ndim - 1)
        column = lax.dynamic_index_in_dim(x, j, x.ndim - 2, keepdims=False)
        xv, yv = dot(x, weights * column), dot(y, weights * column)
        old, squares = entry(before.root), entry(xv)
        skip = (old == 0) & ((jnp.abs(squares) <= entry(noise)) | (unused_rows[..., None] <= 0))
        emptied = (squares < 0) & (jnp.abs(old**2 + squares) <= entry(noise) / (16 * epsilon(x)))
        new = jnp.where(skip | emptied, 0, jnp.sqrt(old**2 + squares))
        per_sum = ratio(1.0, old + new)

        def move(high: Array, low: Array, products: Array, columns: Array, wanted: Array | bool) -> tuple[Array, ...]:
            """Write the reflection as an increment, so that a stream of small ones is not rounded away."""
            step = jnp.where(wanted, ratio(products - squares * per_sum * high, new), 0)
            moved, error = accumulate(high, jnp.where(new == 0, 0, low), jnp.where(new == 0, -high, step))
            return moved, error, columns - over.spread((high + moved) * per_sum, 1)[..., None] * column[..., None, :]

        root, root_low, x = move(before.root, before.root_low, xv, x, index >= j)
        projection, projection_low, y = move(before.projection, before.projection_low, yv, y, True)
        if design.judges_rank is not None:  # later columns inherit this one's rounding error
            noise += ratio(jnp.sqrt(entry(own_noise)) * root, 4 * new) ** 2
        unused_rows -= ((old == 0) & ~skip)[..., 0]
        return (x, y, unused_rows, noise), Factor(root, projection, root_low, projection_low)

    rows = index, jax.tree.map(lambda matrix: jnp.moveaxis(matrix, -2, 0), factor)
    (_, left, unused_rows, _), after = scan(eliminate, (x, y, unused_rows, noise), rows)
    factor = jax.tree.map(lambda rows: jnp.moveaxis(rows, 0, -2), after)
    residual = design.scatter(left).without(unused_rows[..., None] <= 0)  # a row that makes a pivot fits exactly
    return factor, _above_rounding(residual, dot(y * y, weights))
