"""MCMC in NumPyro."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS


def schools(sigma, y):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(y)):
        offset = numpyro.sample("offset", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(mu + tau * offset, sigma), obs=y)


def nuts():
    """NUTS on eight schools (NumPyro)"""
    data = np.float32([[15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]])
    kernel = NUTS(schools, step_size=0.2, adapt_step_size=False, adapt_mass_matrix=False)
    state = jax.jit(lambda key: kernel.init(key, 0, None, tuple(data), {}))(jax.random.key(0))

    def sample(state):
        def step(state, _):
            state = kernel.sample(state, tuple(data), {})
            return state, state.z

        return jax.lax.scan(step, state, None, 500)[1]

    return sample, (state,)


nuts.compared = lambda draws: jax.tree.map(lambda x: x[:3], draws)  # A chain magnifies rounding.
