import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsr
from jaxsr import UserError, backend, layers, metrics, models, ops
from jaxsr.ops.pool import max_pool
from tests.support.helpers import assert_close, build_random_model

H100 = SimpleNamespace(platform="gpu", compute_capability="9.0")
A100 = SimpleNamespace(platform="gpu", compute_capability="8.0")


def lower_to_text(function, platform, shape=(2, 24, 28, 3)):
    """The gradient's program inside a user's own `jit`, where only lowering knows the platform."""
    gradient = jax.jit(jax.grad(lambda x: jnp.square(function(x)).sum()))
    return gradient.trace(jnp.zeros(shape)).lower(lowering_platforms=(platform,)).as_text()


def apply_layer_norm(x):
    return layers.LayerNorm2d(3)(x)


def apply_strided_conv(x):
    return ops.conv2d(x, jnp.ones((4, 4, 3, 5)), stride=2, padding=1)


def apply_stack(x):
    return layers.Stack(lambda rngs: layers.Conv(3, 3, rngs=rngs), 2, rngs=nnx.Rngs(0))(x)


@pytest.mark.parametrize(
    ("function", "operation", "expected_platforms"),
    [
        (apply_layer_norm, "optimization_barrier", {"cpu"}),
        (lambda x: metrics.ssim(x, x / 2), "optimization_barrier", {"cpu"}),
        (apply_strided_conv, "stride = [2, 2]", {"cuda", "tpu"}),
        (max_pool, "reduce_window", {"cuda", "tpu"}),
        (apply_stack, "optimization_barrier", {"cpu"}),
        (apply_stack, "stablehlo.while", {"cpu", "tpu"}),
    ],
)
def test_each_platform_gets_its_own_implementation(function, operation, expected_platforms):
    platforms = {p for p in ("cpu", "cuda", "tpu") if operation in lower_to_text(function, p)}
    assert platforms == expected_platforms


@pytest.mark.parametrize("function", [apply_strided_conv, max_pool])
def test_implementations_agree_in_value_and_gradient(function, rng):
    x = rng.normal(size=(2, 7, 9, 3)).astype(np.float32)
    results = []
    for selected in (backend.GPU, backend.CPU):
        with backend.use_backend(selected):
            results.append(jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(x)).sum()))(x))
    assert_close(*results, 1e-4)


def test_a_model_is_traced_once_for_the_devices_of_its_input():
    seen = []

    class Probe(models.Generator):
        def forward(self, lr):
            return backend.dispatch(lambda selected, x: seen.append(selected) or x, lr)

    lr = jax.device_put(np.zeros((1, 2, 3, 3), np.float32), jax.devices("cpu")[0])
    Probe(1)(lr)
    assert seen == [backend.CPU]
    assert jax.jit(lambda: Probe(1)(lr))().shape == lr.shape  # A nested `jit` takes no options.


def test_only_the_backend_module_tests_the_platform():
    pattern = re.compile(r"default_backend|platform_dependent|(?<!sys)\.platform\b")
    sources = Path(jaxsr.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if pattern.search(path.read_text())] == ["backend.py"]


@pytest.mark.parametrize(
    ("device", "setting", "expected"),
    [
        (H100, "", backend.GPU),
        (H100, "0", backend.GPU),
        (H100, "1", backend.HOPPER),
        (A100, "1", backend.GPU),
        (SimpleNamespace(platform="tpu"), "1", backend.TPU),
    ],
)
def test_the_fused_convolution_is_a_setting_for_hopper(monkeypatch, device, setting, expected):
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    monkeypatch.setenv("JAXSR_FUSED_CONV", setting)
    assert backend.select_backend([device]) == expected
    assert not backend.select_backend([device, device]).fused_conv


@pytest.mark.parametrize(("setting", "message"), [("yes", "0 or 1"), ("1", "JAX 0.11.2 or newer")])
def test_an_unusable_setting_raises(monkeypatch, setting, message):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    monkeypatch.setenv("JAXSR_FUSED_CONV", setting)
    with pytest.raises(UserError, match=message):
        backend.select_backend([H100])


def test_only_train_steps_get_the_cpu_option_for_in_place_updates():
    devices = jax.devices("cpu")
    assert backend.get_compiler_options(devices)["xla_cpu_copy_insertion_use_region_analysis"]
    assert backend.get_compiler_options(devices, training=False) == {}


def test_xla_flags_override_the_compiler_options(monkeypatch):
    assert "CONVOLUTION" in backend.get_compiler_options([A100])["xla_gpu_enable_command_buffer"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert "xla_gpu_enable_command_buffer" not in backend.get_compiler_options([A100])


@pytest.mark.parametrize("selected", [backend.CPU, backend.GPU], ids=["cpu", "gpu"])
def test_networks_take_a_batch_with_an_explicit_sharding(selected, rng):
    model = build_random_model("RCAN", scale=2, channels=4, groups=1, blocks=1)
    lr = rng.random((2, 5, 7, 3), np.float32)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh), backend.use_backend(selected):
        sr = model(jax.device_put(lr, jax.P("data")))
    assert jax.typeof(sr).sharding.spec[0] == "data"
    assert_close(sr, model(lr), 1e-5)
