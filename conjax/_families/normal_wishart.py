"""A Gaussian with unknown mean vector and covariance: one model in two parameterisations."""

from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.checks import require, spoil_events
from conjax._core.domains import DEFINITE_OR_ZERO, NON_NEGATIVE, REAL, SHAPE, is_zero
from conjax._core.tree import Leaf, field, private
from conjax._distributions.multivariate import MultivariateNormal, MultivariateStudentT
from conjax._distributions.wishart import InverseWishart, Wishart
from conjax._families import sequential
from conjax._families.family import GaussianFamily
from conjax._families.parameters import MeanAndCovariance, MeanAndPrecision
from conjax._numerics import linalg
from conjax._numerics.elementary import LOG_2PI, divide, expand, log1p, ratio, total
from conjax._numerics.running import Running
from conjax._numerics.transforms import anywhere
from conjax._numerics.twofold import Twofold, is_delicate
from conjax._numerics.wishart import add_spike, cholesky_of_sum, is_resolved, log_wishart_mixture, quick_cholesky
from conjax._statistics.centred import shares
from conjax._statistics.moments import VectorMoments
from conjax._statistics.overview import covariances, overview
from conjax._statistics.rows import Column, Rows

Twin = TypeVar("Twin", bound="_MeanAndMatrix")


