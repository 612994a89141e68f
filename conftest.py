"""Settings for the tests and the docstring examples."""

import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

TRAINING_TEST_DIRECTORIES = ("cli", "config", "distributed", "runs", "training")

os.environ["HF_HUB_OFFLINE"] = "1"  # No test may download from the hub.

# `JAX_PLATFORMS=cuda,cpu pytest` runs on a GPU, whose default precision is below the tolerances.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
if jax.config.jax_platforms != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

gc.set_threshold(100_000, 20, 100)  # Tracing makes many objects, and collecting them is slow.

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Count a skipped test as a failure.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda_extra"):
        from jaxsr.backend import jax_supports_fused_conv
        from jaxsr.compilation.targets import is_cuda_plugin_installed

        if not (is_cuda_plugin_installed() and jax_supports_fused_conv()):
            pytest.skip("It needs the cuda extra and JAX 0.11.2 or newer")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def strict_dtypes(request):
    # Optax's Adam mixes integers and floats, so tests that train cannot be strict.
    is_training = request.path.parent.name in TRAINING_TEST_DIRECTORIES
    with jax.numpy_dtype_promotion("standard" if is_training else "strict"):
        yield


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch):
    """Disables XLA's optimizations, which take most of a short test's time."""
    is_marked = request.node.get_closest_marker("optimized") is not None
    is_optimized = is_marked or "public_data" in request.fixturenames
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0" if is_optimized else "1")
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture(autouse=True, scope="module")
def free_compiled_programs():
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXSR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
