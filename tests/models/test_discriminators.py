"""The sizes, output shapes and input checks of the discriminators."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsr import UserError
from jaxsr.models import UNetDiscriminator, VGGDiscriminator


def trace_logits(make_discriminator, input_shape):
    """Returns the shape and dtype of the logits, without computing them."""

    def run_discriminator():
        return make_discriminator(channels=2, rngs=nnx.Rngs(0))(jnp.zeros(input_shape))

    return jax.eval_shape(run_discriminator)


@pytest.mark.parametrize(
    ("make_discriminator", "expected_count"),
    [
        (VGGDiscriminator, 14_499_401),
        (partial(VGGDiscriminator, 256), 21_055_049),
        (UNetDiscriminator, 4_376_897),
    ],
)
def test_published_parameter_counts(make_discriminator, expected_count):
    network = nnx.eval_shape(lambda: make_discriminator(rngs=nnx.Rngs(0)))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(network, nnx.Param))) == expected_count


@settings(max_examples=6)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 5), st.sampled_from([1, 3]))
def test_logits_are_float32_per_pixel_or_image(batch_size, height_factor, width_factor, channels):
    arguments = {"image_channels": channels, "dtype": jnp.bfloat16}
    shape = (batch_size, 8 * height_factor, 8 * width_factor)
    unet_logits = trace_logits(partial(UNetDiscriminator, **arguments), (*shape, channels))
    assert unet_logits.shape == (*shape, 1)
    assert unet_logits.dtype == jnp.float32

    size = 8 * 2**height_factor
    make_vgg = partial(VGGDiscriminator, size, **arguments)
    vgg_logits = trace_logits(make_vgg, (batch_size, size, size, channels))
    assert vgg_logits.shape == (batch_size, 1)
    assert vgg_logits.dtype == jnp.float32


@pytest.mark.parametrize(
    ("make_discriminator", "input_shape", "message"),
    [
        (UNetDiscriminator, (1, 16, 20, 3), "multiples of 8, not 20x16"),
        (UNetDiscriminator, (1, 3, 16, 16), r"\(N, H, W, 3\)"),
        (VGGDiscriminator, (1, 128, 96, 3), "input_size of 128"),
        (partial(VGGDiscriminator, 96), (1, 96, 96, 3), "power of two"),
    ],
)
def test_invalid_shapes_raise(make_discriminator, input_shape, message):
    with pytest.raises(UserError, match=message):
        trace_logits(make_discriminator, input_shape)
