"""Regress on 100 million rows in float32 at constant memory: summarise each chunk, and merge the summaries.

Data: simulated, a chunk at a time. Usage: python out_of_core.py [rows]
"""

import resource
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

import conjax as cj

rows, chunk = int(sys.argv[1]) if sys.argv[1:] else 100_000_000, 250_000
truth, rng = np.array([1.0, -2.0, 0.5, 0.0], np.float32), np.random.default_rng(0)
prior = cj.Ridge()


def read():
    """Stands in for a file or a database."""
    for start in range(0, rows, chunk):
        X = rng.standard_normal((min(chunk, rows - start), len(truth)), np.float32)
        yield X, 10 + X @ truth + rng.standard_normal(len(X), np.float32)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


total, history = None, []
for X, y in tqdm(read(), total=-(-rows // chunk), unit="chunk"):
    part = prior.statistics(X, y)
    total = part if total is None else total.merge(part)
    coefficients = jax.device_get(prior.update(total).marginals().coefficients)
    error, sd = np.abs(coefficients.loc - truth).max(), float(coefficients.stddev.max())
    history.append((float(total.count), error, sd, peak_megabytes()))

count, error, sd, memory = np.transpose(history)
print(f"rows: {count[-1]:.0f}")
print(f"largest error in a coefficient: {error[-1]:.1e}")
print(f"posterior standard deviation: {sd[-1]:.1e}")
print(f"peak memory after a tenth of the rows: {memory[len(memory) // 10]:.0f} MB")
print(f"peak memory at the end: {memory[-1]:.0f} MB")

_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
left.loglog(count, error, label="largest error in a coefficient")
left.loglog(count, sd, label="posterior standard deviation")
left.set(xlabel="rows")
left.legend()
right.plot(count, memory)
right.set(xlabel="rows", ylabel="peak memory (MB)", ylim=(0, 1.2 * memory[-1]))
plt.savefig("out_of_core.png")
