"""Fitting an ODE in Diffrax."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np


def lotka_volterra(t, y, rates):
    prey, predators = y
    a, b, c, d = rates
    return jnp.stack([a * prey - b * prey * predators, d * prey * predators - c * predators])


def ode_fit():
    """The gradient of an ODE fit, with adaptive steps (Diffrax)"""
    times = np.linspace(0, 20, 50, dtype=np.float32)

    def loss(rates, observed):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lotka_volterra),
            diffrax.Tsit5(),
            t0=0.0,
            t1=20.0,
            dt0=0.1,
            y0=jnp.array([10.0, 5.0]),
            args=rates,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
        )
        return ((solution.ys - observed) ** 2).mean()

    return jax.value_and_grad(loss), (
        np.float32([1.1, 0.4, 0.4, 0.1]),
        np.ones((50, 2), np.float32),
    )
