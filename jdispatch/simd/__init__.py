"""Vectors, vector math and task helpers for Numba kernels."""

import importlib
from typing import Any

from jdispatch.simd.tasks import GRAIN, MAX_TASKS, VECTOR_BYTES, at_least, share, task_count

__all__ = ["GRAIN", "MAX_TASKS", "VECTOR_BYTES", "at_least", "share", "task_count"]


def __getattr__(name: str) -> Any:
    return getattr(importlib.import_module("jdispatch.simd.vectors"), name)
