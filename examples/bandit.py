"""Thompson sampling for a contextual bandit, all inside one `lax.scan`. The arms are one batch of regressions.

Data: simulated. Each arm's reward is linear in the context, plus noise. Usage: python bandit.py [rounds]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import conjax as cj

rounds = int(sys.argv[1]) if sys.argv[1:] else 2000
arms, features, runs = 10, 4, 20
prior = cj.NormalInverseGammaRegression.from_covariance(jnp.zeros(features), jnp.eye(features), alpha=3.0, beta=2.0)
policies = ["Thompson sampling", "greedy", "random"]


def regret(policy, key):
    truth_key, key = jax.random.split(key)
    truth = jax.random.normal(truth_key, (arms, features))

    def play(beliefs, key):
        context_key, draw_key, guess_key, noise_key = jax.random.split(key, 4)
        context = jax.random.uniform(context_key, (features,))
        guesses = [beliefs.sample(draw_key).coefficients, beliefs.loc, jax.random.normal(guess_key, truth.shape)]
        arm, expected = jnp.argmax(jnp.stack(guesses)[policy] @ context), truth @ context
        reward = expected[arm] + jax.random.normal(noise_key)
        return beliefs.update(context[None], reward[None], groups=arm[None]), expected.max() - expected[arm]

    return jax.lax.scan(play, prior.broadcast_to((arms,)), jax.random.split(key, rounds))[1].cumsum()


simulate = jax.jit(jax.vmap(regret, (None, 0)))
_, ax = plt.subplots(figsize=(6.5, 4), layout="constrained")
print(f"Total regret after {rounds:,} rounds, the mean of {runs} runs")
for policy, name in enumerate(policies):
    curve = simulate(policy, jax.random.split(jax.random.key(0), runs)).mean(0)
    print(f"{name}: {curve[-1]:.0f}")
    ax.plot(curve, label=name)
ax.set(xlabel="round", ylabel="total regret", yscale="log", ylim=(10, None))
ax.legend()
plt.savefig("bandit.png")