class _MeanAndMatrix(GaussianFamily):
    """The formulas, in terms of Ψ, the last field."""

    loc: Leaf = field(REAL, "d", running=True)
    kappa: Leaf = field(NON_NEGATIVE, running=True, collapses="high")
    df: Leaf = field(SHAPE, running=True, above="d")
    _summed: Array = private("d")  # the diagonal of the scatters in Ψ, whose rounding error limits what it can resolve

    _columns = (Column("x", "d"),)
    _statistics = VectorMoments
    _has_matrices = True
    _propriety = "a proper prior, or more than d observations that span all d dimensions to the precision of floats"

    @classmethod
    def reference(cls, d: int) -> Self:
        """The improper prior p(μ, Σ) = |Σ|^−(d+1)/2 in `d` dimensions."""
        return cls(jnp.full(d, 0.0), 0.0, -1.0, jnp.full((d, d), 0.0))  # type: ignore[call-arg]

    def to(self, cls: type[Twin]) -> Twin:
        """The same distribution as a NormalWishart or NormalInverseWishart."""
        if not (isinstance(cls, type) and issubclass(cls, _MeanAndMatrix)):
            raise TypeError(f"`cls` must be NormalWishart or NormalInverseWishart, not {cls!r}.")
        pairs = zip(cls._arguments(), map(self._pair, self._arguments()), strict=True)
        return object.__new__(cls)._with(_summed=self._summed)._with_pairs(**dict(pairs))

    @property
    def _psi(self) -> Array:
        return vars(self)[self._arguments()[-1]]

    def _root(self) -> Array:
        return cholesky_of_sum(self._pair(self._arguments()[-1]))

    def _complete(self) -> Self:
        return super()._complete()._with(_summed=jnp.zeros_like(self._psi, shape=self._psi.shape[-1:]))

    def _consistent(self) -> Array:
        return require_df(self.df, self._arguments()[-1], self._psi)

    def _is_proper(self) -> Array:
        return (
            (self.kappa > 0)
            & (self.df > self.loc.shape[-1] - 1)
            & is_resolved(self._root(), linalg.diagonal(self._psi), self._summed)
        )

    def _is_delicate(self, scatter: Array) -> Array:
        """Whether Ψ + S has a delicate pivot. None is smaller than that of Ψ, which often settles it."""
        psi = jax.lax.stop_gradient(self._psi)
        doubtful = is_delicate(linalg.cholesky(psi), linalg.diagonal(psi) + linalg.diagonal(scatter))
        return jax.lax.cond(anywhere(doubtful), lambda: quick_cholesky(psi, scatter)[1], lambda: doubtful)

    def _summarise_for_self(self, rows: Rows, evidence: bool = False) -> VectorMoments:
        # The evidence factorises Ψ + S anyway, and XLA works that out once.
        shared = lambda scatter: quick_cholesky(jax.lax.stop_gradient(self._psi), scatter)[1]
        return VectorMoments._of(rows, shared if evidence else self._is_delicate)

    def _summarise_so_far(self, rows: Rows, over: Running) -> VectorMoments:
        return VectorMoments._each(rows)._running(over, sequential.tree_at_rows(self, rows)._is_delicate)

    def _increment(self, statistics: VectorMoments) -> tuple[Twofold, tuple[Array, Array]]:
        """Ψ' − Ψ, as the scatter S and the spike (w, g) of w g gᵀ, for the gap g between the means."""
        keep, per_weight = shares(self.kappa, self.kappa + statistics._weight)
        gap = statistics._gap(self._pair("loc"))
        within = statistics._within(gap, keep[..., None], per_weight[..., None])
        return statistics._pair("scatter")._replace(high=within), (keep * statistics._weight, gap)

    def _update(self, statistics: VectorMoments) -> Self:
        loc = statistics._pull(self._pair("loc"), *shares(self.kappa, self.kappa + statistics._weight))[0]
        (scatter, (weight, gap)), name = self._increment(statistics), self._arguments()[-1]
        summed = jax.lax.stop_gradient(self._summed + linalg.diagonal(scatter.high))
        psi = add_spike(self._pair(name), scatter, weight, gap, summed)
        grown = self._plus(kappa=statistics._weight, df=statistics.count)._with_pairs(loc=loc, **{name: psi})
        return grown._with(_summed=summed)

    def _log_evidence(self, statistics: VectorMoments) -> Array:
        mixture = log_wishart_mixture(
            self.df, self._pair(self._arguments()[-1]), statistics.count, *self._increment(statistics)
        )
        constants = (
            log1p(divide(statistics._weight, self.kappa)) + statistics.count * LOG_2PI + statistics._log_variance
        )
        return require_resolved(mixture) - self.loc.shape[-1] / 2 * constants

    def _predictive(self, relative_variance: Array | float, root: Array | None = None) -> MultivariateStudentT:
        df = self.df - self.loc.shape[-1] + 1
        stretch = expand(divide(relative_variance + divide(1.0, self.kappa), df), 2)
        root = jnp.sqrt(stretch) * (self._root() if root is None else root)
        return MultivariateStudentT._make(df, self.loc, stretch * self._psi, _root=root)

    def _leave_one_out(self, rows: Rows) -> MultivariateStudentT:
        """Take each row out of the posterior, with a rank-one change to the factor of Ψ."""

        def fit(rows: Rows) -> tuple[Self, Array, Array]:
            posterior = self._update(self._summarise_for_self(rows))
            posterior = posterior._shielded(proper := posterior._is_proper())
            root = sequential.at_rows(posterior._root(), rows, 2)
            return sequential.tree_at_rows(posterior, rows), root, sequential.at_rows(proper, rows)

        def predict(family: Self, root: Array, proper: Array) -> MultivariateStudentT:
            proper &= (family.df > root.shape[-1] - 1) & (family.kappa > 0)
            return family._shielded(proper)._predictive(rows.noise_multiple, root)._blanked(proper)

        whole: Self
        whole, root, proper = fit(rows)
        weight, precision = (1.0 if w is None else w for w in (rows.weights, rows.precision))
        gap = (rows.data[0] - whole.loc) - whole._pair("loc")[1]
        gap = jnp.where(proper[..., None], gap, 0)
        whitened, kept = linalg.solve_vector(root, gap), 1 - ratio(precision, whole.kappa)
        slack = kept - precision * total(whitened**2)
        lean = jnp.where(sequential.is_fragile(slack) | ~proper, 0, ratio(precision, kept))
        rest = whole._with(
            loc=whole.loc - ratio(lean, whole.kappa)[..., None] * gap,
            kappa=whole.kappa - lean * kept,
            df=whole.df - jnp.where(sequential.is_fragile(slack), 0, weight),
            **{self._arguments()[-1]: whole._psi - expand(lean, 2) * linalg.outer(gap, gap)},
        )
        quick = predict(rest, linalg.downdate(root, whitened, lean), proper)
        # An outlier can leave the whole posterior unresolved, and yet be predictable from the rest.
        outlier = (precision * (((rows.data[0] - whole.loc) ** 2) / linalg.diagonal(whole._psi)).max(-1)) > kept / 2
        slack = jnp.where(proper, slack, jnp.where(outlier, 0, 1).astype(slack.dtype))
        refit = lambda rows: predict(*fit(rows))
        return sequential.refit_fragile(rows, quick, sequential.is_fragile(slack), 2 * gap.shape[-1] + 1, refit)

    def _one_step_ahead(self, rows: Rows, discount: Array | None) -> MultivariateStudentT:
        def update(own: Self, statistics: VectorMoments) -> Self:
            """Running scatters are exact, so a prior resolves the first few rows even if they are far larger."""
            return own._update(statistics)._with(_summed=own._summed + 2**-12 * linalg.diagonal(statistics.scatter))

        return sequential.predict(self, rows, sequential.earlier(self, rows, discount), update)

    def _mean_given(self, root: Array, upper: bool) -> MultivariateNormal:
        """The distribution of μ, given a triangular root of Σ."""
        return MultivariateNormal._from_root(root / expand(jnp.sqrt(self.kappa), 2), upper, loc=self.loc)

    def _starts(self, statistics: VectorMoments) -> list[dict[str, Array]]:
        seen, d, name = overview(statistics), self.loc.shape[-1], self._arguments()[-1]
        within, kappa = covariances(statistics)[0], jnp.exp(jnp.log(seen.typical_within / seen.typical_between).mean())
        typical = within * jnp.sqrt(linalg.outer(*[seen.typical_within / seen.within] * 2))
        return [
            {"loc": seen.mean, "kappa": kappa * k, "df": jnp.array(d - 1 + f), name: typical * f / (d - 1 + f)}
            | {"unit": jnp.sqrt(seen.between)}
            for f, k in ((1.0, 1), (6.0, 1), (60.0, 1), (6.0, 20), (6.0 * d, 1))
        ]


