"""Regression priors that take their size from the data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from conjax._core.checks import require, spoil_events
from conjax._core.domains import BOOLEAN, POSITIVE
from conjax._core.inputs import as_mask
from conjax._core.tree import Leaf, Spec, field
from conjax._distributions.gamma import InverseGamma
from conjax._numerics import linalg
from conjax._numerics.design import is_dead
from conjax._numerics.elementary import divide, expand
from conjax._regression import relevance, spectral, starts
from conjax._regression.construction import blank
from conjax._regression.core import Regression, RegressionModel
from conjax._regression.normal import NormalRegression
from conjax._regression.normal_inverse_gamma import NormalInverseGammaRegression
from conjax._statistics.regression import Observations
from conjax._statistics.rows import Rows


class Structured(RegressionModel):
    """A zero-mean prior on the coefficients, relative to the noise. Its `update` returns a regression family."""

    _needs_batched_data = False

    def __post_init__(self) -> None:
        values = vars(self)
        if not isinstance(values["fit_intercept"], bool | np.bool_):
            raise TypeError(f"`fit_intercept` must be True or False, but is {values['fit_intercept']!r}.")
        if isinstance(values["flat"], jax.core.Tracer) or np.ndim(values["flat"]) > 1:
            raise TypeError("`flat` must be a concrete bool, or one for each column.")
        flat = np.asarray(as_mask("flat", values["flat"])).tolist()
        values.update(flat=tuple(flat) if isinstance(flat, list) else flat, fit_intercept=bool(values["fit_intercept"]))
        if hasattr(self._noise, "batch_shape") and not isinstance(self._noise, InverseGamma):
            raise TypeError(f"`noise_variance` must be None, a number or an InverseGamma, but is {self._noise!r}.")
        super().__post_init__()

    @property
    def _noise(self) -> Any:
        return vars(self)["noise_variance"]

    def _sizes(self) -> dict[str, int]:
        sizes, flat = super()._sizes(), vars(self)["flat"]
        if isinstance(flat, tuple) and sizes.setdefault("p", len(flat)) != len(flat):
            raise ValueError(f"`flat` has {len(flat)} entries, but the other fields have {sizes['p']} columns.")
        return sizes

    def _flat_columns(self, p: int) -> np.ndarray:
        return np.broadcast_to(np.asarray(vars(self)["flat"], bool), p)

    def _noise_model(self, like: Array) -> Regression:
        """The family that `update` returns, with its noise fields only."""
        if self._noise is None or isinstance(self._noise, InverseGamma):
            zero = jnp.zeros((), like.dtype)
            alpha, beta = (zero, zero) if self._noise is None else (self._noise.alpha, self._noise.beta)
            return object.__new__(NormalInverseGammaRegression)._with(alpha=alpha, beta=beta)
        return object.__new__(NormalRegression)._with(noise_variance=self._noise)

    def _root(self, data: Observations) -> Array:
        """An upper triangular root of the coefficients' precision, relative to the noise."""
        raise NotImplementedError

    def _family(self, data: Observations) -> Regression:
        root, noise, include = self._root(data), self._noise_model(data.count), vars(self)["include"]
        flat = self._flat_columns(root.shape[-1])
        if (weight := noise._noise_weight()) is not None:
            root *= expand(jnp.sqrt(weight), 2)
        root = jnp.where(flat[:, None], 0, root)
        if include is not None:
            root = jnp.where(include[..., None] > 0, root, linalg.identity_like(root))
        fields = {name: vars(noise)[name] for name in noise._arguments()[2:]}
        fields |= {"_included": include, "_flat": jnp.asarray(flat, root.dtype) if flat.any() else None}
        return blank(type(noise), root, jnp.zeros((len(flat), 1), root.dtype), vars(self)["fit_intercept"], **fields)

    def _reduced(self, data: Observations) -> Observations:
        """Read the rows only once if several priors will share them."""
        shared = vars(self)["include"] is not None or len(self.batch_shape) > data.count.ndim
        return data._compressed()._observations() if shared else data

    def _update(self, statistics: Observations) -> Regression:
        data = self._reduced(statistics)
        return self._family(data)._update(data)

    def _condition(self, statistics: Observations) -> tuple[Regression, Array]:
        data = self._reduced(statistics)
        return self._family(data)._condition(data)

    def _log_evidence(self, statistics: Observations) -> Array:
        return self._condition(statistics)[1]

    def _tunable(self) -> dict[str, Spec]:
        specs = {name: self._specs[name] for name in self._arguments()[:1]}
        return specs if self._noise is None else specs | {"noise_variance": self._specs["noise_variance"]}

    def _penalised(self, data: Observations) -> spectral.Problem:
        return spectral.penalised(
            data, vars(self)["fit_intercept"], self._flat_columns(data.sizes[0]), vars(self)["include"]
        )

    def _with_noise_starts(self, data: Observations, values: list[dict[str, Array]]) -> list[dict[str, Array]]:
        if self._noise is None:
            return values
        noise = starts.noise_covariance(data)[0, 0]
        guess = {"noise_variance.alpha": jnp.array(3.0), "noise_variance.beta": noise, "noise_variance": noise}
        return [value | guess for value in values]

    def _leave_one_out(self, rows: Rows) -> Any:
        return self._family(self._summarise(rows))._leave_one_out(rows)

    def _one_step_ahead(self, rows: Rows, discount: Array | None) -> Any:
        return self._family(self._summarise(rows))._one_step_ahead(rows, discount)


