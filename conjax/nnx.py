"""Exact Bayesian last layers for Flax NNX.

A head holds its prior as an `nnx.Param`, which an optimiser trains, and the statistics of the rows it has absorbed as
`Memory`, which an optimiser leaves alone. The losses use the prior and their arguments only, and change nothing.
Predictions use the prior and the memory.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

import conjax as cj

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ImportError('conjax.nnx needs Flax. From a clone of conjax, run: pip install ".[flax]"') from error

__all__ = ["ClassificationHead", "Head", "Memory", "RegressionHead"]


class Memory(nnx.Variable):
    """The sufficient statistics of the rows that a head has absorbed."""


class Head(nnx.Module):
    """What the two heads share. Features are `(n, p)`; `where (n,)` drops rows, such as padding.

    Every loss is a negative log probability, in nats per row.
    """

    def __init__(self, prior: Any, tune: Iterable[str] | None, row: tuple[Array, Array]) -> None:
        self.base = nnx.Variable(prior)
        self.raw: nnx.Param[dict[str, Array]] = nnx.Param(
            {} if tune == () else _strongly_typed(cj.unconstrain(prior, tune))
        )
        self.memory = Memory(_strongly_typed(self._statistics(*row, jnp.array([False]))))

    @property
    def prior(self) -> Any:
        """The prior, as trained so far."""
        base, raw = self.base.get_value(), self.raw.get_value()
        return cj.constrain(base, raw) if raw else base

    @property
    def posterior(self) -> Any:
        """The prior, updated with the rows absorbed."""
        return self.prior.update(self.memory.get_value())

    # Losses

    def evidence_loss(self, features: ArrayLike, targets: ArrayLike, *, where: Any = None) -> Array:
        """The negative log evidence of these rows. On a minibatch it is not an estimate of the full data's."""
        return self._evidence_loss(self._statistics(features, targets, where))

    def full_evidence_loss(
        self, network: Callable[[Array], Array], inputs: ArrayLike, targets: ArrayLike, *, chunk_size: int = 1024
    ) -> Array:
        """`evidence_loss(network(inputs), targets)` and its exact gradient, with one chunk's activations in memory.

        `network` must treat rows independently and change no state: put dropout and batch norm in evaluation mode.
        """
        return self._evidence_loss(self._statistics_in_chunks(network, inputs, targets, chunk_size))

    def leave_one_out_loss(self, features: ArrayLike, targets: ArrayLike, *, where: Any = None) -> Array:
        """The negative log probability of each target, given its features and all the other rows."""
        log_prob = self._leave_one_out(*_masked(where, features, targets), where)
        return -jnp.mean(log_prob, where=where)

    def query_loss(
        self, support: tuple[ArrayLike, ArrayLike], query: tuple[ArrayLike, ArrayLike], *, where: Any = None
    ) -> Array:
        """The negative log probability of each query target, given the support rows.

        Each set is a pair of features and targets. `where` drops query rows.
        """
        log_prob = self._log_prob(self._statistics(*support, None), *_masked(where, *query))
        return -jnp.mean(log_prob, where=where)

    # Memory

    def absorb(self, features: ArrayLike, targets: ArrayLike, *, where: Any = None) -> None:
        """Add rows to the memory."""
        self._remember(self.memory.get_value().merge(self._statistics(features, targets, where)))

    def forget(self, factor: ArrayLike) -> None:
        """Multiply the weight of every row in the memory by `factor`. The prior keeps its weight."""
        self._remember(self.memory.get_value().discount(factor))

    def reset(self) -> None:
        """Empty the memory."""
        self._remember(jax.tree.map(jnp.zeros_like, self.memory.get_value()))

    def refit(
        self, network: Callable[[Array], Array], inputs: ArrayLike, targets: ArrayLike, *, chunk_size: int = 1024
    ) -> None:
        """Replace the memory with all the data, as the network now sees it. Call this after training."""
        self._remember(self._statistics_in_chunks(network, inputs, targets, chunk_size))

    def _remember(self, statistics: Any) -> None:
        self.memory.set_value(_strongly_typed(lax.stop_gradient(statistics)))

    def _statistics_in_chunks(self, network: Callable[[Array], Array], inputs: Any, targets: Any, size: int) -> Any:
        inputs, targets = jnp.asarray(inputs), jnp.asarray(targets)
        if size < 1 or not len(inputs) == len(targets) > 0:
            raise ValueError(
                f"`inputs` and `targets` need the same number of rows, and that and `chunk_size` must be positive, "
                f"but they are {len(inputs)}, {len(targets)} and {size}."
            )
        n, size = len(inputs), min(size, len(inputs))

        def summarise(start: Any) -> Any:
            # The last chunk slides back to stay inside the data, and masks the rows that it then repeats.
            first = jnp.minimum(start, n - size)
            x, y = (lax.dynamic_slice_in_dim(rows, first, size) for rows in (inputs, targets))
            return self._statistics(network(x), y, first + jnp.arange(size) >= start)

        @jax.checkpoint  # the backward pass recomputes each chunk's activations
        def step(total: Any, start: Array) -> tuple[Any, None]:
            return total.merge(summarise(start)), None

        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(summarise, 0))
        return lax.scan(step, empty, jnp.arange(0, n, size))[0]

    def _evidence_loss(self, statistics: Any) -> Array:
        return -self._log_evidence(statistics) / statistics.count.sum()

    # What a head supplies

    def _statistics(self, features: Any, targets: Any, where: Any) -> Any:
        raise NotImplementedError

    def _log_evidence(self, statistics: Any) -> Array:
        raise NotImplementedError

    def _log_prob(self, statistics: Any, features: Array, targets: Array) -> Array:
        raise NotImplementedError

    def _leave_one_out(self, features: Array, targets: Array, where: Any) -> Array:
        raise NotImplementedError


