"""The methods that take data, written once for every family and structured prior."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, Unpack

import jax.numpy as jnp
from jax import Array

from conjax._core.inputs import Input, as_array
from conjax._core.tree import Spec, Tree, broadcast_batches
from conjax._families import actions, sequential
from conjax._statistics.base import Statistics
from conjax._statistics.rows import Column, DataKeywords, Rows, count_groups, read


class Model(Tree):
    """A prior with its likelihood.

    A subclass names its data in `_columns`, and supplies `_update` and `_log_evidence` as formulas of its statistics.
    Every method that takes data also takes these keywords:

    - `weights (..., n)`: frequency weights; 2 means the row twice.
    - `relative_variance (..., n)`: for Gaussian data, the row's multiple of the noise variance.
    - `where (..., n)`: `False` drops the row, whatever it holds.
    - `groups (n,)` and `num_groups`: integer ids, which add a last batch axis.
    """

    _columns: ClassVar[tuple[Column, ...]]
    _statistics: ClassVar[type[Statistics]]
    _is_gaussian: ClassVar[bool] = True
    _has_matrices: ClassVar[bool] = False
    _needs_batched_data: ClassVar[bool] = True

    def update(self, *data: Input, **keywords: Unpack[DataKeywords]) -> Any:
        """The posterior, given rows of data or their statistics."""
        return self._run(actions.update, data, keywords)

    def log_marginal_likelihood(self, *data: Input, **keywords: Unpack[DataKeywords]) -> Array:
        """ln p(data), the evidence, for each batch member. On a posterior it is the density of further data."""
        return self._run(actions.log_evidence, data, keywords)

    def condition(self, *data: Input, **keywords: Unpack[DataKeywords]) -> tuple[Any, Array]:
        """`update` and `log_marginal_likelihood` in one pass. It has the signature of a `lax.scan` step."""
        return self._run(actions.condition, data, keywords)

    def statistics(self, *data: Input, **keywords: Unpack[DataKeywords]) -> Any:
        """Sufficient statistics, which can be merged, and then stand in for the data."""
        return self._run(actions.statistics_of, data, keywords)

    def leave_one_out(self, *data: Input, **keywords: Unpack[DataKeywords]) -> Any:
        """Predictive distributions `(..., n)`: each row given all the others of its group. Improper ones are NaN."""
        return self._run(actions.leave_one_out, data, keywords)

    def one_step_ahead(self, *data: Input, discount: Input = 1.0, **keywords: Unpack[DataKeywords]) -> Any:
        """Predictive distributions `(..., n)`: each row given the earlier ones of its group. Improper ones are NaN.

        The previous row has weight 1, the one before it `discount`, and so on. The prior is never discounted.
        """
        forgets = type(discount) not in (int, float) or discount != 1
        return self._run(actions.one_step_ahead, data, keywords, as_array("discount", discount) if forgets else None)

    def _run(self, action: Callable[..., Any], data: tuple[Input, ...], keywords: Any, *extra: Any) -> Any:
        if data and isinstance(data[0], Statistics):
            if len(data) > 1 or any(value is not None for value in keywords.values()):
                raise TypeError("Statistics take no other data or keywords. Pass those to `statistics` instead.")
            if action in (actions.leave_one_out, actions.one_step_ahead):
                raise TypeError("Predicting each row needs the rows themselves, not their statistics.")
            return actions.run(self, data[0], extra, action, None)
        rows = read(self._columns, data, keywords)
        if rows.relative_variance is not None and not self._is_gaussian:
            raise TypeError(f"`relative_variance` is for Gaussian data, not {type(self).__name__}. See `weights`.")
        batch_shape = () if rows.groups is None else self.batch_shape
        return actions.run(
            self, rows, extra, action, count_groups(rows.groups, keywords.get("num_groups"), batch_shape)
        )

    # What a subclass supplies

    def _update(self, statistics: Any) -> Any:
        raise NotImplementedError

    def _log_evidence(self, statistics: Any) -> Array:
        raise NotImplementedError

    def _starts(self, statistics: Any) -> list[dict[str, Array]]:
        """Values for the fields, drawn from the data, for `maximize_evidence` to start from.

        A field that grows `per` another is given as their ratio. The first start may add a `unit` for locations.
        """
        raise NotImplementedError

    def _leave_one_out(self, rows: Rows) -> Any:
        raise NotImplementedError

    # What a subclass may replace

    def _summarise(self, rows: Rows) -> Any:
        return self._statistics._of(rows)

    def _summarise_for_self(self, rows: Rows, evidence: bool = False) -> Any:
        """Statistics for this prior alone, and so no more precise than its update, and perhaps its `evidence`, need."""
        return self._summarise(rows)

    def _accept(self, statistics: Statistics) -> Any:
        """Check statistics that were given in place of data."""
        if not isinstance(statistics, self._statistics):
            raise TypeError(
                f"{type(self).__name__} takes {self._statistics.__name__}, not {type(statistics).__name__}."
            )
        mine, theirs = self._data_sizes(), statistics._sizes()
        if any(mine.get(letter, size) != size for letter, size in theirs.items()):
            raise ValueError(f"The statistics have sizes {theirs}, but this {type(self).__name__} needs {mine}.")
        broadcast_batches({"family": self.batch_shape, "statistics": statistics.batch_shape})
        return statistics

    def _data_sizes(self) -> dict[str, int]:
        return self._sizes()

    def _has_evidence(self) -> Array:
        """Whether the evidence exists. A requirement says why not."""
        return jnp.array(True)

    def _condition(self, statistics: Any) -> tuple[Any, Array]:
        return self._update(statistics), self._log_evidence(statistics)

    def _evidence_function(self, statistics: Any, names: tuple[str, ...]) -> Callable[[Any], Array]:
        """The evidence of priors that differ from this one in the named fields, for evaluating many times."""
        return lambda prior: prior._log_evidence(statistics)

    def _reusable(self, statistics: Any) -> Any:
        """The statistics in the form that is quickest to use many times."""
        return statistics

    def _tunable(self) -> dict[str, Spec]:
        """The constructor's arguments that `maximize_evidence` can tune."""
        return {name: self._specs[name] for name in self._arguments()}

    def _retuned(self, values: dict[str, Any]) -> Self:
        return self._with(**values)

    def _maximize(self, statistics: Any, names: tuple[str, ...], max_steps: int) -> Any:
        """The `Optimum` by a method of the model's own, or `None` to use the general one."""
        return None

    def _one_step_ahead(self, rows: Rows, discount: Array | None) -> Any:
        return sequential.predict(self, rows, sequential.earlier(self, rows, discount))
