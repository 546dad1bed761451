"""Operators as JAX primitives: abstract evaluation, lowering, derivatives, batching, sharding."""