class RegressionHead(Head):
    """Bayesian linear regression on a network's features, with unknown noise. Calling it gives Student-t predictions.

    Args:
        in_features: the number of features, p.
        out_features: `None` for targets `(n,)`, or k for targets `(n, k)` with correlated noise.
        prior: any regression prior. The default suits targets of unit scale: independent zero-mean coefficients, a
            weak prior on the noise, and a flat intercept.
        tune: the prior's fields to train, as for `cj.unconstrain`; `()` trains none. For the default prior they are
            the scale of the coefficients and that of the noise.
    """

    def __init__(
        self, in_features: int, out_features: int | None = None, *, prior: Any = None, tune: Iterable[str] | None = None
    ) -> None:
        p, k = in_features, out_features
        if prior is None and k is None:
            prior = cj.Ridge(1.0, noise_variance=cj.InverseGamma(1.0, 1.0))
            tune = ("penalty", "noise_variance.beta") if tune is None else tune
        elif prior is None and k is not None:
            prior = cj.NormalInverseWishartRegression.from_covariance(
                jnp.zeros((p, k)), jnp.eye(p), k + 1.0, 2 * jnp.eye(k), fit_intercept=True
            )
            tune = ("covariance_ratio", "scale") if tune is None else tune
        super().__init__(prior, tune, (jnp.zeros((1, p)), jnp.zeros(1 if k is None else (1, k))))

    def __call__(self, features: ArrayLike) -> Any:
        """The predictive distribution of each row's target. A flat intercept needs one absorbed row first."""
        return self.posterior.predictive(features)

    def _statistics(self, features: Any, targets: Any, where: Any) -> Any:
        return self.base.get_value().statistics(features, targets, where=where)

    def _log_evidence(self, statistics: Any) -> Array:
        return self.prior.log_marginal_likelihood(statistics).sum()

    def _log_prob(self, statistics: Any, features: Array, targets: Array) -> Array:
        return self.prior.update(statistics).predictive(features).log_prob(targets)

    def _leave_one_out(self, features: Array, targets: Array, where: Any) -> Array:
        return self.prior.leave_one_out(features, targets, where=where).log_prob(targets)


