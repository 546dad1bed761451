"""Races `@jd.op` alone against `jax.jit` of the same function."""
