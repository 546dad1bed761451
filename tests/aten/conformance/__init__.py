"""Checks `jd.ops.aten` against PyTorch. `python -m tests.aten.conformance` runs every sample."""
