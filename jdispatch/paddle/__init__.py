"""Runs models saved by Paddle as JAX functions, with no Paddle installed."""

from jdispatch.paddle.loading import load
from jdispatch.paddle.operators import mapping
from jdispatch.paddle.program import ModelFileError

__all__ = ["ModelFileError", "load", "mapping"]