class ClassificationHead(Head):
    """A Gaussian for each class, under one normal-inverse-Wishart prior. Calling it gives class log probabilities.

    Targets are integer labels `(n,)`. The evidence is that of the features and labels together, so a network can raise
    it without limit by shrinking its features: train a network on `leave_one_out_loss` or `query_loss` instead.

    Args:
        in_features: the number of features, d.
        num_classes: labels run from 0 to `num_classes - 1`.
        prior: a `NormalInverseWishart`. The default suits features of unit scale.
        tune: the prior's fields to train, as for `cj.unconstrain`; `()` trains none. The default is all.
        concentration: the pseudo-count of each class, in a Dirichlet prior on their frequencies.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        prior: Any = None,
        tune: Iterable[str] | None = None,
        concentration: float = 1.0,
    ) -> None:
        d = in_features
        if not concentration > 0:
            raise ValueError(f"`concentration` must be positive, but is {concentration}.")
        if prior is None:
            prior = cj.NormalInverseWishart(jnp.zeros(d), 1.0, 2.0 * d + 1, d * jnp.eye(d))
        self.num_classes, self.concentration = num_classes, concentration
        super().__init__(prior, tune, (jnp.zeros((1, d)), jnp.zeros(1, int)))

    def __call__(self, features: ArrayLike) -> Array:
        """The log probability of each class, `(n, num_classes)`."""
        return jax.nn.log_softmax(self._logits(self.memory.get_value(), jnp.asarray(features)))

    def _logits(self, statistics: Any, features: Array) -> Array:
        likelihood = self.prior.update(statistics).predictive().log_prob(features[..., None, :])
        return likelihood + jnp.log(statistics.count + self.concentration)

    def _statistics(self, features: Any, targets: Any, where: Any) -> Any:
        return self.base.get_value().statistics(features, groups=targets, num_groups=self.num_classes, where=where)

    def _log_evidence(self, statistics: Any) -> Array:
        count, alpha = statistics.count, jnp.full_like(statistics.count, self.concentration)
        log_beta = lambda a: lax.lgamma(a).sum() - lax.lgamma(a.sum())
        return self.prior.log_marginal_likelihood(statistics).sum() + log_beta(alpha + count) - log_beta(alpha)

    def _log_prob(self, statistics: Any, features: Array, targets: Array) -> Array:
        return _log_prob_of(targets, self._logits(statistics, features))

    def _leave_one_out(self, features: Array, targets: Array, where: Any) -> Array:
        # Leaving a row out changes only its own class, whose density and count replace that row's logit.
        statistics = self._statistics(features, targets, where)
        without = self.prior.leave_one_out(features, groups=targets, num_groups=self.num_classes, where=where)
        own = without.log_prob(features) + jnp.log(jnp.maximum(statistics.count[targets] - 1, 0) + self.concentration)
        is_own = targets[:, None] == jnp.arange(self.num_classes)
        return _log_prob_of(targets, jnp.where(is_own, own[:, None], self._logits(statistics, features)))


def _log_prob_of(labels: Array, logits: Array) -> Array:
    """The log probability of each label, and NaN for one that is no class."""
    if labels.shape != logits.shape[:-1]:
        raise ValueError(f"`targets` must be labels of shape {logits.shape[:-1]}, but has shape {labels.shape}.")
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
    return jnp.where(labels < 0, jnp.nan, chosen)


def _masked(where: Any, features: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    """Zero the dropped rows, so that what they held reaches no gradient."""
    keep = True if where is None else jnp.asarray(where)
    x, y = (jnp.where(keep, rows.T, jnp.zeros((), rows.dtype)).T for rows in map(jnp.asarray, (features, targets)))
    return x, y


def _strongly_typed(tree: Any) -> Any:
    """State whose weak types changed after the first step would compile that step a second time."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), tree)
