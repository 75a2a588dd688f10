"""What the three regression families share: a Gaussian over the coefficients, held as a triangular factor."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._core.checks import checked, require, spoil, spoil_events
from conjax._core.domains import DEFINITE, REAL
from conjax._core.inputs import Input
from conjax._core.methods import method
from conjax._core.tree import Leaf, Spec, field, format_call, private
from conjax._families.actions import NOT_FINITE
from conjax._families.family import Family
from conjax._families.model import Model
from conjax._numerics import linalg
from conjax._numerics.design import Design, Factor, coefficients, is_dead, revived
from conjax._numerics.elementary import LOG_2PI, divide, expand
from conjax._numerics.least_squares import absorb
from conjax._numerics.least_squares_derivative import differentiable
from conjax._numerics.twofold import Twofold
from conjax._regression import construction, forecasts, parameters, sequential, starts
from conjax._statistics.base import Statistics
from conjax._statistics.regression import Centred, Observations, RegressionMoments
from conjax._statistics.rows import Column, Rows


class RegressionModel(Model):
    """Anything that takes `(X, y)`."""

    _columns: ClassVar[tuple[Column, ...]] = (Column("X", "p"), Column("y"))
    _statistics = RegressionMoments

    def _summarise(self, rows: Rows) -> Observations:
        return Observations.of(rows)

    def _accept(self, statistics: Statistics) -> Observations:
        return super()._accept(statistics)._observations()

    def _reusable(self, statistics: Observations) -> Observations:
        design = statistics.design
        wide = design is not None and design.runs is None and design.features.shape[-2] < design.features.shape[-1]
        return statistics if wide else statistics._compressed()._observations()

    def _data_sizes(self) -> dict[str, int]:
        return {"k": 1} | {letter: size for letter, size in self._sizes().items() if letter != "q"}


class Step(NamedTuple):
    """What absorbing rows did."""

    posterior: Any
    count: Array  # type: ignore[assignment]  # the rows, less those spent on flat coefficients
    squares: Twofold  # (k, k): the added residual scatter
    log_shrinkage: Array  # ½ ln(|Λ'| / |Λ|)


class Regression(RegressionModel, Family):
    """y = X w + ε, with w Gaussian. Its precision is RᵀR for the upper triangular `root` R, and R · loc = `projection`.

    With an intercept, that is the first coefficient, and the columns are centred on constants near their means.
    """

    _covariance_name: ClassVar[str] = "covariance_ratio"
    _precision_name: ClassVar[str] = "precision_ratio"
    _has_outputs: ClassVar[bool] = False
    _has_matrices = True
    _generates_init = False

    root: Leaf = field(REAL, "qq", running=True)
    projection: Leaf = field(REAL, "qk", running=True)
    _centre: Array = private("p", replaceable=True)
    _target_centre: Array = private("k", replaceable=True)
    _flat: Array = private("p", replaceable=True)  # positive for columns that are flat like the intercept
    _included: Array = private("p", replaceable=True)  # 0 for coefficients that are fixed at 0
    _updated: Array = private(replaceable=True)  # positive once data has been seen

    def __init__(self, **fields: Any) -> None:
        """For `dataclasses.replace`, which may name any argument of `from_covariance` or `from_precision`."""
        vars(self).update(vars(construction.replace(type(self), fields)))

    # The constructor's arguments

    @property
    def fit_intercept(self) -> bool:
        return self._centre is not None

    @property
    def loc(self) -> Array:
        """The mean of the coefficients, `(..., p)`, or `(..., p, k)` for several outputs."""
        return _loc(self)

    def _block(self) -> tuple[Array, Array]:
        """The root and projection of the coefficients alone."""
        first = int(self.fit_intercept)
        return jnp.triu(self.root)[..., first:, first:], self.projection[..., first:, :]

    def _loc(self) -> Array:
        return self._outputs(coefficients(*self._block()))

    def _outputs(self, values: Array) -> Array:
        return values if self._has_outputs else values[..., 0]

    def _covariance_root(self) -> Array:
        """An upper triangular root of V."""
        root = linalg.inverse_root(revived(self._block()[0]).mT).mT
        return root if self._included is None else jnp.where(self._included[..., None] > 0, root, 0)

    @method
    def _covariance(self) -> Array:
        root = self._covariance_root()
        covariance = spoil_events(linalg.matmul(root, root.mT), self._require_estimable(), 2)
        return jnp.where(
            linalg.diagonal_matrix(is_dead(self._block()[0])).astype(bool) & ~jnp.isnan(covariance), jnp.inf, covariance
        )

    @method
    def _precision(self) -> Array:
        precision = linalg.gram(*[self._block()[0]] * 2)
        return (
            precision
            if self._included is None
            else precision + linalg.diagonal_matrix(jnp.where(self._included > 0, 0, jnp.inf))
        )

    def __repr__(self) -> str:
        shown: dict[str, Any] = (
            {"loc": self._loc(), self._precision_name: self._precision()} if isinstance(self.root, jax.Array) else {}
        )
        shown |= {name: vars(self)[name] for name in self._arguments()[2:]} | {"fit_intercept": self.fit_intercept}
        return format_call(f"{type(self).__name__}.from_precision", shown)

    # Tuning

    def _tunable(self) -> dict[str, Spec]:
        return (
            {
                "loc": Spec(REAL, "pk"[: 1 + self._has_outputs]),
                self._covariance_name: Spec(DEFINITE, "pp", collapses="low"),
                self._precision_name: Spec(DEFINITE, "pp", known=True, collapses="high"),  # tuned only when named
            }
            | {name: self._specs[name] for name in self._arguments()[2:]}
        )

    def _retuned(self, values: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **values)

    def _starts(self, statistics: Observations) -> list[dict[str, Array]]:
        return starts.for_family(self, statistics)

    def _evidence_function(self, statistics: Observations, names: tuple[str, ...]) -> Callable[[Any], Array]:
        if self._noise_weight() is not None or not set(names) <= set(self._arguments()[2:]):
            return super()._evidence_function(statistics, names)
        step = self._absorb(statistics)  # which the prior of an unknown noise does not affect
        return lambda prior: prior._assemble_evidence(statistics.count, statistics.log_variance, *step[1:])

    def _noise_start(self, covariance: Array, strength: float) -> dict[str, Array]:
        """Values for the noise fields that are centred on a `(k, k)` covariance."""
        raise NotImplementedError

    # Predictions

    def predictive(self, X: Input, *, relative_variance: Input = 1.0, groups: Input = None) -> Any:
        """The distribution of each row's observation, `(*batch, m)`. With `groups`, each row's from its own group."""
        return forecasts.per_row(self, X, relative_variance, groups)

    def mean_function(self, X: Input, *, groups: Input = None) -> Any:
        """As `predictive`, for the noise-free mean of each row."""
        return forecasts.per_row(self, X, None, groups)

    def joint_predictive(self, X: Input, *, relative_variance: Input = 1.0) -> Any:
        """The joint distribution of the rows' observations, with its m × m matrix."""
        return forecasts.joint(self, X, relative_variance)

    def _whiten(self, features: Array) -> tuple[Array, Array]:
        """The mean `(m, k)` at each row, and U = R⁻ᵀ Xᵀ, with which UᵀU is its covariance."""
        design = Design(features, features[..., :0], included=None if self._included is None else self._included > 0)
        if self.fit_intercept:
            centre = lax.stop_gradient(self._centre)
            design = design._replace(
                lead=jnp.ones_like(features[..., 0:1].sum(-1)), centre=centre, target_centre=centre[..., :0]
            )
        whitened = linalg.solve(revived(jnp.triu(self.root)).mT, design.columns()[0])
        mean = linalg.gram(whitened, self.projection)
        return mean + lax.stop_gradient(self._target_centre)[..., None, :] if self.fit_intercept else mean, whitened

    def _leave_one_out(self, rows: Rows) -> Any:
        return sequential.leave_one_out(self, rows)

    def _one_step_ahead(self, rows: Rows, discount: Array | None) -> Any:
        return sequential.one_step_ahead(self, rows, discount)

    # Updating

    def _absorb(self, data: Observations) -> Step:
        # Dead rows carry derivatives from one update to the next. In a fresh prior they must stay flat.
        frozen = (is_dead(self.root) & expand(self._updated <= 0, 1))[..., None]
        root, projection = (jnp.where(frozen, lax.stop_gradient(a), a) for a in (jnp.triu(self.root), self.projection))
        factor = Factor(root, projection, self._pair("root")[1], self._pair("projection")[1])
        centre, prior_rows, moved = None, Design(revived(root), projection), {}
        included = None if self._included is None else self._included > 0
        if self.fit_intercept:
            centred = Centred(factor, self._centre, self._target_centre)
            centre = centred.mean().blend(data.mean())
            if included is not None:  # an excluded column is 0, and so is its mean
                centre = centre._replace(features=jnp.where(included, centre.features, 0))
            prior_rows = centred._replace(factor=Factor.of(*prior_rows[:2])).rows(centre)
            factor, moved = centred.moved(centre), {"_centre": centre.features, "_target_centre": centre.targets}
        weight = self._noise_weight()
        designs = [design._replace(included=included) for design in data.rows(centre, weight)]

        factor, squares = absorb(factor, designs[0]._replace(judges_rank=jnp.array(True)))
        new_root, projection, high = differentiable(factor.root, factor.projection, squares.high, prior_rows, *designs)
        squares = squares._replace(high=high)
        if data.moments is not None:
            squares = squares.plus(data.residual if weight is None else data.residual.times(weight))
        count = data.count - (self._exempt() & is_dead(root) & ~is_dead(new_root)).sum(-1).astype(root.dtype)
        posterior = self._with(**moved, _updated=jnp.ones_like(self._updated))._learn_noise(count, squares)
        posterior = posterior._with_pairs(
            root=(new_root, factor.root_low), projection=(projection, factor.projection_low)
        )
        growth = divide(*(jnp.abs(linalg.diagonal(revived(r))) for r in (new_root, root)))
        return Step(posterior, count, squares, jnp.log(growth).sum(-1))

    def _update(self, statistics: Observations) -> Self:
        step = self._absorb(statistics)
        return step.posterior._spoil(_require_finite(step))

    def _log_evidence(self, statistics: Observations) -> Array:
        return self._condition(statistics)[1]

    def _condition(self, statistics: Observations) -> tuple[Self, Array]:
        step = self._absorb(statistics)
        finite, empty = _require_finite(step), statistics.count == 0
        ranked = require(
            empty | ~is_dead(step.posterior.root).any(-1),
            "The flat columns of `X`, with the intercept, are rank deficient or outnumber the rows, so the posterior "
            "is improper and there is no evidence. Drop redundant columns, add rows, or give them a proper prior.",
        )
        noisy = require(
            empty | step.posterior._noise_is_proper(),
            "The posterior of the noise is improper, so there is no evidence: there are too few rows, or `y` is fitted "
            "exactly. Add rows, or give the noise a proper prior, such as `noise_variance=InverseGamma(...)`."
            + " Or the residuals are collinear to the precision of floats, as outputs with a large offset in common "
            "are: set `fit_intercept=True` or `jax_enable_x64`." * self._has_outputs,
        )
        evidence = self._assemble_evidence(statistics.count, statistics.log_variance, *step[1:])
        return step.posterior._spoil(finite), spoil(evidence, finite & ranked & noisy)

    def _assemble_evidence(
        self, rows: Array, log_variance: Array, count: Array, squares: Twofold, log_shrinkage: Array
    ) -> Array:
        outputs = squares.high.shape[-1]
        return self._noise_evidence(rows, count, squares) - outputs * (
            log_shrinkage + (count * LOG_2PI + log_variance) / 2
        )

    def _exempt(self) -> Array:
        """Which pivots have a flat prior of density 1, which costs a degree of freedom and leaves an evidence."""
        flat = jnp.zeros(self._block()[0].shape[-1], bool) if self._flat is None else self._flat > 0
        return jnp.concatenate([jnp.ones((*flat.shape[:-1], int(self.fit_intercept)), bool), flat], -1)

    def _has_evidence(self) -> Array:
        ok = ~(is_dead(self.root) & ~self._exempt()).any(-1) & self._noise_has_evidence()
        return require(ok, "An improper prior has no evidence. Give the coefficients and the noise proper priors.")

    def _is_proper(self) -> Array:
        return ~is_dead(self.root).any(-1) & self._noise_is_proper()

    def _require_proper(self) -> Array:
        return require(self._is_proper(), forecasts.IMPROPER)

    def _require_estimable(self) -> Array:
        return require((self._updated <= 0) | ~is_dead(self._block()[0]).any(-1), forecasts.IMPROPER)

    # Parameters

    _marginals = parameters.marginals
    _sample = parameters.sample
    _mode = parameters.mode
    _log_prob = parameters.log_prob

    def _free(self) -> Array:
        """P, the number of coefficients that are not fixed, with any intercept."""
        fixed = 0 if self._included is None else (self._included <= 0).sum(-1)
        return jnp.asarray(self.root.shape[-1] - fixed, self.root.dtype)

    # What a noise model supplies. The defaults are those of known noise, which is folded into the weights.

    def _noise_weight(self) -> Array | None:
        """A factor on the weight of every row."""
        return None

    def _learn_noise(self, count: Array, squares: Twofold) -> Self:
        return self

    def _noise_is_proper(self) -> Array:
        return jnp.array(True)

    def _noise_has_evidence(self) -> Array:
        return self._noise_is_proper()

    def _noise_evidence(self, rows: Array, count: Array, squares: Twofold) -> Array:
        raise NotImplementedError

    def _noise_leverage(self, residuals: Array) -> Array:
        """The share of the learned noise that a residual `(k,)` of weight 1 makes up."""
        return jnp.zeros_like(residuals[..., 0])

    def _scalar(self, mean: Array, variance: Array) -> Any:
        """The distribution of one row, from its mean `(k,)` and its variance in the units of V."""
        raise NotImplementedError

    def _vector(self, mean: Array, root: Array, upper: bool) -> Any:
        """The distribution of several rows, from their mean `(m, k)` and a triangular root of their covariance."""
        raise NotImplementedError

    def _noise_marginal(self) -> tuple[Any, ...]:
        return ()

    def _noise_mode(self) -> tuple[Array, ...]:
        return ()

    def _sample_noise(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, tuple[Array, ...]]:
        """A `(k, k)` root of the noise that scales V, and the noise parameters."""
        return jnp.ones((1, 1), self.root.dtype), ()

    def _noise_log_prob(self, *noise: Array) -> tuple[Array, Array]:
        """The same root, and the log density of the noise parameters."""
        return jnp.ones((1, 1), self.root.dtype), jnp.zeros((), self.root.dtype)


class RatioRegression(Regression):
    """A regression with unknown noise, to which the covariance of the coefficients is relative."""

    @property
    def covariance_ratio(self) -> Array:
        return self._covariance()

    @property
    def precision_ratio(self) -> Array:
        return self._precision()


def _require_finite(step: Step) -> Array:
    finite = jnp.isfinite(step.squares.high).all((-2, -1)) & jnp.isfinite(step.log_shrinkage + step.count)
    return require(finite, NOT_FINITE)


@checked
def _loc(family: Regression) -> Array:
    return spoil_events(family._loc(), family._require_estimable(), 1 + family._has_outputs)
