"""How often `maximize_evidence` finds the optimum in float32, and how often it wrongly says that it has.

    python benchmarks/study.py [problems per kind and size, default 22] [kinds]

Each problem has random hyperparameters, observations scaled by 1e-6 to 1e6, and a random start. The judge is SciPy's
L-BFGS-B in float64 on the same rounded data, from the fit's answer, from the truth and from two random points near it.
A problem is solved if the fit is within 1e-4 nats of the best of these. ARD has many maxima, so it is judged from its
own answer alone, and is also compared with the penalties that scikit-learn finds.
"""

import sys
import warnings

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats
from sklearn.linear_model import ARDRegression

import conjax as cj


def wild(rng, decades=4, size=None):
    return 10 ** rng.uniform(-decades, decades, size)


def ragged(rng, groups, n):
    return {"where": np.arange(n) < rng.integers(2, n + 1, (groups, 1))}


def normal_mean(rng, groups, unit):
    loc, v = 5 * rng.normal(), wild(rng, 2)
    x = loc + np.sqrt(v) * rng.normal(size=(groups, 1)) + rng.normal(size=(groups, 6))
    truth, start = cj.NormalMean(unit * loc, unit**2 * v, unit**2), cj.NormalMean(rng.normal(), *wild(rng, size=2))
    return truth, start, (unit * x,), ragged(rng, groups, 6) | {"tune": ("loc", "variance", "noise_variance")}


def scale_mixture(rng, groups):
    alpha = 10 ** rng.uniform(0, 3)
    return alpha, np.sqrt(alpha / rng.gamma(alpha, size=(groups, 1)))


def gamma_precision(rng, groups, unit):
    alpha, sd = scale_mixture(rng, groups)
    x = unit * sd * rng.normal(size=(groups, 6))
    return cj.GammaPrecision(alpha, alpha * unit**2, 0), cj.GammaPrecision(*wild(rng, size=2), 0), (x,), {}


def normal_gamma(rng, groups, unit):
    (alpha, sd), kappa, loc = scale_mixture(rng, groups), wild(rng, 2), 5 * rng.normal()
    x = unit * (loc + sd * (rng.normal(size=(groups, 1)) / np.sqrt(kappa) + rng.normal(size=(groups, 6))))
    cls = cj.NormalGamma if groups < 100 else cj.NormalInverseChiSquared
    start = cj.NormalGamma(rng.normal(), *wild(rng, size=3))
    return (
        cj.NormalGamma(unit * loc, kappa, alpha, alpha * unit**2).to(cls),
        start.to(cls),
        (x,),
        ragged(rng, groups, 6),
    )


def covariance(rng, d):
    return stats.wishart.rvs(d + 2, np.eye(d) / d, random_state=rng)


def multivariate_mean(rng, groups, unit):
    V, S = wild(rng, 1.5) * covariance(rng, 3), covariance(rng, 3)
    x = unit * (
        rng.multivariate_normal(np.ones(3), V, (groups, 1)) + rng.multivariate_normal(np.zeros(3), S, (groups, 5))
    )
    start = cj.MultivariateNormalMean(np.zeros(3), wild(rng) * np.eye(3), unit**2 * S)
    return cj.MultivariateNormalMean(np.full(3, unit), unit**2 * V, unit**2 * S), start, (x,), {}


def wishart(rng, groups, unit):
    df, kappa, S = 3 + 10 ** rng.uniform(0, 3), wild(rng, 1.5), covariance(rng, 3)
    roots = np.linalg.cholesky(stats.invwishart.rvs(df, df * S, groups, random_state=rng))
    x = unit * (1 + (rng.normal(size=(groups, 1, 3)) / np.sqrt(kappa) + rng.normal(size=(groups, 6, 3))) @ roots.mT)
    start = cj.NormalInverseWishart(np.zeros(3), wild(rng), 2 + wild(rng, 2), wild(rng) * np.eye(3))
    return cj.NormalInverseWishart(np.full(3, unit), kappa, df, df * unit**2 * S), start, (x,), {}


def shared_regression(rng, groups, unit):
    (alpha, sd), V, X = scale_mixture(rng, groups), wild(rng, 1) * covariance(rng, 2), rng.normal(size=(groups, 8, 2))
    w = 1 + sd * rng.multivariate_normal(np.zeros(2), V, groups)
    y = unit * ((X @ w[..., None])[..., 0] + sd * rng.normal(size=(groups, 8)))
    build = cj.NormalInverseGammaRegression.from_covariance
    return (
        build(np.full(2, unit), V, alpha, alpha * unit**2),
        build(np.zeros(2), wild(rng) * np.eye(2), *wild(rng, size=2)),
        (X, y),
        {},
    )


def beta_probability(rng, groups, unit):
    alpha, beta = 10 ** rng.uniform(0.5, 4) * rng.dirichlet([2, 4])
    n = 2 + rng.poisson(10 ** rng.uniform(1, 5), (groups, 1))
    k = rng.binomial(n, rng.beta(alpha, beta, n.shape))
    return cj.BetaProbability(alpha, beta), cj.BetaProbability(*wild(rng, size=2)), (k, n), {}


