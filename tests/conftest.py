"""Settings for every test: four CPU devices, a private cache, quick compiles, seeded properties."""

import gc
import itertools
import os
import tempfile

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
_cache = tempfile.TemporaryDirectory(prefix="jdispatch-tests-")
os.environ.setdefault("JDISPATCH_CACHE_DIR", _cache.name)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)  # fmt: skip
hypothesis.settings.load_profile("seeded")

_numbers = itertools.count()


@pytest.fixture
def ns():
    """A namespace that no other test uses."""
    return f"test{next(_numbers)}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    # Optimizing takes XLA longer than running does. It can change the last bit of a float, though.
    is_exact = "random_numbers" in item.path.parts or jax.default_backend() != "cpu"
    jax.config.update("jax_disable_most_optimizations", not is_exact)


def pytest_collection_finish():
    gc.freeze()  # No later collection has to walk the imported modules.


def pytest_unconfigure():
    _cache.cleanup()
