import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from jaxsr.ops import resize
from jaxsr.ops.host_resize import downscale_image
from tests.support import reference
from tests.support.helpers import assert_close, crop_photo, load_with_pillow

sizes = st.tuples(st.integers(1, 150), st.integers(1, 20))


@given(sizes, sizes)
@example((1, 1), (4, 4))
@example((200, 3), (67, 131))
def test_follows_matlabs_definition(input_size, output_size):
    image = np.random.default_rng(0).random((*input_size, 3), np.float32)
    assert_close(resize(image, output_size), reference.resize(image, output_size), 1e-5)


@pytest.mark.parametrize("size", [(19, 31), (171, 279)])
def test_matches_pillow_away_from_the_border(size):
    plane = crop_photo(57, 93)[..., 0].astype(np.float32)
    expected = np.asarray(Image.fromarray(plane).resize(size[::-1], Image.Resampling.BICUBIC))
    assert_close(resize(plane[..., None], size)[6:-6, 6:-6, 0], expected[6:-6, 6:-6], 1e-5)


def test_integers_round_and_clip_after_each_axis(rng):
    image = rng.integers(0, 2, (2, 8, 12, 3), np.uint8) * 255
    for actual, expected in zip(resize(image, (16, 6)), image, strict=True):
        for size in [(16, 12), (16, 6)]:
            expected = np.floor(reference.resize(expected, size) + 0.5).clip(0, 255)
        assert actual.dtype == np.uint8
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_reproduces_set5_inputs_bit_for_bit(scale, public_data):
    for name in ["baby", "bird", "butterfly", "head", "woman"]:
        expected = load_with_pillow(public_data / f"Set5/LR_bicubic/X{scale}/{name}x{scale}.png")
        np.testing.assert_array_equal(
            downscale_image(load_with_pillow(public_data / f"Set5/HR/{name}.png"), scale), expected
        )
