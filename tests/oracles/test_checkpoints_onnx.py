import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsr
from jaxsr.weights import export_onnx
from tests.support import generated_models
from tests.support.helpers import assert_close, build_random_model

SMALL_SETTINGS = {"channels": 4, "blocks": 1}
NETWORKS = [
    ("EDSR", {"scale": 3, "attention": "simam", **SMALL_SETTINGS}),
    (
        "EDSR",
        {
            "scale": 2,
            "norm": "batch",
            "upsampler": "transposed",
            "skip": "bilinear",
            **SMALL_SETTINGS,
        },
    ),
    ("MiniSR", {"scale": 3, **SMALL_SETTINGS}),
    ("RCAN", {"scale": 2, "channels": 4, "groups": 2, "blocks": 2}),
    ("CAN", {"scale": 2, "channels": 16, "groups": 1, "blocks": 1}),
    ("RRDBNet", {"scale": 1, "growth": 2, **SMALL_SETTINGS}),
    ("SRVGGNetCompact", SMALL_SETTINGS),
    (
        "NAFNet",
        {"channels": 4, "encoders": (1,), "middle": 1, "decoders": (1,), "local_pooling": 6},
    ),
    ("SRCNN", {"scale": 2, "channels": (4, 4), "image_channels": 1}),
    ("VDSR", {"channels": 4, "layers": 3}),
]


@pytest.fixture
def onnxruntime():
    pytest.importorskip("jax2onnx", reason="the onnx extra is not installed")
    return pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(("name", "arguments"), NETWORKS)
def test_one_file_runs_at_any_size(onnxruntime, tmp_path, rng, name, arguments):
    original_cumsum = jnp.cumsum
    model = build_random_model(name, **arguments)
    model.eval()
    assert export_onnx(model, tmp_path / "model.onnx").difference < 1e-4  # At 21x30.
    assert jnp.cumsum is original_cumsum
    lr = rng.random((2, 13, 1, model.image_channels), np.float32)
    sr = run_onnx(onnxruntime, tmp_path / "model.onnx", lr)
    assert sr.std() > 0.01
    np.testing.assert_allclose(sr, model(lr), rtol=0, atol=1e-4)


def test_layer_that_needs_a_fixed_size_raises(onnxruntime, tmp_path):
    model = build_random_model(
        "EDSR", activation=lambda x: x[:, np.arange(x.shape[1])], **SMALL_SETTINGS
    )
    with pytest.raises(jaxsr.UserError, match="does not export with a free size"):
        export_onnx(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def run_onnx(onnxruntime, path, lr):
    (sr,) = onnxruntime.InferenceSession(path).run(["sr"], {"lr": lr.transpose(0, 3, 1, 2)})
    return sr.transpose(0, 2, 3, 1)


@pytest.mark.parametrize("seed", generated_models.SEEDS)
def test_generated_networks_export(onnxruntime, tmp_path, rng, seed):
    model = generated_models.Generated(seed, rngs=nnx.Rngs(seed))
    export_onnx(model, tmp_path / "model.onnx")
    model.eval()
    lr = rng.random((2, 5, 7, 3), np.float32)
    expected = nnx.jit(lambda model: model(lr))(model)
    assert_close(run_onnx(onnxruntime, tmp_path / "model.onnx", lr), expected, 1e-5)


def test_a_declared_size_multiple_is_padded_in_the_graph(onnxruntime, tmp_path, rng):
    export_onnx(generated_models.Windowed(), tmp_path / "model.onnx")
    lr = rng.random((2, 5, 8, 3), np.float32)
    actual = run_onnx(onnxruntime, tmp_path / "model.onnx", lr)
    assert_close(actual, generated_models.compute_windowed_reference(lr), 1e-5)


def test_a_network_that_pads_to_a_window_exports_at_a_fixed_size(onnxruntime, tmp_path, rng):
    class SelfPadding(generated_models.Windowed):
        size_multiple = 1

        def __call__(self, lr):
            _, height, width, _ = lr.shape
            padded = jnp.pad(lr, [(0, 0), (0, -height % 4), (0, -width % 4), (0, 0)], "reflect")
            return super().__call__(padded)[0][:, : 2 * height, : 2 * width]

    with pytest.raises(jaxsr.UserError, match="--size"):
        export_onnx(SelfPadding(), tmp_path / "model.onnx")
    export_onnx(SelfPadding(), tmp_path / "model.onnx", size=(5, 7))
    lr = rng.random((1, 5, 7, 3), np.float32)
    actual = run_onnx(onnxruntime, tmp_path / "model.onnx", lr)
    assert_close(actual, generated_models.compute_windowed_reference(lr), 1e-5)
