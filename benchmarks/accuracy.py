"""The accuracy table: relative errors in float32, against mpmath on the same rounded inputs."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as numpyro
import plain
from jax.scipy import special, stats
from speed import dynamax_update

import conjax as cj

mp.mp.dps = 60
rng, f32 = np.random.default_rng(0), np.float32


def exact(array):
    return mp.matrix(np.float64(array).tolist())


def strong_prior():
    x, a = f32(1.5 * rng.normal(size=8)), 1e6
    squares = mp.fsum(v**2 for v in exact(x)) - mp.fsum(exact(x)) ** 2 / 9
    truth = lambda v: (
        mp.log(mp.rf(v, 4)) + v * mp.log(a) - (v + 4) * mp.log(a + squares / 2) - mp.log(3) - 4 * mp.log(2 * mp.pi)
    )
    ours = lambda v: cj.NormalGamma(0.0, 1.0, v, a).log_marginal_likelihood(x)
    textbook = lambda v: plain.normal_gamma((0.0, 1.0, v, a), *plain.moments(jnp.asarray(x)))[0]
    yield "Normal-gamma evidence, α = 10⁶", truth(mp.mpf(a)), ours(a), textbook(a), {}
    yield "Its derivative in α", mp.diff(truth, mp.mpf(a)), jax.grad(ours)(a), jax.grad(textbook)(a), {}


def offsets():
    x, ids = f32(1e4 + rng.normal(size=100_000)), np.zeros(100_000, int)
    truth = mp.fsum(v**2 for v in exact(x)) - mp.fsum(exact(x)) ** 2 / len(x)
    ours = cj.NormalGamma.reference().statistics(x, groups=ids).scatter[0]
    yield (
        "Scatter of a group of 10⁵ rows near 10⁴",
        truth,
        ours,
        plain.grouped_moments(jnp.asarray(x), ids, 1)[2][0],
        {},
    )
    x, fields = jnp.asarray(x[:64].reshape(32, 2)), (jnp.full(2, 1e4), 1.0, 4.0, jnp.eye(2))
    truth = 1 + mp.fsum(v**2 for v in exact(x[:, 0] - 1e4)) - mp.fsum(exact(x[:, 0] - 1e4)) ** 2 / 33
    ours, textbook = cj.NormalInverseWishart(*fields).update(x).scale, plain.normal_inverse_wishart(fields, x)[2]
    yield (
        "Wishart scale, data near 10⁴",
        truth,
        ours[0, 0],
        textbook[0, 0],
        {"dynamax": dynamax_update(fields, x)[0][0, 0]},
    )


def regressions():
    from sklearn.linear_model import Ridge

    for name, gap, noise in [
        ("Coefficient, collinear columns", 1e-3, 1e-2),
        ("Residual sum of squares, R² = 1 − 10⁻⁷", 1, 6e-4),
    ]:
        X = rng.normal(size=(200, 4))
        X = f32(np.c_[X[:, 0] + gap * X[:, 1], X[:, 0], X[:, 2:]])
        y, penalty = f32(X @ np.ones(4) + noise * rng.normal(size=200)), 2.0**-30
        moment = exact(X).T * exact(y)
        w = mp.lu_solve(exact(X).T * exact(X) + penalty * mp.eye(4), moment)
        ours = cj.Ridge(penalty, fit_intercept=False).update(X, y)
        _, loc, _, beta = plain.regression((penalty * jnp.eye(4), 0.0, 0.0), X, y)
        if gap < 1:
            yield (
                name,
                w[0],
                ours.loc[0],
                loc[0],
                {"scikit-learn": Ridge(penalty, fit_intercept=False).fit(X, y).coef_[0]},
            )
        else:
            yield name, (exact(y).T * exact(y) - moment.T * w)[0] / 2, ours.beta, beta, {}


def weak_directions():
    n, fields = 2000, (jnp.zeros(2), 1.0, 4.0, jnp.eye(2))
    x = f32(rng.normal(size=(n, 2)) + 200 * rng.normal(size=(n, 1)))
    total = mp.ones(1, n) * exact(x)
    scale = mp.eye(2) + exact(x).T * exact(x) - total.T * total / (n + 1)
    truth = mp.log(mp.rf(2, n / 2) * mp.rf(1.5, n / 2) / (n + 1)) - n * mp.log(mp.pi)
    truth -= (4 + n) / 2 * mp.log(mp.det(scale))
    ours = cj.NormalInverseWishart(*fields).log_marginal_likelihood(x)
    textbook = plain.normal_inverse_wishart(fields, jnp.asarray(x))[0]
    yield "Wishart evidence, correlation 0.99998", truth, ours, textbook, {}
    X, y, penalty = f32(rng.normal(size=(10, 30))), f32(rng.normal(size=10)), 2.0**-16
    w = exact(X).T * mp.lu_solve(exact(X) * exact(X).T + penalty * mp.eye(10), exact(y))
    ours = cj.Ridge(penalty, fit_intercept=False).update(X, y).loc
    textbook = plain.regression((penalty * jnp.eye(30), 0.0, 0.0), X, y)[1]
    yield "Coefficient, 10 × 30 under a vague prior", w[0], ours[0], textbook[0], {}


def distributions():
    df, x = mp.mpf(10**7), 1.5
    truth = mp.log(mp.rf(df / 2, 0.5) / mp.sqrt(df * mp.pi)) - (df + 1) / 2 * mp.log1p(x * x / df)
    yield (
        "t log density, df = 10⁷",
        truth,
        cj.StudentT(1e7, 0, 1).log_prob(x),
        stats.t.logpdf(x, 1e7),
        {"NumPyro": numpyro.StudentT(1e7).log_prob(x)},
    )
    truth = mp.gammainc(10**4, 0, 9800, regularized=True)
    yield (
        "Gamma cdf, shape 10⁴",
        truth,
        cj.Gamma(1e4, 1).cdf(9800),
        special.gammainc(1e4, 9800.0),
        {"NumPyro": numpyro.Gamma(1e4).cdf(9800.0)},
    )
    for name, a, k, n in [("concentration 10⁸", 1e8, 3.0, 10.0), ("10⁶ trials", 1.0, 31_416.0, 1e6)]:
        truth = mp.log(mp.binomial(n, k) * mp.beta(a + k, a + n - k) / mp.beta(a, a))
        ours, peer = (
            cj.BetaProbability(a, a).log_marginal_likelihood([k], [n]),
            numpyro.BetaBinomial(a, a, n).log_prob(k),
        )
        yield f"Beta-binomial evidence, {name}", truth, ours, sum(plain.beta_binomial(a, a, k, n)), {"NumPyro": peer}


if __name__ == "__main__":
    print("| Quantity | conjax | Plain JAX | Libraries |\n|---|--:|--:|---|")
    for group in (strong_prior, offsets, regressions, weak_directions, distributions):
        for name, truth, ours, textbook, peers in group():
            error = lambda value, truth=truth: f"{float(abs(float(value) / truth - 1)):.0e}"
            others = ", ".join(f"{error(value)} {peer}" for peer, value in peers.items())
            print(f"| {name} | {error(ours)} | {error(textbook)} | {others} |")