class Ridge(Structured):
    """w ~ N(0, σ²/penalty · I), so that the posterior mean is the ridge estimate. See `ARD` for the other arguments.

    Columns are not standardised, so give them comparable scales, or use `ARD` or `GPrior`.
    """

    penalty: Leaf = field(POSITIVE, default=1.0, hint=" For no penalty, pass `flat=True`.")
    noise_variance: Any = field(POSITIVE, default=None, known=True)
    fit_intercept: bool = dataclasses.field(default=True)
    include: Any = field(BOOLEAN, "p", default=None, known=True)
    flat: Any = dataclasses.field(default=False)

    def _root(self, data: Observations) -> Array:
        return expand(jnp.sqrt(self.penalty), 2) * jnp.eye(data.sizes[0], dtype=self.penalty.dtype)

    def _evidence_function(self, statistics: Observations, names: tuple[str, ...]) -> Callable[[Any], Array]:
        spectrum = spectral.decompose(self._penalised(statistics))
        return lambda prior: spectrum.log_evidence(prior.penalty, prior._noise_model(prior.penalty))

    def _starts(self, statistics: Observations) -> list[dict[str, Array]]:
        sizes = starts.column_sizes(self._penalised(statistics).columns)
        penalties = jnp.geomspace(1e-6 * sizes.min(), 1e2 * sizes.max(), 24, dtype=sizes.dtype)
        return self._with_noise_starts(statistics, [{"penalty": penalty} for penalty in penalties])


