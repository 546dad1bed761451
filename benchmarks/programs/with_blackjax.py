"""MCMC in BlackJAX."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np


def hmc():
    """Eight chains of HMC on a logistic regression (BlackJAX)"""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((100, 5), np.float32)
    y = (x.sum(1) + rng.standard_normal(100) > 0).astype(np.float32)

    def log_density(w):
        logits = x @ w
        return (y * logits - jax.nn.softplus(logits)).sum() - 0.5 * w @ w

    sampler = blackjax.hmc(log_density, 0.05, jnp.ones(5), 10)

    def chain(key):
        def step(state, key):
            state, _ = sampler.step(key, state)
            return state, state.position

        return jax.lax.scan(step, sampler.init(jnp.zeros(5)), jax.random.split(key, 200))[1]

    return jax.vmap(chain), (jax.random.split(jax.random.key(0), 8),)


hmc.compared = lambda draws: draws[:, :3]  # A chain magnifies rounding.
