"""Programs in JAX alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse
from jax.scipy.signal import convolve2d

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def tokens():
    """Sampling tokens, with top-p"""

    def top_p(key, logits):
        order = jnp.argsort(-logits)
        ranked = jnp.take_along_axis(logits, order, -1)
        probabilities = jax.nn.softmax(ranked)
        is_kept = jnp.cumsum(probabilities, -1) - probabilities < 0.9
        choice = jax.random.categorical(key, jnp.where(is_kept, ranked, -jnp.inf))
        return jnp.take_along_axis(order, choice[:, None], -1)[:, 0]

    def generate(embedding, mixer, first, key):
        def step(carry, key):
            state = jnp.tanh(carry[0] @ mixer + embedding[carry[1]])
            token = top_p(key, state @ embedding.T)
            return (state, token), token

        start = jnp.zeros((len(first), len(mixer))), first
        return jax.lax.scan(step, start, jax.random.split(key, 8))[1]

    return generate, (normal(32_000, 64), normal(64, 64) / 8, np.arange(4), jax.random.key(0))


# Logits that differ in rounding swap places, and each place has its own noise.
tokens.compared = lambda drawn: drawn[0]


def particle_filter():
    """A particle filter"""

    def run(observations, key):
        def step(particles, inputs):
            observed, (move, pick) = inputs
            particles = 0.9 * particles + 0.3 * jax.random.normal(move, particles.shape)
            log_weights = jax.scipy.stats.norm.logpdf(observed, 0, jnp.exp(particles / 2))
            weights, count = jax.nn.softmax(log_weights), len(particles)
            points = (jax.random.uniform(pick) + jnp.arange(count)) / count
            chosen = jnp.searchsorted(jnp.cumsum(weights), points)
            return particles[chosen], jax.nn.logsumexp(log_weights)

        keys = jax.random.split(key, (len(observations), 2))
        return jax.lax.scan(step, jnp.zeros(10_000), (observations, keys))[1].sum()

    return run, (normal(50), jax.random.key(0))


def kalman_filter():
    """The gradient of a Kalman filter's likelihood"""
    measure = np.eye(2, 4, dtype=np.float32)

    def log_likelihood(transition, observations):
        def step(belief, observed):
            mean = transition @ belief[0]
            covariance = transition @ belief[1] @ transition.T + 0.1 * jnp.eye(4)
            error, spread = observed - measure @ mean, measure @ covariance @ measure.T + jnp.eye(2)
            gain = jnp.linalg.solve(spread, measure @ covariance).T
            belief = mean + gain @ error, covariance - gain @ spread @ gain.T
            return belief, jax.scipy.stats.multivariate_normal.logpdf(error, jnp.zeros(2), spread)

        return jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1].sum()

    transition = 0.9 * np.eye(4, dtype=np.float32) + 0.1 * np.eye(4, k=2, dtype=np.float32)
    return jax.value_and_grad(log_likelihood), (transition, normal(1000, 2))


def graph_network():
    """The gradient of a graph network (`jax.experimental.sparse`)"""
    nodes, edges = 10_000, 100_000
    pairs = rng.integers(nodes, size=(edges, 2), dtype=np.int32)
    adjacency = sparse.BCOO((jnp.full(edges, 0.1), jnp.asarray(pairs)), shape=(nodes, nodes))

    def loss(weights, adjacency, x, labels):
        for weight in weights[:-1]:
            x = jax.nn.relu(adjacency @ (x @ weight))
        logits = adjacency @ (x @ weights[-1])
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1).mean()

    weights = [normal(64, 64) / 8, normal(64, 64) / 8, normal(64, 16) / 8]
    labels = rng.integers(16, size=nodes)
    return jax.value_and_grad(loss), (weights, adjacency, normal(nodes, 64), labels)


def image_filters():
    """Finding edges in an image"""
    bell = np.exp(-0.5 * (np.arange(7, dtype=np.float32) - 3) ** 2)
    sobel = np.float32([[1, 0, -1], [2, 0, -2], [1, 0, -1]])

    def edges(image):
        smooth = convolve2d(image, np.outer(bell, bell) / bell.sum() ** 2, "same")
        across, down = convolve2d(smooth, sobel, "same"), convolve2d(smooth, sobel.T, "same")
        strength = jnp.hypot(across, down)
        thick = jax.lax.reduce_window(strength, -jnp.inf, jax.lax.max, (3, 3), (1, 1), "SAME")
        return jnp.minimum(thick / jnp.quantile(thick, 0.99), 1)

    return edges, (rng.random((512, 512), np.float32),)


def neighbours():
    """Classifying by nearest neighbours"""

    def classify(points, labels, queries):
        distances = (points**2).sum(1) - 2 * queries @ points.T
        nearest = jnp.argsort(distances, 1)[:, :10]
        return jax.nn.one_hot(labels[nearest], 10).sum(1).argmax(1)

    return classify, (normal(10_000, 32), rng.integers(10, size=10_000), normal(64, 32))
