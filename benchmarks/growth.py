"""How time and memory grow at ten times each size, in rows, groups and batch. Linear growth is a factor of 10.

python benchmarks/growth.py
"""

import harness
import jax
import speed
import sweep

METHODS = "evidence", "leave_one_out", "one_step_ahead"


def table(scale):
    for workload in speed.WORKLOADS:
        yield from workload(lambda n: n * scale)


def grouped(scale):
    """The methods that the table leaves out, on rows in groups."""
    for model, method, setting in sweep.chosen(
        ["NormalGamma", "NormalInverseWishart", "NormalInverseGammaRegression", "groups", *METHODS],
        everything=False,
    ):
        contest = method(sweep.Problem(model, setting, scale))
        yield contest._replace(name=f"{type(model).__name__}, {method.__name__}, groups")


def measure(contests):
    for contest in contests:
        if not contest.name.startswith("The same") or "counts" in contest.name:  # other ways in, and more columns
            yield harness.run(contest._replace(rivals={}), rest=0)
            jax.clear_caches()


if __name__ == "__main__":
    print("| Workload | Time | Memory |\n|---|--:|--:|")
    for contests in (table, grouped):
        for small, large in zip(list(measure(contests(1))), measure(contests(10)), strict=True):
            memory = f"{large.memory / small.memory:.1f}" if small.memory else ""
            print(f"| {small.name} | {large.seconds / small.seconds:.1f} | {memory} |", flush=True)
