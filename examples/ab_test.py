"""Shrink the conversion rates of 200 A/B arms, and give each arm its probability of being the best.

Data: simulated, so that the truth is known. The arms have between 30 and 10,000 visitors.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import conjax as cj
from conjax import plot

rng, n = np.random.default_rng(0), 200
truth, visitors = rng.beta(20, 380, n), np.geomspace(30, 10_000, n).astype(int)
conversions = rng.binomial(visitors, truth)

fit = cj.maximize_evidence(cj.BetaProbability(1.0, 1.0), conversions[:, None], visitors[:, None])
print(f"learned prior: Beta({fit.prior.alpha:.1f}, {fit.prior.beta:.1f}), truly Beta(20, 380)")

arms = pd.DataFrame({"visitors": visitors, "truth": truth, "raw": conversions / visitors})
arms["shrunken"] = fit.posterior.marginals().probability.mean
winners = fit.posterior.sample(jax.random.key(0), (10_000,)).probability.argmax(1)
arms["P(best)"] = np.bincount(winners, minlength=n) / len(winners)
leaders = arms.nlargest(5, "P(best)")
print(leaders.rename_axis("arm").reset_index().to_string(index=False, float_format="%.3f"))
for name in ("raw", "shrunken"):
    print(f"{name} rates, root mean squared error: {np.sqrt(np.mean((arms[name] - truth) ** 2)):.4f}")

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
plot.shrinkage(arms.raw, arms.shrunken, visitors, prior_mean=fit.prior.marginals().probability.mean, ax=left)
left.set(xlabel="visitors", ylabel="conversion rate")
labels = [f"arm {arm}: {chance:.0%}" for arm, chance in leaders["P(best)"].items()]
plot.density(fit.posterior[leaders.index.to_numpy()], ax=right, label=labels)
right.set(xlabel="conversion rate")
right.legend(title="chance of being best")
plt.savefig("ab_test.png")
