"""Turns a JAX function into one native function."""