class ARD(Structured):
    """Automatic relevance determination: wⱼ ~ N(0, σ²/penaltyⱼ), with `penalty (..., p)`.

    Maximising the evidence prunes a column that does not help, by sending its penalty towards infinity.

    Args:
        noise_variance: `None` for p(σ²) = 1/σ², an `InverseGamma` prior, or a number if it is known.
        fit_intercept: whether there is an intercept, under a flat prior.
        include: booleans `(..., p)`. `False` removes a column and fixes its coefficient at 0.
        flat: a bool, or one for each column. These columns are unpenalised, like the intercept.
    """

    penalty: Leaf = field(POSITIVE, "p", hint=" For no penalty use `flat=`, and to drop a column `include=`.")
    noise_variance: Any = field(POSITIVE, default=None, known=True)
    fit_intercept: bool = dataclasses.field(default=True)
    include: Any = field(BOOLEAN, "p", default=None, known=True)
    flat: Any = dataclasses.field(default=False)

    def _root(self, data: Observations) -> Array:
        return linalg.diagonal_matrix(jnp.sqrt(self.penalty))

    def _starts(self, statistics: Observations) -> list[dict[str, Array]]:
        problem = self._penalised(statistics)
        penalties = [factor * starts.column_sizes(problem.columns) for factor in (1e-4, 1e-2, 1.0)]
        if self._is_single(problem):
            penalties.append(relevance.maximize(problem, self._noise_model(self.penalty), 100).values["penalty"])
        return self._with_noise_starts(statistics, [{"penalty": penalty} for penalty in penalties])

    def _maximize(self, statistics: Observations, names: tuple[str, ...], max_steps: int) -> Any:
        problem = self._penalised(statistics)
        if names != ("penalty",) or not self._is_single(problem):
            return None
        return relevance.maximize(problem, self._noise_model(self.penalty), max_steps, self.penalty)

    def _is_single(self, problem: spectral.Problem) -> bool:
        return not self.batch_shape and problem.targets.ndim == 1


class GPrior(Structured):
    """Zellner's w ~ N(0, g σ² (XᵀX)⁻¹), from the data of each call. `g=None` means g = n.

    The intercept and flat columns are projected out of X first. See `ARD` for the other arguments.
    """

    g: Any = field(POSITIVE, default=None)
    noise_variance: Any = field(POSITIVE, default=None, known=True)
    fit_intercept: bool = dataclasses.field(default=True)
    include: Any = field(BOOLEAN, "p", default=None, known=True)
    flat: Any = dataclasses.field(default=False)

    def _reduced(self, data: Observations) -> Observations:
        return data._compressed()._observations()

    def _root(self, data: Observations) -> Array:
        root = self._unit_root(data)
        empty = data.count == 0  # an empty group has no g-prior, and stays improper
        ok = require(
            empty | ~is_dead(root).any(-1),
            "A g-prior needs `X` of full rank, but it is rank deficient: its columns, with the intercept, are "
            "collinear or outnumber the rows. Drop redundant columns, with `include=` for one, or use `Ridge`.",
        )
        g = jnp.where(empty, 1, data.count) if self.g is None else self.g
        return spoil_events(divide(root, expand(jnp.sqrt(g), 2)), ok, 2)

    def _evidence_function(self, statistics: Observations, names: tuple[str, ...]) -> Callable[[Any], Array]:
        if self.g is None:
            return super()._evidence_function(statistics, names)
        # In the basis of the data's own singular vectors, this is a ridge with unit singular values.
        spectrum = spectral.decompose(self._penalised(statistics), unit=True)
        return lambda prior: spectrum.log_evidence(divide(1.0, prior.g), prior._noise_model(prior.g))

    def _starts(self, statistics: Observations) -> list[dict[str, Array]]:
        return self._with_noise_starts(statistics, [{"g": jnp.array(10.0**power)} for power in range(-1, 10)])

    def _unit_root(self, data: Observations) -> Array:
        """The root of XᵀX, with the flat columns projected out, and the identity in their place."""
        p = data.sizes[0]
        flat, dtype = self._flat_columns(p), data.count.dtype
        order = np.argsort(~flat, stable=True)
        include = None if self.include is None else self.include[..., order]
        start = jnp.zeros((p, p), dtype) if include is None else linalg.diagonal_matrix(1 - include)
        fields = {"alpha": jnp.zeros((), dtype), "beta": jnp.zeros((), dtype), "_included": include}
        least_squares = blank(
            NormalInverseGammaRegression, start, jnp.zeros((p, 1), dtype), self.fit_intercept, **fields
        )
        root = least_squares._absorb(data.reordered(order) if flat.any() else data).posterior._block()[0]
        back = np.argsort(order)
        return jnp.where(flat[:, None] | flat, linalg.identity_like(root), root[..., back[:, None], back])
