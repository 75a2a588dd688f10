"""The methods that describe a prior or posterior, written once for every family."""

import math
from typing import Any, ClassVar, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from conjax._core.checks import require, spoil, spoil_events
from conjax._core.domains import POSITIVE
from conjax._core.inputs import Input
from conjax._core.methods import method
from conjax._distributions.base import Shape, as_shape
from conjax._families import sequential
from conjax._families.model import Model
from conjax._numerics.running import Running
from conjax._statistics.rows import DataKeywords, Rows


class Family(Model):
    """A conjugate distribution over a model's parameters, which serves as both prior and posterior."""

    _parameters: ClassVar[Any]  # a named tuple class
    _propriety: ClassVar[str] = ""  # completes "It needs ..."

    def update(self, *data: Input, **keywords: Unpack[DataKeywords]) -> Self:
        """The posterior, given rows of data or their statistics."""
        return super().update(*data, **keywords)

    def condition(self, *data: Input, **keywords: Unpack[DataKeywords]) -> tuple[Self, Array]:
        """`update` and `log_marginal_likelihood` in one pass. It has the signature of a `lax.scan` step."""
        return super().condition(*data, **keywords)

    @method
    def marginals(self) -> Any:
        """The distribution of each parameter, as a named tuple."""
        ok = self._require_proper()
        return self._parameters(*(None if m is None else m._spoil(ok) for m in self._full()._marginals()))

    def sample(self, key: Array, shape: Shape = ()) -> Any:
        """Reparameterised draws of the parameters, as a named tuple of arrays `(*shape, *batch, *event)`."""
        return _sample(self, key, as_shape(shape))

    @property
    @method
    def mode(self) -> Any:
        """The joint mode of the parameters, as a named tuple."""
        return self._spoil_parameters(self._full()._mode(), 0)

    def log_prob(self, parameters: Any) -> Array:
        """The joint log density of a tuple of parameters, such as `sample` returns."""
        names = self._parameters._fields
        if (
            not isinstance(parameters, tuple)
            or getattr(parameters, "_fields", names) != names
            or len(parameters) != len(names)
        ):
            raise TypeError(f"`parameters` must be a tuple of ({', '.join(names)}), such as `sample` returns.")
        return _log_prob(self, self._parameters(*parameters))

    def summary(self, level: float = 0.95) -> dict[str, Any]:
        """Columns for `pandas.DataFrame`: batch, parameter, mean, sd, and the central interval's lower and upper."""
        if np.ndim(level):
            raise ValueError(f"`level` must be one number, but is {level}.")
        batch, size = self.batch_shape, math.prod(self.batch_shape)
        names, blocks = [], []
        for name, marginal in self.marginals()._asdict().items():
            if marginal is not None:
                columns = np.stack([marginal.mean, marginal.stddev, *marginal.interval(level)])
                event = columns.shape[1 + len(batch) :]
                names += [name + (str(list(index)) if index else "") for index in np.ndindex(event)]
                blocks.append(columns.reshape(4, size, math.prod(event)))
        members = np.fromiter(np.ndindex(batch), object, size) if len(batch) > 1 else np.arange(size)
        table = {"batch": np.repeat(members, len(names)), "parameter": np.tile(names, size)}
        return table | dict(
            zip(("mean", "sd", "lower", "upper"), np.concatenate(blocks, -1).reshape(4, -1), strict=True)
        )

    # What a subclass supplies

    def _marginals(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _predictive(self, *arguments: Any) -> Any:
        raise NotImplementedError

    # What a subclass may replace. The defaults suit a proper family with one parameter.

    def _is_proper(self) -> Array:
        return jnp.array(True)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> tuple[Any, ...]:
        return (self._marginals()[0].sample(key, shape),)

    def _mode(self) -> tuple[Any, ...]:
        return (self._marginals()[0].mode,)

    def _log_prob(self, parameters: Any) -> Array:
        return self._marginals()[0].log_prob(parameters[0])

    def _is_exact_fit(self) -> Array:
        """Whether this posterior has seen no noise under a scale-free prior, which makes the evidence infinite."""
        return jnp.array(False)

    def _row_arguments(self, rows: Rows) -> tuple[Any, ...]:
        """What `_predictive` needs to know of each row."""
        return ()

    def _summarise_each(self, rows: Rows) -> Any:
        """The statistics of each row by itself."""
        raise NotImplementedError

    def _summarise_so_far(self, rows: Rows, over: Running) -> Any:
        """The statistics of each row and those before it."""
        return self._summarise_each(rows)._running(over)

    # Shared

    def _require_proper(self) -> Array:
        message = f"This {type(self).__name__} is improper{{@}}. It needs {self._propriety}: update it with more data."
        return require(self._is_proper(), message)

    def _has_evidence(self) -> Array:
        message = f"An improper prior has no evidence. This {type(self).__name__}{{@}} needs {self._propriety}."
        return require(self._is_proper(), message)

    def _predict(self, *arguments: Any) -> Any:
        ok = self._require_proper()
        return self._predictive(*arguments)._spoil(ok)

    def _spoil_parameters(self, values: tuple[Any, ...], sample_axes: int) -> Any:
        ok, rank = self._require_proper(), sample_axes + len(self.batch_shape)
        return jax.tree.map(lambda v: spoil_events(v, ok, v.ndim - rank), self._parameters(*values))


def _sample_parameters(family: Family, key: Array, shape: tuple[int, ...]) -> Any:
    return family._spoil_parameters(family._full()._sample(key, shape), len(shape))


_sample = method(_sample_parameters, static=("shape",))


@method
def _log_prob(family: Family, parameters: Any) -> Array:
    ok = family._require_proper()
    return spoil(family._log_prob(parameters), ok)


class GaussianFamily(Family):
    """A family for Gaussian observations without features."""

    @method
    def predictive(self, relative_variance: Input = 1.0) -> Any:
        """The distribution of one new observation, which has this multiple of the noise variance."""
        return self._predict(checked_relative_variance(relative_variance))

    def _row_arguments(self, rows: Rows) -> tuple[Any, ...]:
        return (rows.noise_multiple,)

    def _summarise_each(self, rows: Rows) -> Any:
        return self._statistics._each(rows)  # type: ignore[attr-defined]

    def _leave_one_out(self, rows: Rows) -> Any:
        return sequential.leave_one_out(self, rows)


def checked_relative_variance(value: Array) -> Array:
    message = "`relative_variance` must be positive and finite, but holds {}."
    return spoil(value, require(POSITIVE.contains(value), message, value))
