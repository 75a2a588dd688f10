"""Time contenders side by side, after checking that they agree."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Contest(NamedTuple):
    """Functions of the same arguments. Each returns the answer to compare, then anything else that it computes."""

    name: str
    arguments: tuple
    ours: Callable
    rivals: dict[str, Callable]
    tolerance: float = 1e-3  # relative to the largest element of the answer


class Result(NamedTuple):
    name: str
    seconds: float
    first_call: float
    memory: float | None
    ratios: dict[str, float]


def _call(function: Callable, arguments: tuple) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result[0] if isinstance(result, tuple) else result


def _memory(contest: Contest) -> float | None:
    """The peak bytes of our compiled program beyond its inputs, as XLA reports them."""
    if not hasattr(contest.ours, "lower"):
        return None
    analysis = contest.ours.lower(*contest.arguments).compile().memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def run(contest: Contest, seconds: float = 0.5, rest: float = 0.15) -> Result:
    """Median warm times. Contenders take turns in three rounds, so that a drifting machine favours none."""
    first_call, want = _call(contest.ours, contest.arguments)
    for name, rival in contest.rivals.items():
        error = np.abs(np.asarray(_call(rival, contest.arguments)[1]) - np.asarray(want)).max()
        if not error <= contest.tolerance * np.abs(want).max():
            raise AssertionError(f"{contest.name}: {name} differs from conjax by {error:.3g}")
    times: dict[str, list[float]] = {}
    for _ in range(3):
        for name, function in ({"conjax": contest.ours} | contest.rivals).items():
            time.sleep(rest)  # OpenBLAS threads spin for a while after their last job
            end = time.perf_counter() + seconds / 3
            while True:
                times.setdefault(name, []).append(_call(function, contest.arguments)[0])
                if time.perf_counter() > end:
                    break
    medians = {name: statistics.median(values) for name, values in times.items()}
    ours = medians.pop("conjax")
    return Result(contest.name, ours, first_call, _memory(contest), {name: t / ours for name, t in medians.items()})


def print_header() -> None:
    print(
        f"jax {jax.__version__}, Python {platform.python_version()}, {jax.devices()[0].device_kind}",
        f"with {os.cpu_count()} cores\n",
    )
    print("| Workload | conjax, ms | Plain JAX | Libraries | First call, s | Peak, MB |\n|---|--:|--:|---|--:|--:|")


def print_row(result: Result) -> None:
    plain = f"{result.ratios['JAX']:.1f}x" if "JAX" in result.ratios else ""
    others = ", ".join(f"{ratio:.1f}x {name}" for name, ratio in result.ratios.items() if name != "JAX")
    memory = "" if result.memory is None else f"{result.memory / 1e6:.0f}"
    print(
        f"| {result.name} | {result.seconds * 1e3:.3g} | {plain} | {others} | {result.first_call:.1f} | {memory} |",
        flush=True,
    )


def print_means(results: list[Result]) -> None:
    plain = [r.ratios["JAX"] for r in results if "JAX" in r.ratios]
    libraries = [min(rest) for r in results if (rest := [v for name, v in r.ratios.items() if name != "JAX"])]
    for name, ratios in (("plain JAX", plain), ("the fastest library", libraries)):
        if ratios:
            print(f"\nGeometric mean over {name}: {statistics.geometric_mean(ratios):.1f}x; least {min(ratios):.1f}x")
