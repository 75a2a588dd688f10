"""Pictures of posteriors, shrinkage and predictions. Each draws on `ax`, or the current axes, and returns it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

import conjax as cj

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ImportError('conjax.plot needs Matplotlib. From a clone of conjax, run: pip install ".[plot]"') from error

__all__ = ["band", "contours", "density", "shrinkage"]

_POINTS = 256


def density(source: Any, parameter: str | None = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw a marginal density, with one curve for each batch member and coordinate.

    Args:
        source: a family, or a distribution.
        parameter: which of a family's `marginals()` to draw. The default is the first.
        **style: for `Axes.plot`.
    """
    if hasattr(source, "marginals"):
        marginals = {name: value for name, value in source.marginals()._asdict().items() if value is not None}
        parameter = parameter or next(iter(marginals))
        if parameter not in marginals:
            raise ValueError(f"`parameter` is {parameter!r}, but this family's parameters are {tuple(marginals)}.")
        source = marginals[parameter]
    x, y = (np.hstack(part) for part in zip(*map(_curves, _coordinates(source)), strict=True))
    ax = ax or plt.gca()
    ax.plot(x, y, **style)
    ax.set(xlabel=parameter or ax.get_xlabel(), ylabel="density")
    return ax


def contours(family: Any, levels: Sequence[float] = (0.5, 0.9, 0.99), *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw the joint density of a mean and a variance (or precision), as contours that enclose these probabilities.

    Args:
        family: one NormalGamma, NormalInverseChiSquared or NormalInverseGamma.
        **style: for `Axes.contour`.
    """
    if not isinstance(family, cj.NormalGamma | cj.NormalInverseChiSquared | cj.NormalInverseGamma):
        raise TypeError(f"`family` must have a scalar mean and variance, but is a {type(family).__name__}.")
    if family.batch_shape:
        raise ValueError(f"`family` has batch shape {family.batch_shape}. Draw one member, such as `family[0]`.")
    if not all(0 < level < 1 for level in levels):
        raise ValueError(f"`levels` must be probabilities between 0 and 1, but is {levels}.")
    # The contour that encloses 90% lies at the height which 90% of draws exceed.
    draws = family.sample(jax.random.key(0), 50_000)
    heights, levels = np.asarray(family.log_prob(draws)), sorted(set(levels), reverse=True)
    thresholds = np.quantile(heights, 1 - np.array(levels))
    inside = np.array(draws)[:, heights >= thresholds[0]]
    margin = 0.05 * np.ptp(inside, axis=1)
    low, high = inside.min(1) - margin, inside.max(1) + margin
    low[1] = max(low[1], inside[1].min() / 2)
    grid = np.meshgrid(*np.linspace(low, high, _POINTS, axis=1))

    ax = ax or plt.gca()
    style.setdefault("linestyles", "solid")
    lines = ax.contour(*grid, family.log_prob(tuple(grid)), thresholds, **style)
    ax.clabel(lines, fmt={height: f"{100 * level:g}%" for height, level in zip(thresholds, levels, strict=True)})
    ax.set(xlabel=draws._fields[0], ylabel=draws._fields[1])
    return ax


def shrinkage(
    raw: ArrayLike, shrunken: ArrayLike, sizes: ArrayLike, *, prior_mean: Any = None, ax: Axes | None = None
) -> Axes:
    """Join each group's raw estimate to its shrunken one, against the size of the group on a log scale."""
    raw, shrunken, sizes = (np.asarray(values, float) for values in (raw, shrunken, sizes))
    if raw.ndim != 1 or not raw.shape == shrunken.shape == sizes.shape:
        raise ValueError(
            "`raw`, `shrunken` and `sizes` must each hold one number per group, but have shapes "
            f"{raw.shape}, {shrunken.shape} and {sizes.shape}."
        )
    area = np.clip(10_000 / max(len(raw), 1), 6, 30)
    ax = ax or plt.gca()
    ax.vlines(sizes, raw, shrunken, color="0.85", linewidth=0.6, zorder=1)
    ax.scatter(sizes, raw, area, facecolors="none", edgecolors="C1", linewidths=0.7, label="raw")
    ax.scatter(sizes, shrunken, area, color="C0", linewidths=0, label="shrunken")
    if prior_mean is not None:
        ax.axhline(float(prior_mean), color="black", linewidth=0.8, linestyle="--", label="prior mean")
    ax.set(xscale="log", xlabel="group size", ylabel="estimate")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.legend()
    return ax


def band(
    x: ArrayLike, predictive: Any, levels: Sequence[float] = (0.5, 0.95), *, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw the median of a distribution at each `x`, inside its central intervals.

    Args:
        x: `(m,)` positions, in any order.
        predictive: scalar distributions `(m,)`, such as `predictive(X)` or `one_step_ahead(...)` returns.
        **style: for `Axes.plot`.
    """
    x = np.asarray(x)
    if x.ndim != 1 or predictive.batch_shape != x.shape or not hasattr(predictive, "quantile"):
        raise ValueError(
            f"`predictive` must hold one scalar distribution for each `x`, but `x` has shape {x.shape} and "
            f"`predictive` is a {type(predictive).__name__} of batch shape {predictive.batch_shape}."
        )
    order = np.argsort(x, kind="stable")
    ax = ax or plt.gca()
    (line,) = ax.plot(x[order], np.asarray(predictive.quantile(0.5))[order], **style)
    for level in levels:
        lower, upper = np.array(predictive.interval(level))[:, order]
        ax.fill_between(x[order], lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    return ax


def _coordinates(distribution: Any) -> list[Any]:
    """The scalar distribution of each coordinate."""
    if hasattr(distribution, "quantile"):
        return [distribution]
    if isinstance(distribution, cj.Dirichlet):
        alpha = distribution.concentration
        return [cj.Beta(alpha, alpha.sum(-1, keepdims=True) - alpha)]
    if isinstance(distribution, cj.MultivariateNormal | cj.MultivariateStudentT):
        return [distribution.marginal(i) for i in range(distribution.loc.shape[-1])]
    raise TypeError(f"`source` must describe scalars or vectors, but is a {type(distribution).__name__}.")


def _curves(distribution: Any) -> tuple[np.ndarray, np.ndarray]:
    """Positions and densities, with a column for each batch member."""
    lower, upper = np.array(distribution.interval(0.998))
    x = np.linspace(lower, upper, _POINTS)
    if isinstance(distribution, cj.BetaBinomial | cj.NegativeBinomial):
        x = x.round()
    return x.reshape(_POINTS, -1), np.exp(distribution.log_prob(x)).reshape(_POINTS, -1)
