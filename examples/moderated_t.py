"""Moderated t statistics, as in limma (Smyth, 2004): 20,000 genes share one design and one prior on their variances.

Data: simulated, so that the truth is known. Three treated samples face three controls, and 10% of genes respond.
"""

import matplotlib.pyplot as plt
import numpy as np

import conjax as cj
from conjax import plot

rng = np.random.default_rng(0)
genes, treated = 20_000, np.repeat([0.0, 1.0], 3)
responds = rng.random(genes) < 0.1
noise = np.sqrt(0.2 / rng.gamma(3.0, size=(genes, 1)))
X, y = treated[:, None], np.outer(responds * rng.normal(size=genes), treated) + noise * rng.normal(size=(genes, 6))

fit = cj.maximize_evidence(cj.Ridge(flat=True, noise_variance=cj.InverseGamma(1.0, 1.0)), X, y, tune="noise_variance")
print(f"prior degrees of freedom: {2 * fit.prior.noise_variance.alpha:.2f} (truly 6)")


def p_values(posterior):
    """With flat coefficients, the posterior's tail beyond zero is the t test's p value."""
    effect = posterior.marginals().coefficients.marginal(0)
    return 2 * np.minimum(effect.cdf(0.0), effect.sf(0.0))


def benjamini_hochberg(p, rate=0.05):
    ordered = np.sort(p)
    return p <= ordered[ordered <= rate * np.arange(1, len(p) + 1) / len(p)].max(initial=0)


_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for name, posterior in {"ordinary": cj.Ridge(flat=True).update(X, y), "moderated": fit.posterior}.items():
    p = p_values(posterior)
    found = benjamini_hochberg(p)
    print(f"{name} t, share of null genes with p < 0.05: {np.mean(p[~responds] < 0.05):.4f}")
    print(f"{name} t, discoveries at a 5% false discovery rate: {found.sum()} ({np.sum(found & ~responds)} false)")
    right.plot(np.cumsum(~responds[np.argsort(p)])[:1500], label=name)

left.hist(noise**2, np.linspace(0, 1, 100), density=True, color="0.8", label="true variances")
plot.density(fit.prior.noise_variance, ax=left, label="learned prior")
left.set(xlabel="variance of a gene", xlim=(0, 0.5))
right.set(xlabel="genes chosen", ylabel="false discoveries among them")
left.legend()
right.legend()
plt.savefig("moderated_t.png")
