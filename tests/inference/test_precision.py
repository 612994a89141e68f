import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsr
from jaxsr import backend, data, degrade
from jaxsr.inference import program
from jaxsr.models import LPIPS, set_compute_dtype
from jaxsr.training.validation import Validation
from tests.inference.support import LocalModel
from tests.support.helpers import build_random_model, build_randomized, crop_photo, save_with_pillow


@pytest.fixture
def products(monkeypatch, compilations):
    """The (dtype, precision) of all convolutions and matmuls, in the programs lowered for a TPU."""
    product_types = set()
    lower_function = program.lower_function

    def record_products(function, structure, input_type, device):
        def run_inference(weights, x):
            return function(nnx.merge(structure.graph, structure.tree.unflatten(weights)), x)

        traced = jax.jit(run_inference).trace(list(structure.weight_types), input_type)
        for line in traced.lower(lowering_platforms=("tpu",)).as_text().splitlines():
            if re.search(r"stablehlo\.(convolution|dot_general)", line):
                dtype = re.search(r"\(tensor<[\dx]*(\w+)>", line)[1]
                product_types.add((dtype, "highest" if "HIGHEST" in line else "default"))
        return lower_function(function, structure, input_type, device)

    monkeypatch.setattr(program, "lower_function", record_products)
    with backend.use_backend(backend.TPU), jax.default_matmul_precision(None):
        yield product_types


@pytest.mark.parametrize(
    ("precision", "model_dtype", "image_dtype", "expected"),
    [
        (None, None, np.uint8, ("f32", "default")),
        (None, jnp.bfloat16, np.uint8, ("bf16", "default")),
        (None, None, np.uint16, ("f32", "highest")),
        (None, jnp.bfloat16, np.float32, ("f32", "highest")),
        ("float32", jnp.bfloat16, np.uint16, ("f32", "default")),
        ("bfloat16", None, np.uint16, ("bf16", "default")),
        ("highest", jnp.bfloat16, np.uint8, ("f32", "highest")),
    ],
)
def test_precision_selects_the_products(products, precision, model_dtype, image_dtype, expected):
    model = build_randomized(LocalModel)
    set_compute_dtype(model, model_dtype)
    with jax.numpy_dtype_promotion("standard"):
        jaxsr.upscale(model, np.ones((3, 3, 3), image_dtype), precision=precision)
    assert products == {expected}
    assert model.conv.dtype == model_dtype


def test_evaluate_uses_highest_precision_for_the_model_and_lpips(products, tmp_path):
    save_with_pillow(tmp_path / "a.png", crop_photo(34, 38))
    model = build_random_model("RCAN", scale=2, channels=16, groups=1, blocks=1)
    lpips = build_randomized(lambda rngs: LPIPS(2, rngs=rngs))
    set_compute_dtype(model, jnp.bfloat16)
    set_compute_dtype(lpips, jnp.bfloat16)
    assert jaxsr.evaluate(tmp_path, model, lpips=lpips).lpips is not None
    assert products == {("f32", "highest")}


def test_validation_equals_evaluate_and_compiles_only_once(products, compilations, tmp_path):
    for index, size in enumerate([(34, 38), (31, 36)]):
        save_with_pillow(tmp_path / "hr" / f"{index}.png", crop_photo(*size))
    validation = Validation(data.Reader(2).open_images(tmp_path / "hr"), degrade.Bicubic(2))
    model = build_random_model("RCAN", scale=2, channels=16, groups=1, blocks=1)
    updated_model = jax.tree.map(lambda x: 0.9 * x, model)
    expected = jaxsr.evaluate(tmp_path / "hr", updated_model)
    set_compute_dtype(model, jnp.bfloat16)
    set_compute_dtype(updated_model, jnp.bfloat16)
    first_report = validation.run(model).report
    compilations.clear()
    report = validation.run(updated_model).report
    assert not compilations
    assert list(report.images.values()) == list(expected.images.values())
    assert list(report.images) == list(first_report.images)
    assert report.psnr != first_report.psnr
    assert products == {("f32", "highest")}
