"""Races the `array` and `nn` operators against stock JAX and PyTorch.

Each module here whose name starts with `array_` or `nn_` has `def cases() -> Iterator[Case]`.
"""
