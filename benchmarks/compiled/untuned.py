"""Loops that were written after the compiler was tuned, in the form of those in `tuned`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.compiled.tuned import near_one, normal, runge_kutta


def epidemic(rates, observed):
    """Three age groups, each susceptible, exposed, infectious or recovered."""
    contacts = jnp.array([[3.0, 1, 0.5], [1, 2, 1], [0.5, 1, 1]])

    def slope(y):
        infections = rates[0] * y[0] * (contacts @ y[2]) / 10
        onsets, recoveries = rates[1] * y[1] / 4, rates[2] * y[2] / 7
        return jnp.stack([-infections, infections - onsets, onsets - recoveries, recoveries])

    start = jnp.array([0.99, 0, 0.01, 0])[:, None] * jnp.ones(3)
    cases = runge_kutta(slope, start, len(observed), 0.25)[1][:, 2].sum(-1)
    return jnp.sum((jnp.log(cases) - observed) ** 2)


def neuron(conductances, current):
    """Hodgkin and Huxley's equations, by Euler's method."""

    def step(state, drive):
        v, gates = state
        opening = jnp.stack(
            [
                1 / (1 + jnp.exp(-(v + 40) / 10)),
                0.07 * jnp.exp(-(v + 65) / 20),
                0.1 / (1 + jnp.exp(-(v + 55) / 10)),
            ]
        )
        closing = jnp.stack(
            [
                4 * jnp.exp(-(v + 65) / 18),
                jax.nn.sigmoid((v + 35) / 10),
                0.125 * jnp.exp(-(v + 65) / 80),
            ]
        )
        m, h, n = gates
        flows = jnp.stack([120 * m**3 * h * (v - 50), 36 * n**4 * (v + 77), 0.3 * (v + 54.4)])
        v += 0.01 * (drive - conductances @ flows)
        return (v, gates + 0.01 * (opening * (1 - gates) - closing * gates)), v

    return lax.scan(step, (jnp.float32(-65), jnp.array([0.05, 0.6, 0.32])), current)[1].mean()


def riccati_control(dynamics, inputs):
    """The cost of a linear-quadratic regulator over 100 steps."""

    def step(cost, _):
        factor = jax.scipy.linalg.cho_factor(jnp.eye(2) + inputs.T @ cost @ inputs)
        gain = jax.scipy.linalg.cho_solve(factor, inputs.T @ cost @ dynamics)
        return jnp.eye(6) + dynamics.T @ cost @ (dynamics - inputs @ gain), None

    return jnp.trace(lax.scan(step, jnp.eye(6), length=100)[0])


def option_price(market, seed):
    """An Asian call on 16 paths of Heston's model, with the draws made in the loop."""

    def step(state, key):
        price, variance = state
        shocks = jax.random.normal(key, (2, 16)) / 16
        spread = jnp.sqrt(jnp.abs(variance) + 1e-4)
        price *= jnp.exp(spread * shocks[0] - variance / 512)
        variance += market[0] * (0.04 - variance) / 256 + 0.1 * market[1] * spread * shocks[1]
        return (price, variance), price

    keys = jax.random.split(jax.random.key(seed), 256)
    prices = lax.scan(step, (jnp.ones(16), jnp.full(16, 0.04)), keys)[1]
    return jax.nn.softplus(20 * (prices.mean(0) - 1)).mean()


def audio_filter(feedback, signal):
    """Four biquad sections in a row."""

    def step(delays, x):
        following = []
        for (a1, a2), (first, second) in zip(feedback, delays):
            w = x - a1 * first - a2 * second
            x = 0.2 * w + 0.4 * first + 0.2 * second
            following.append(jnp.stack([w, first]))
        return jnp.stack(following), x

    return jnp.mean(lax.scan(step, jnp.zeros((4, 2)), signal)[1] ** 2)


def time_warping(a, b):
    """Soft dynamic time warping: a scan along each row, inside a scan over the rows."""

    def row(above, x):
        def cell(left, around):
            cost, up, diagonal = around
            found = cost - jax.nn.logsumexp(-jnp.stack([left, up, diagonal]))
            return found, found

        cells = lax.scan(cell, jnp.float32(1e4), ((x - b) ** 2, above[1:], above[:-1]))[1]
        return jnp.concatenate([jnp.full(1, 1e4), cells]), None

    return lax.scan(row, jnp.full(len(b) + 1, 1e4).at[0].set(0), a)[0][-1]


def qubit_pulses(pulses, detuning):
    """The fidelity of a gate that a train of pulses makes on two qubits."""
    flip, phase = np.array([[0, 1], [1, 0]], np.complex64), np.diag([1, -1]).astype(np.complex64)
    drift = detuning * np.kron(phase, phase)
    controls = np.stack([np.kron(flip, np.eye(2, dtype="F")), np.kron(np.eye(2, dtype="F"), flip)])

    def step(gate, pulse):
        turn = -0.02j * (drift + jnp.tensordot(pulse.astype(jnp.complex64), controls, 1))
        return (jnp.eye(4) + turn + turn @ turn / 2) @ gate, None

    return jnp.abs(jnp.trace(lax.scan(step, jnp.eye(4, dtype=jnp.complex64), pulses)[0])) ** 2


PROGRAMS = {
    "Epidemic, 12 states": (epidemic, near_one(3), normal(400) - 3),
    "Neuron": (neuron, near_one(3), normal(1000)),
    "Riccati control, 6 states": (riccati_control, 0.3 * normal(6, 6), normal(6, 2)),
    "Option price, 16 paths": (option_price, near_one(2), np.array(7, np.int32)),
    "Audio filter": (audio_filter, 0.3 * near_one(4, 2), normal(2000)),
    "Time warping, 40 x 40": (time_warping, normal(40), normal(40)),
    "Qubit pulses, complex": (qubit_pulses, normal(300, 2), near_one(1)),
}