class NormalInverseWishart(_MeanAndMatrix):
    """Σ ~ InverseWishart(df, scale), μ | Σ ~ N(loc, Σ/kappa) and x ~ N(μ, Σ)."""

    scale: Leaf = field(DEFINITE_OR_ZERO, "dd", running=True, per="df")

    _parameters = MeanAndCovariance

    def _marginals(self) -> tuple[Any, ...]:
        return self._predictive(0.0), InverseWishart._make(self.df, self.scale, _root=self._root())

    def _sample(self, key: Array, shape: tuple[int, ...]) -> tuple[Any, ...]:
        first, second = jax.random.split(key)
        root = self._marginals()[1]._sample_root(first, shape)
        return self._mean_given(root, False).sample(second), linalg.matmul(root, root.mT)

    def _log_prob(self, parameters: Any) -> Array:
        matrix = self._marginals()[1].log_prob(parameters.covariance)
        return joint(matrix, self._mean_given(linalg.cholesky(parameters.covariance), False).log_prob(parameters.mean))

    def _mode(self) -> tuple[Any, ...]:
        return self.loc, self.scale / expand(self.df + self.loc.shape[-1] + 2, 2)


class NormalWishart(_MeanAndMatrix):
    """Λ ~ Wishart(df, inverse_scale⁻¹), μ | Λ ~ N(loc, (kappa Λ)⁻¹) and x ~ N(μ, Λ⁻¹)."""

    inverse_scale: Leaf = field(DEFINITE_OR_ZERO, "dd", running=True, per="df")

    _parameters = MeanAndPrecision

    def _marginals(self) -> tuple[Any, ...]:
        inverse = linalg.inverse_root(self._root())
        return self._predictive(0.0), Wishart._make(self.df, linalg.gram(inverse, inverse))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> tuple[Any, ...]:
        first, second = jax.random.split(key)
        root = self._marginals()[1]._sample_root(first, shape)
        return self._mean_given(linalg.inverse_root(root).mT, True).sample(second), linalg.matmul(root, root.mT)

    def _log_prob(self, parameters: Any) -> Array:
        mean = self._mean_given(linalg.inverse_root(linalg.cholesky(parameters.precision)).mT, True)
        return joint(self._marginals()[1].log_prob(parameters.precision), mean.log_prob(parameters.mean))

    def _mode(self) -> tuple[Any, ...]:
        spare = self.df - self.loc.shape[-1]
        matrix = expand(jnp.maximum(spare, 0), 2) * self._marginals()[1].scale
        return self.loc, spoil_events(matrix, (spare >= 0) | (self.loc.shape[-1] == 1), 2)


def joint(marginal: Array, conditional: Array) -> Array:
    """The sum of two log densities, of which the second is undefined outside the support of the first."""
    return jnp.where(marginal == -jnp.inf, marginal, marginal + conditional)


def require_df(df: Array, scale_name: str, scale: Array) -> Array:
    least = scale.shape[-1] - 1
    message = f"`df` must exceed the dimension less 1, here {least}, unless `{scale_name}` is 0, but holds {{}}."
    return require((df > least) | is_zero(scale), message, df)


def require_resolved(log_evidence: Array) -> Array:
    message = (
        "The scatter is singular to the precision of floats, and the prior's scale is too small to help: columns are "
        "collinear, or a row is a huge outlier. Drop those, enlarge the prior's scale, or set `jax_enable_x64`."
    )
    require(~jnp.isnan(log_evidence), message)
    return log_evidence
