"""The contract of `Generator`, for every built-in network."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsr
from tests.support.helpers import assert_close, build_random_model, crop_photo
from tests.support.small_models import BUILT_IN_MODELS, SMALL_MODEL_CONFIGS


@pytest.fixture(scope="module", params=BUILT_IN_MODELS)
def model(request):
    return build_random_model(request.param, **SMALL_MODEL_CONFIGS[request.param])


@pytest.fixture
def batch(rng):
    return rng.random((2, 13, 15, 3), np.float32)


def test_output_shape_for_any_input_size(model):
    for height, width in [(1, 1), (13, 15)]:
        sr = model(jnp.full((2, height, width, 3), 0.5))
        assert sr.shape == (2, height * model.scale, width * model.scale, 3)
        assert jnp.isfinite(sr).all()


def test_save_and_load(model, batch, tmp_path):
    jaxsr.save(model, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(jaxsr.load(tmp_path / "model.safetensors")(batch), model(batch))


def test_bfloat16_is_close_to_float32(model, batch, tmp_path):
    jaxsr.save(model, tmp_path / "model.safetensors")
    sr = jaxsr.load(tmp_path / "model.safetensors", dtype=jnp.bfloat16)(batch)
    assert sr.dtype == jnp.float32
    assert_close(sr, model(batch), 0.05)


def test_tiled_output_equals_whole_image_output(model):
    image = crop_photo(21, 101).astype(np.float32) / 255
    expected = model(image[None])[0].clip(0, 1)
    np.testing.assert_allclose(jaxsr.upscale(model, image, tile=11), expected, atol=1e-5)


def test_plain_jax_transformations(model, batch):
    def upscale_image(model, image):
        return model(image[None])[0]

    expected = model(batch)
    assert_close(jax.vmap(upscale_image, (None, 0))(model, batch), expected, 1e-5)
    assert_close(jax.pmap(upscale_image, in_axes=(None, 0))(model, batch), expected, 1e-5)
    compute_gradients = jax.grad(lambda model, lr: jnp.square(model(lr)).mean(), argnums=(0, 1))
    gradients = jax.tree.leaves(jax.jit(compute_gradients)(model, batch))
    is_nonzero = [np.any(gradient) for gradient in gradients]
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert np.mean(is_nonzero) > 0.7  # The only ReLU of a narrow bottleneck may be inactive.


def test_conversion_to_linen(model, batch):
    linen = nnx.bridge.ToLinen(lambda: nnx.clone(model), skip_rng=True)
    variables = linen.init(jax.random.key(0), batch)
    assert_close(linen.apply(variables, batch), model(batch), 1e-6)
    zero_weight_output = linen.apply(jax.tree.map(jnp.zeros_like, variables), batch)
    assert np.allclose(zero_weight_output, model(batch)) == (not jax.tree.leaves(model))


@pytest.mark.parametrize("scale", [2, 3, 4, 8])
@pytest.mark.parametrize("name", [name for name in BUILT_IN_MODELS if name != "Bicubic"])
def test_grayscale_at_every_scale(name, scale):
    config = {**SMALL_MODEL_CONFIGS[name], "name": name, "scale": scale, "image_channels": 1}
    model = nnx.eval_shape(lambda: jaxsr.models.build(config, rngs=nnx.Rngs(0)))
    sr = jax.eval_shape(lambda model, lr: model(lr), model, jnp.zeros((2, 13, 15, 1)))
    assert sr.shape == (2, 13 * scale, 15 * scale, 1)


@pytest.mark.parametrize(
    ("shape", "dtype", "hint"),
    [
        ((1, 3, 8, 8), float, "transpose"),
        ((1, 8, 8, 3), np.uint8, "to_float"),
        ((1, 8, 8, 4), float, "Pass 3 channels"),
        ((8, 8, 3), float, r"image\[None\]"),
    ],
)
def test_invalid_input_raises_with_a_hint(model, shape, dtype, hint):
    with pytest.raises(jaxsr.UserError, match=hint):
        model(np.zeros(shape, dtype))