def gamma_rate(rng, groups, unit):
    alpha, rate, exposure = 10 ** rng.uniform(-0.5, 3), 10 ** rng.uniform(0, 3), rng.uniform(0.2, 3, (groups, 1))
    k = rng.poisson(exposure * rng.gamma(alpha, rate / alpha, exposure.shape))
    return cj.GammaRate(alpha, unit * alpha / rate), cj.GammaRate(*wild(rng, size=2)), (k, unit * exposure), {}


def dirichlet(rng, groups, unit):
    a = 10 ** rng.uniform(0.5, 3.5) * rng.dirichlet(np.full(4, 3.0))
    counts = rng.multinomial(int(10 ** rng.uniform(1, 3)), rng.dirichlet(a, groups))[:, None]
    return cj.DirichletProbabilities(a), cj.DirichletProbabilities(wild(rng, size=4)), (counts,), {}


def design(rng, n, unit, share=1.0):
    X = (rng.normal(size=(n, 12)) + rng.uniform(0, 2) * rng.normal(size=(n, 1)) + 3) * wild(rng, 0.5, 12)
    signal = wild(rng, 1.5) / 3
    return X, unit * (X @ (signal * rng.normal(size=12) * (rng.random(12) < share)) + rng.normal(size=n)), signal


def ridge(rng, n, unit):
    X, y, signal = design(rng, n, unit)
    return cj.Ridge(signal**-2), cj.Ridge(wild(rng, 8)), (X, y), {}


def g_prior(rng, n, unit):
    X, y, signal = design(rng, n, unit)
    return cj.GPrior(n * signal**2), cj.GPrior(wild(rng, 8)), (X, y), {}


def ard(rng, n, unit):
    return None, cj.ARD(wild(rng, size=12)), design(rng, n, unit, share=0.4)[:2], {}


KINDS = [normal_mean, gamma_precision, normal_gamma, multivariate_mean, wishart, shared_regression]
KINDS += [beta_probability, gamma_rate, dirichlet, ridge, g_prior, ard]


@jax.jit
@jax.value_and_grad
def loss(raw, prior, statistics):
    return -cj.constrain(prior, raw).log_marginal_likelihood(statistics).sum()


def best_from(prior, tune, statistics, unit, shake):
    start, unravel = ravel_pytree(raw := cj.unconstrain(prior, tune))
    scale = np.asarray(ravel_pytree({k: np.full(v.shape, unit if k == "loc" else 1.0) for k, v in raw.items()})[0])

    def objective(t):
        value, slope = loss(unravel(start + scale * t), prior, statistics)
        return (float(value), np.asarray(ravel_pytree(slope)[0]) * scale) if np.isfinite(value) else (1e30, 0 * t)

    options = {"ftol": 1e-14, "gtol": 1e-7, "maxiter": 300}
    bounds = [(-25, 25)] * len(start)
    return -optimize.minimize(
        objective, shake(len(start)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).fun


def trial(kind, size, seed):
    """The nats by which the fit falls short, whether it claimed to converge, and its lead over scikit-learn."""
    rng = np.random.default_rng([seed, size, KINDS.index(kind)])
    truth, start, data, keywords = kind(rng, size, unit := wild(rng, 6))
    data, tune = [np.float32(column) for column in data], keywords.pop("tune", None)
    fit = cj.maximize_evidence(start, *data, tune=tune, **keywords)
    with jax.enable_x64(True):
        found, truth = jax.tree.map(np.float64, (fit.prior, truth))
        statistics = found.statistics(*map(np.float64, data), **keywords)
        ours = float(found.log_marginal_likelihood(statistics).sum())
        starts = [(found, np.zeros)] + (
            [] if truth is None else [(truth, np.zeros), *[(truth, rng.standard_normal)] * 2]
        )
        best = max(best_from(prior, tune, statistics, unit, shake) for prior, shake in starts)
        lead = np.nan
        if kind is ard:
            peer = ARDRegression().fit(np.float64(data[0]), np.float64(data[1]) / unit)
            lead = ours - float(cj.ARD(peer.lambda_ / peer.alpha_).log_marginal_likelihood(statistics))
    return best - ours, bool(fit.converged), lead, int(fit.steps)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    repeats, everything = int(sys.argv[1]) if len(sys.argv) > 1 else 22, []
    seeds = range(1000, 1000 + repeats)  # the solver was developed on lower ones
    print(
        "| Kind | Problems | Solved | Wrongly converged | Not converged | Worst, nats | Median steps |"
        "\n|---|--:|--:|--:|--:|--:|--:|"
    )

    def report(name, results):
        short, converged, _, steps = np.array(results).T
        solved = short < 1e-4
        counts = len(short), solved.sum(), (~solved & (converged > 0)).sum(), (converged == 0).sum()
        print(f"| {name} | {' | '.join(map(str, counts))} | {short.max():.1e} | {np.median(steps):.0f} |", flush=True)

    for kind in KINDS:
        if kind.__name__ in sys.argv[2:] or not sys.argv[2:]:
            everything += (results := [trial(kind, size, seed) for size in (25, 600) for seed in seeds])
            report(kind.__name__.replace("_", " "), results)
    report("all", everything)
    if leads := [lead for _, _, lead, _ in everything if not np.isnan(lead)]:
        print(f"\nARD's lead over scikit-learn, in nats: least {min(leads):.2g}, median {np.median(leads):.2g}")
