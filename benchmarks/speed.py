"""The speed table: each workload beside plain JAX and the libraries.

    python benchmarks/speed.py [words in the names of the workloads to run] [--scale 1.37] [--jax-only]

A ratio is the rival's time over ours. `--scale` multiplies the largest size of each workload. `--jax-only` leaves out
the libraries, which then need not be installed.
"""

import argparse
from functools import cache, partial
from importlib import import_module

import harness
import jax
import jax.numpy as jnp
import numpy as np
import plain
from harness import Contest
from scipy import optimize, special

import conjax as cj

rng = np.random.default_rng(0)
START = (0.0, 1.0, 2.0, 2.0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def evidence_first(condition):
    return lambda *arguments: condition(*arguments)[::-1]


def scalar(size):
    x, prior = normal(size(200_000), 32), cj.NormalGamma(*START)
    rivals = {
        "JAX": partial(
            jax.jit(jax.vmap(lambda prior, x: plain.normal_gamma(prior, *plain.moments(x)), (None, 0))),
            jnp.array(START),
        ),
        "NumPy": lambda _: plain.normal_gamma(START, *plain.moments(x), np, lambda a: float(special.gammaln(a))),
    }
    ours = jax.jit(evidence_first(prior.condition))
    yield Contest(f"Scalar posterior and evidence, {len(x):,} × 32", (jnp.asarray(x),), ours, rivals)


def group_statistics(groups):
    n, variance = 2.0 + rng.poisson(8, groups), 3 / rng.gamma(4, size=groups)
    mean = 1 + np.sqrt(variance * (2 + 1 / n)) * rng.normal(size=groups)
    return cj.Moments(n, mean, variance * rng.chisquare(n - 1))


def textbook_evidence(prior, s):
    return plain.normal_gamma(prior, s.count, s.mean, s.scatter)[0].sum()


def with_gradient(function):
    return jax.jit(lambda *arguments: jax.value_and_grad(function)(*arguments)[::-1])


def gradient(size):
    groups = size(1_000_000)
    ours = with_gradient(lambda prior, s: cj.NormalGamma(*prior).log_marginal_likelihood(s).sum())
    arguments = jnp.array(START), group_statistics(groups)
    yield Contest(
        f"Evidence and gradient, {groups:,} groups", arguments, ours, {"JAX": with_gradient(textbook_evidence)}
    )

    n = 1.0 + rng.poisson(200, groups)
    k = rng.binomial(n.astype(int), rng.beta(3, 20, groups))
    totals = cj.BetaProbability(1.0, 1.0).statistics(k[:, None], n[:, None])
    constant = plain.beta_binomial(1.0, 1.0, k, n)[0]  # both sides sum the data once, beforehand
    ours = with_gradient(lambda prior, totals, *_: cj.BetaProbability(*prior).log_marginal_likelihood(totals).sum())
    rival = with_gradient(lambda prior, _, c, k, n: (c + plain.beta_binomial(*prior, k, n)[1]).sum())
    arguments = jnp.array([2.0, 9.0]), totals, constant, jnp.asarray(k, float), jnp.asarray(n)
    yield Contest(f"The same for counts, {groups:,} groups", arguments, ours, {"JAX": rival})


def fit(size):
    with jax.enable_x64(True):
        statistics = group_statistics(size(100_000))
        loss = jax.jit(jax.value_and_grad(lambda t, s: -textbook_evidence((t[0], *jnp.exp(t[1:])), s)))

        def rival(s):
            found = optimize.minimize(
                lambda t: jax.device_get(loss(t, s)), np.r_[0, np.log(START[1:])], jac=True, method="L-BFGS-B"
            )
            return -found.fun

        ours = jax.jit(lambda s: ((f := cj.maximize_evidence(cj.NormalGamma(*START), s)).log_marginal_likelihood, f))
        yield Contest(
            f"Whole fit, float64, {len(statistics.count):,} groups", (statistics,), ours, {"JAX": rival}, 1e-8
        )


def grouped(size):
    number = size(100_000)
    table = {"x": normal(100 * number), "id": rng.integers(0, number, 100 * number, np.int32)}
    prior, frame = cj.NormalGamma(*START), cache(lambda library: import_module(library).DataFrame(table))
    finish = lambda n, mean, variance: plain.normal_gamma(START, n, mean, variance * (n - 1), np, special.gammaln)

    def by_polars(*_):
        import polars as pl

        totals = frame("polars").lazy().group_by("id").agg(n=pl.len(), mean=pl.mean("x"), variance=pl.var("x"))
        return finish(*totals.sort("id").collect().to_numpy().T[1:])

    rivals = {
        "JAX": jax.jit(lambda x, ids: plain.normal_gamma(START, *plain.grouped_moments(x, ids, number))),
        "pandas": lambda *_: finish(*frame("pandas").groupby("id").x.agg(["count", "mean", "var"]).to_numpy().T),
        "polars": by_polars,
    }
    ours = jax.jit(evidence_first(lambda x, ids: prior.condition(x, groups=ids, num_groups=number)))
    yield Contest(
        f"Grouped rows, {100 * number:,} in {number:,}", tuple(map(jnp.asarray, table.values())), ours, rivals
    )


def dynamax_update(fields, x):
    """The posterior alone: dynamax has no evidence."""
    from dynamax.utils.distributions import NormalInverseWishart, niw_posterior_update

    posterior = niw_posterior_update(NormalInverseWishart(*fields), (x.sum(0), x.T @ x, len(x)))
    return posterior.scale, posterior.loc


def wishart(size):
    for batch, n, d in [
        (size(20_000), 32, 2),
        (size(20_000), 32, 4),
        (size(20_000), 32, 8),
        (size(200), 200, 50),
        (1, size(2000), 500),
    ]:
        fields = jnp.zeros(d), jnp.array(1.0), jnp.array(d + 2.0), jnp.eye(d)
        arguments, label = (
            (cj.NormalInverseWishart(*fields), fields, jnp.asarray(normal(batch, n, d))),
            f"{batch:,} × {n:,} × {d}",
        )
        over = lambda function: jax.jit(jax.vmap(function, (None, None, 0)))
        ours, rival = (
            lambda prior, _, x: prior.condition(x)[::-1],
            over(lambda _, f, x: plain.normal_inverse_wishart(f, x)),
        )
        yield Contest(f"Normal-inverse-Wishart, {label}", arguments, jax.jit(ours), {"JAX": rival})
        if d <= 8:
            yield Contest("The same through `vmap`", arguments, over(ours), {"JAX": rival})
            update = jax.jit(lambda prior, _, x: ((posterior := prior.update(x)).scale, posterior))
            yield Contest(
                "The same, posterior only", arguments, update, {"dynamax": over(lambda _, f, x: dynamax_update(f, x))}
            )


def regression_problem(*shape):
    X, p = normal(*shape), shape[-1]
    y = (X @ normal(*shape[:-2], p, 1))[..., 0] + normal(*shape[:-1])
    prior = cj.NormalInverseGammaRegression.from_precision(jnp.zeros(p), jnp.eye(p), 2.0, 2.0)
    return prior, (jnp.eye(p), jnp.array(2.0), jnp.array(2.0)), jnp.asarray(X), jnp.asarray(y)


def regression(size):
    ours, rival = lambda prior, _, X, y: prior.condition(X, y)[::-1], lambda _, *rest: plain.regression(*rest)
    over = lambda function: jax.jit(jax.vmap(function, (None, None, 0, 0)))
    for p in (3, 8, 16):
        arguments = regression_problem(size(20_000), 64, p)
        yield Contest(f"Regression batch, {size(20_000):,} × 64 × {p}", arguments, jax.jit(ours), {"JAX": over(rival)})
        yield Contest("The same through `vmap`", arguments, over(ours), {"JAX": over(rival)})
    arguments = regression_problem(size(200_000), 64)
    yield Contest(f"One tall regression, {size(200_000):,} × 64", arguments, jax.jit(ours), {"JAX": jax.jit(rival)})


def tuning(size):
    from fastridge import RidgeEM
    from sklearn.linear_model import ARDRegression, BayesianRidge

    def problem(*shape, share=1.0):
        X, w = (
            rng.normal(size=shape),
            rng.normal(size=(*shape[:-2], shape[-1], 1)) * (np.arange(shape[-1]) < share * shape[-1])[:, None],
        )
        return X, (X @ w)[..., 0] / np.sqrt(share * shape[-1]) + rng.normal(size=shape[:-1])

    ours = lambda prior: lambda X, y: cj.maximize_evidence(prior, X, y).posterior.loc
    fitted = lambda cls, **options: lambda X, y: cls(**options).fit(X, y).coef_
    with jax.enable_x64(True):
        for n, p in [(size(10_000), 50), (size(100_000), 100)]:
            rivals = {"scikit-learn": fitted(BayesianRidge), "fastridge": fitted(RidgeEM)}
            yield Contest(f"Tuned ridge, float64, {n:,} × {p}", problem(n, p), ours(cj.Ridge()), rivals, 1e-2)
        # Their model has one more degree of freedom, which matters with few rows: compare the fitted values.
        X, y = problem(200, size(2000))
        X[:, :20] *= 10
        y += X[:, :20].sum(1) / 10
        values = lambda function: lambda X, y: X @ np.asarray(function(X, y))
        yield Contest(
            f"The same, 200 × {X.shape[1]:,}",
            (X, y),
            values(ours(cj.Ridge())),
            {"scikit-learn": values(fitted(BayesianRidge))},
            0.2,
        )
        arguments, rivals = problem(size(10_000), 50, share=0.2), {"scikit-learn": fitted(ARDRegression)}
        yield Contest(f"ARD, float64, {size(10_000):,} × 50", arguments, ours(cj.ARD(np.ones(50))), rivals, 3e-2)
        loop = {"scikit-learn": lambda X, y: np.array(list(map(fitted(BayesianRidge), np.asarray(X), np.asarray(y))))}
        arguments = tuple(map(jnp.asarray, problem(size(10_000), 50, 4)))
        yield Contest(
            f"{size(10_000):,} tuned ridges of 50 × 4, `vmap`",
            arguments,
            jax.jit(jax.vmap(ours(cj.Ridge()))),
            loop,
            0.1,
        )


def layer(size):
    prior, fields, X, y = regression_problem(size(4096), 128)
    ours = with_gradient(lambda X, y, prior, _: prior.log_marginal_likelihood(X, y))
    rival = with_gradient(lambda X, y, _, fields: plain.regression(fields, X, y)[0])
    yield Contest(f"Last layer and its gradient, {len(X):,} × 128", (X, y, prior, fields), ours, {"JAX": rival}, 1e-2)


def stream(size):
    def bandits(_, __, X, y):
        from bayesianbandits import NormalInverseGammaRegressor

        model, means = NormalInverseGammaRegressor(a=2.0, b=2.0), []
        for x, target in zip(np.asarray(X, float)[:, None], np.asarray(y, float)[:, None], strict=True):
            means.append(model.predict(x)[0])
            model.partial_fit(x, target)
        return np.array(means)

    ours = jax.jit(lambda prior, _, X, y: ((t := prior.one_step_ahead(X, y)).loc, t))
    rivals = {"JAX": jax.jit(lambda _, *rest: plain.regression_stream(*rest)), "bayesianbandits": bandits}
    yield Contest(f"One step ahead, {size(2000):,} × 64", regression_problem(size(2000), 64), ours, rivals)


WORKLOADS = [scalar, gradient, fit, grouped, wishart, regression, tuning, layer, stream]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(workload.__name__ for workload in WORKLOADS))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--jax-only", action="store_true")
    options = parser.parse_args()
    harness.print_header()
    results = []
    for workload in WORKLOADS:
        if (options.names and workload.__name__ not in options.names) or (options.jax_only and workload is tuning):
            continue
        for contest in workload(lambda n: round(n * options.scale)):
            rivals = {name: rival for name, rival in contest.rivals.items() if name == "JAX" or not options.jax_only}
            if rivals:
                results.append(harness.run(contest._replace(rivals=rivals)))
                harness.print_row(results[-1])
    harness.print_means(results)
