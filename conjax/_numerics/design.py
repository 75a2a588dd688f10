"""The parts of a least-squares problem: a triangular factor, and rows to add to it.

The problem is ‖R w − Z‖² + E. A direction that nothing has informed yet is a row of exact zeros in R, called dead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from conjax._numerics import linalg, twofold, written_out
from conjax._numerics.elementary import epsilon
from conjax._numerics.packing import Alone, Runs
from conjax._numerics.products import inner, piece_rows, sum_over_pieces, weigh
from conjax._numerics.sums import Take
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


def above_rounding(squares: Twofold, before: Array) -> Twofold:
    """Residuals that are only the rounding error of the targets are 0."""
    return squares.without((linalg.diagonal(squares.high) <= (2 * epsilon(before)) ** 2 * before) & (before >= 0))
