import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsr import UserError, upscale
from jaxsr.models import Bicubic
from jaxsr.ops.host_resize import resize_image
from tests.support import reference
from tests.support.helpers import build_random_model, crop_photo


@pytest.fixture(scope="module")
def model():
    return build_random_model("MiniSR", scale=2, channels=4, blocks=1)


@pytest.mark.parametrize(
    ("dtype", "max_value"), [(np.uint8, 255), (np.uint16, 65535), (np.float64, 1)]
)
@pytest.mark.parametrize("channel_shape", [(), (1,), (3,)])
def test_the_output_has_the_dtype_and_channels_of_the_input(dtype, max_value, channel_shape, rng):
    image = (rng.random((5, 7, *channel_shape)) * max_value).astype(dtype)
    sr = upscale(Bicubic(3), image)
    assert (sr.shape, sr.dtype) == ((15, 21, *channel_shape), dtype)
    expected = (
        reference.resize(image.reshape(5, 7, -1), (15, 21)).clip(0, max_value).reshape(sr.shape)
    )
    np.testing.assert_allclose(sr, expected, atol=0.52 if max_value > 1 else 1e-6)


def test_ensemble_is_the_mean_of_eight_flips_and_rotations(model):
    image = crop_photo(6, 9).astype(np.float32) / 255
    results = []
    for rotation_count in range(4):
        for step in (1, -1):
            sr = model(np.rot90(image, rotation_count)[None, ::step])[0]
            results.append(np.rot90(sr[::step], -rotation_count))
    expected = np.mean(results, 0).clip(0, 1)
    np.testing.assert_allclose(upscale(model, image, ensemble=True), expected, atol=1e-5)


def test_another_scale_resizes_the_result(model):
    image = crop_photo(6, 9)
    expected = reference.resize(upscale(model, image), (6, 9)).clip(0, 255)
    np.testing.assert_allclose(upscale(model, image, scale=1), expected, atol=2)


def test_a_grayscale_network_runs_on_each_channel():
    model = build_random_model("MiniSR", channels=4, blocks=1, image_channels=1)
    image = crop_photo(6, 9)
    expected = np.dstack([upscale(model, image[..., channel]) for channel in range(3)])
    np.testing.assert_allclose(upscale(model, image), expected, atol=1)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), "H, W"),
        (np.zeros((0, 8, 3), np.uint8), "H, W"),
        (np.zeros((8, 8, 3), np.int64), "uint8"),
        (np.full((8, 8, 3), 255.0), "spans"),
        (np.full((8, 8, 3), np.nan), "spans"),
    ],
)
def test_invalid_images_raise(model, image, message):
    with pytest.raises(UserError, match=message):
        upscale(model, image)


def test_non_finite_output_is_an_error(model):
    with pytest.raises(UserError, match="not finite"):
        upscale(jax.tree.map(lambda x: x * np.nan, model), crop_photo(6, 9))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"scale": 1.5}, (9, 14)),
        ({"scale": 5}, (30, 45)),
        ({"size": (7, 31)}, (7, 31)),
        ({"size": (None, 30)}, (20, 30)),
        ({"size": (4, None)}, (4, 6)),
    ],
)
def test_scale_and_size_resize_the_output(model, options, size):
    image = crop_photo(6, 9) / np.float32(255)
    expected = reference.resize(upscale(model, image), size).clip(0, 1)
    np.testing.assert_allclose(upscale(model, image, **options), expected, atol=1e-5)


@given(*[st.integers(1, 150)] * 4)
def test_resizing_equals_the_reference(height, width, new_height, new_width):
    image = crop_photo(height, width) / 255
    size = (new_height, new_width)
    expected = reference.resize(image, size).clip(0, 1)
    np.testing.assert_allclose(resize_image(image, size), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0}, "positive"),
        ({"tile": 0}, "positive"),
        ({"size": (None, None)}, "one may be None"),
        ({"size": (3, 4), "scale": 2}, "either"),
        ({"scale": 10**5}, "limit of 4000 megapixels"),
    ],
)
def test_invalid_options_raise(model, options, message):
    with pytest.raises(UserError, match=message):
        upscale(model, crop_photo(6, 9), **options)


@pytest.mark.parametrize("color_count", [1, 3])
def test_transparent_color_is_ignored_and_constant_alpha_is_kept(model, color_count, rng):
    alpha = np.repeat(np.uint8([[0, 255, 90]] * 6), 3, 1)[..., None]
    color = crop_photo(6, 9)[..., :color_count]
    noisy = np.where(alpha, color, rng.integers(256, size=color.shape, dtype=np.uint8))
    sr = upscale(model, np.dstack([color, alpha]))
    np.testing.assert_array_equal(sr, upscale(model, np.dstack([noisy, alpha])))
    assert (sr[:, [0, 3, 8, 9, 14, 17], -1] == [0, 0, 255, 255, 90, 90]).all()
    extended = np.pad(color[:, 3:], ((0, 0), (3, 0), (0, 0)), "edge")
    np.testing.assert_array_equal(sr[..., :-1], upscale(model, extended))


def test_opaque_alpha_stays_opaque_at_any_size(model):
    image = np.dstack([crop_photo(6, 9), np.full((6, 9), 255, np.uint8)]).astype(np.uint16) * 257
    assert (upscale(model, image, scale=1.7)[..., 3] == 65535).all()


def test_a_four_channel_network_runs_on_rgba(rng):
    model = build_random_model("MiniSR", scale=2, channels=4, blocks=1, image_channels=4)
    image = rng.random((6, 9, 4), np.float32)
    image[:2, :, 3] = 0
    expected = np.asarray(model(image[None]))[0].clip(0, 1)
    np.testing.assert_allclose(upscale(model, image), expected, atol=1e-5)
    with pytest.raises(UserError, match="takes 4 channels, but the image has 3"):
        upscale(model, image[..., :3])
