"""Few-shot classification: learn from the digits 0 to 4 how classes vary, then tell 5 to 9 apart from a few examples.

Data: 1,797 handwritten digits (Alpaydin and Kaynak, 1998), from scikit-learn. Usage: python few_shot.py [episodes]
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

from conjax.nnx import ClassificationHead

episodes, rng = int(sys.argv[1]) if sys.argv[1:] else 100, np.random.default_rng(0)
images, digit = load_digits(return_X_y=True)
images = (images - images[digit < 5].mean(0)) / images[digit < 5].std()
labels = np.tile(np.arange(5), 20)  # any first 5k rows hold k of each class


def episode(digits):
    """20 support images and 20 query images of each digit."""
    rows = np.stack([rng.choice(np.flatnonzero(digit == d), 40, replace=False) for d in digits], 1)
    return images[rows].reshape(2, len(labels), -1)


@nnx.jit
def step(head, optimizer, support, query):
    loss = lambda head: head.query_loss((support[:25], labels[:25]), (query, labels))
    optimizer.update(head, nnx.grad(loss)(head))


@nnx.jit
def classify(head, support, query, where):
    head.reset()
    head.absorb(support, labels, where=where)
    return head(query).argmax(-1)


def nearest_mean(support, query):
    means = support.reshape(-1, 5, support.shape[-1]).mean(0)
    return np.linalg.norm(query[:, None] - means, axis=-1).argmin(-1)


head = ClassificationHead(images.shape[1], num_classes=5, tune=("kappa", "df", "scale"))
optimizer = nnx.Optimizer(head, optax.adam(1e-3), wrt=nnx.Param)
for _ in range(episodes):
    jax.block_until_ready(step(head, optimizer, *episode(range(5))))

shots, tests = [1, 2, 5, 10, 20], [episode(range(5, 10)) for _ in range(episodes)]
_, ax = plt.subplots(figsize=(6.5, 4), layout="constrained")
for name, method in {
    "nearest class mean": lambda support, query, n: nearest_mean(support[:n], query),
    "conjugate head": lambda support, query, n: classify(head, support, query, np.arange(len(labels)) < n),
}.items():
    accuracy = [np.mean([method(*test, 5 * k) == labels for test in tests]) for k in shots]
    for k, value in zip(shots, accuracy, strict=True):
        print(f"{name}, {k}-shot accuracy: {value:.3f}")
    ax.plot(shots, accuracy, "o-", label=name)
ax.set(title="Five digits never seen in training", xlabel="examples of each digit", ylabel="accuracy", xticks=shots)
ax.legend()
plt.savefig("few_shot.png")
