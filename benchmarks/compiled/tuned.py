"""The loops that the compiler was tuned on. Each gives a number; its first argument is fitted."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


def near_one(*shape: int) -> np.ndarray:
    return _rng.uniform(0.5, 1.5, shape).astype(np.float32)


def runge_kutta(slope, start, steps: int, dt: float):
    def step(y, _):
        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        k4 = slope(y + dt * k3)
        return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), y

    return lax.scan(step, start, length=steps)


def predator_and_prey(rates, start):
    def slope(y):
        prey, predators = y
        return jnp.stack(
            [(rates[0] - rates[1] * predators) * prey, (rates[2] * prey - rates[3]) * predators]
        )

    return runge_kutta(slope, start, 1000, 0.01)[0].sum()


def kalman_filter(dynamics, sensor, readings):
    def step(belief, reading):
        mean, spread = belief
        mean, spread = dynamics @ mean, dynamics @ spread @ dynamics.T + 0.1 * jnp.eye(4)
        surprise, noise = reading - sensor @ mean, sensor @ spread @ sensor.T + jnp.eye(2)
        gain = jnp.linalg.solve(noise, sensor @ spread).T
        cost = surprise @ jnp.linalg.solve(noise, surprise) + jnp.log(jnp.linalg.det(noise))
        return (mean + gain @ surprise, spread - gain @ sensor @ spread), cost

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), readings)[1].sum()


def five_bodies(masses, places, speeds):
    def step(state, _):
        places, speeds = state
        apart = places[None] - places[:, None]
        pull = masses * lax.rsqrt(jnp.sum(apart**2, -1) + 0.1) ** 3
        speeds += 1e-3 * jnp.sum(pull[..., None] * apart, 1)
        return (places + 1e-3 * speeds, speeds), None

    return jnp.sum(lax.scan(step, (places, speeds), length=500)[0][0] ** 2)


def hidden_markov_model(transitions, likelihoods):
    def step(belief, likelihood):
        belief = belief @ transitions * likelihood
        return belief / belief.sum(), jnp.log(belief.sum())

    return lax.scan(step, jnp.full(8, 1 / 8), likelihoods)[1].sum()


def garch(weights, returns):
    def step(variance, r):
        following = weights[0] + weights[1] * r**2 + weights[2] * variance
        return following, jnp.log(variance) + r**2 / variance

    return lax.scan(step, jnp.float32(1), returns)[1].sum()


def robot_arm(lengths, path):
    def reach(_, angles):
        pose = jnp.eye(4)
        for length, angle in zip(lengths, angles):
            c, s = jnp.cos(angle), jnp.sin(angle)
            rows = [[c, 0, s, length * c], [s, 0, -c, length * s], [0, 1, 0, 0.1], [0, 0, 0, 1]]
            pose = pose @ jnp.array(rows, jnp.float32)
        return None, jnp.sum(pose[:3, 3] ** 2)

    return lax.scan(reach, None, path)[1].sum()


def recurrent_network(weights, inputs):
    def step(state, x):
        update, candidate = jnp.split(weights @ jnp.concatenate([state, x]), 2)
        gate = jax.nn.sigmoid(update)
        return gate * state + (1 - gate) * jnp.tanh(candidate), None

    return lax.scan(step, jnp.zeros(16), inputs)[0].sum()


PROGRAMS = {
    "Predator and prey, RK4": (predator_and_prey, near_one(4), near_one(2)),
    "Kalman filter, 4 states": (kalman_filter, 0.3 * normal(4, 4), normal(2, 4), normal(300, 2)),
    "Five bodies": (five_bodies, near_one(5), normal(5, 3), normal(5, 3)),
    "Hidden Markov model, 8 states": (hidden_markov_model, near_one(8, 8), near_one(2000, 8)),
    "GARCH likelihood": (garch, 0.3 * near_one(3), normal(5000)),
    "Robot arm, 7 joints": (robot_arm, near_one(7), normal(300, 7)),
    "Gated network, 16 units": (recurrent_network, 0.3 * normal(32, 20), normal(500, 4)),
}
