"""Empirical Bayes: the prior that makes the data most probable."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from conjax._core.checks import is_concrete
from conjax._core.inputs import Input, as_array, cast_to, float_dtype
from conjax._evidence.constraints import tuned_names
from conjax._evidence.search import Fit, Search
from conjax._evidence.traced import Traced
from conjax._families.model import Model
from conjax._statistics.rows import DataKeywords


def maximize_evidence(
    prior: Model | Callable[[Any], Model],
    *data: Input,
    tune: str | Iterable[str] | None = None,
    init: Any = None,
    log_hyperprior: Callable[[Any], Array] | None = None,
    optimizer: Any = None,
    max_steps: int = 1000,
    **keywords: Unpack[DataKeywords],
) -> Fit:
    """Tune a prior to maximise the log evidence, summed over the batch.

    It works under `jit` and `vmap`, and `grad` differentiates through the optimum. A fit that has not converged warns.

    Args:
        prior: a family or structured prior. A field keeps its shape, so a scalar is shared by all members. Or a
            function from a PyTree of unconstrained arrays to a prior.
        *data: as for `update`, with the same keywords; or statistics. It is read once.
        tune: the constructor arguments to tune. The default is all but the known quantities.
        init: where a `prior` given as a function starts.
        log_hyperprior: a function of the prior, added to the evidence.
        optimizer: any optax optimiser. The default is Newton's method, from the best of several starts.
        max_steps: the most points to try.
    """
    if isinstance(max_steps, bool) or not isinstance(max_steps, int | np.integer) or max_steps < 0:
        raise ValueError(f"`max_steps` must be a non-negative integer, but is {max_steps!r}.")
    names: tuple[str, ...] = ()
    build = hyperprior = None
    if isinstance(prior, Model | type) or not callable(prior):
        if init is not None:
            raise TypeError("`init` is for a prior given as a function. A family starts from its own fields.")
        model: Any = prior
        names = tuned_names(model, tune)
        if "g" in names and model.g is None:
            model = model._with(g=jnp.asarray(1.0))
    else:
        if init is None or tune is not None:
            raise TypeError("A prior given as a function needs `init`, and takes no `tune`: all of `init` is tuned.")
        init = jax.tree.map(lambda leaf: as_array("init", leaf), init)
        init = cast_to(init, float_dtype(init))
        tuned_names(model := prior(init), None)
        build = Traced(prior, init)
    if log_hyperprior is not None:
        hyperprior = Traced(log_hyperprior, cast_to(model, float_dtype(model)))

    constants = [None if traced is None else traced.release_constants() for traced in (build, hyperprior)]
    search = Search(names, build, hyperprior, optimizer, int(max_steps))
    fit, collapsed = model._run(search, data, keywords, init, constants)
    if is_concrete(fit.converged):
        _warn(fit, collapsed)
    return fit


def _warn(fit: Fit, collapsed: Array) -> None:
    if not fit.converged:
        message = (
            f"The evidence has not converged after {int(fit.steps)} steps. It may be unbounded, as for a constant "
            "target or for identical rows within groups: then fix the noise, or give it a prior. If not, raise "
            "`max_steps`."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    elif collapsed:
        message = (
            "The evidence is highest with no prior variance, as the members differ no more than their noise explains. "
            "The posterior intervals then have no width: use `log_hyperprior` to keep them honest."
        )
        warnings.warn(message, UserWarning, stacklevel=3)
