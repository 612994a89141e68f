import numpy as np
import pytest

from jaxsr import data, degrade
from jaxsr.ops import crop_border, from_float
from jaxsr.ops.host_resize import downscale_image
from tests.support.helpers import crop_photo, save_with_pillow


def create_coordinate_image(height, width):
    """Returns an RGB image whose first two channels are each pixel's row and column."""
    rows, columns = np.indices((height, width), np.uint8)
    return np.dstack([rows, columns, np.ones_like(rows)])


@pytest.mark.parametrize("scale", [2, 3, 4, 8])
def test_downscaled_patches_equal_crops_of_the_downscaled_image(scale):
    image = crop_photo(7 * scale + 1, 10 * scale - 1)
    degradation = degrade.Bicubic(scale)
    shape = data.PatchShape(size=4 * scale, scale=scale, margin=degradation.margin * scale)
    lr_corners = list(np.ndindex(4, 6))
    patches = [shape.crop_patch(image, top * scale, left * scale) for top, left in lr_corners]
    lr_patches, _ = degradation(None, np.stack(patches))
    actual = from_float(crop_border(lr_patches, degradation.margin), np.uint8)
    lr_image = downscale_image(image, scale)
    expected = [lr_image[top : top + 4, left : left + 4] for top, left in lr_corners]
    np.testing.assert_array_equal(actual, expected)


def test_batch_depends_only_on_seed_and_index(photo_directory):
    images = data.cache_images(data.find_images(photo_directory / "train"))
    shape = data.PatchShape(size=16, scale=2, margin=4)
    batches = data.patch_batches(images, shape, batch_size=7, seed=1)
    same_seed_batches = data.patch_batches(images, shape, batch_size=7, seed=1)
    other_seed_batches = data.patch_batches(images, shape, batch_size=7, seed=2)
    assert batches[0].shape == (7, 24, 24, 3)
    assert batches[0].dtype == np.uint8
    np.testing.assert_array_equal(batches[1000], same_seed_batches[998:][2])
    assert len({batch.tobytes() for batch in (batches[0], batches[5], other_seed_batches[0])}) == 3


def test_every_aligned_position_is_sampled(tmp_path, rng):
    path = save_with_pillow(tmp_path / "a.png", create_coordinate_image(9, 13))
    (image,) = data.cache_images([path])
    shape = data.PatchShape(size=4, scale=4, margin=0)
    corners = {tuple(shape.sample_patch(image, rng)[0, 0, :2]) for _ in range(99)}
    assert corners == {(top, left) for top in (0, 4) for left in (0, 4, 8)}


def test_input_and_target_patches_are_aligned(tmp_path):
    lr = create_coordinate_image(9, 14)
    hr = np.pad(lr.repeat(3, axis=0).repeat(3, axis=1), ((0, 2), (0, 1), (0, 0)))
    save_with_pillow(tmp_path / "hr/0001.png", hr)
    save_with_pillow(tmp_path / "lr/X3/0001x3.png", lr)
    save_with_pillow(tmp_path / "lr/X2/0001x2.png", create_coordinate_image(14, 21))
    pairs = data.Reader(3).open_pairs([(tmp_path / "lr", tmp_path / "hr")])
    shape = data.PatchShape(size=21, scale=3, margin=0)
    inputs, targets = data.patch_batches(pairs, shape, batch_size=300, seed=0)[0]
    np.testing.assert_array_equal(inputs.repeat(3, axis=1).repeat(3, axis=2), targets)
    assert {tuple(corner) for corner in inputs[:, 0, 0, :2]} == set(np.ndindex(3, 8))


def test_each_epoch_is_a_new_permutation_of_the_images():
    images = data.Reader(1).open_images(np.arange(9, dtype=np.uint8).reshape(9, 1, 1, 1))
    shape = data.PatchShape(size=1, scale=1, margin=0)
    epochs = data.patch_batches(images, shape, batch_size=45, seed=0)[3].reshape(5, 9)
    np.testing.assert_array_equal(np.sort(epochs), [range(9)] * 5)
    assert len(np.unique(epochs, axis=0)) == 5


def test_batch_has_the_widest_dtype_and_channel_count():
    arrays = [
        np.full((4, 5), 51, np.uint8),
        np.full((6, 4, 3), 13107, np.uint16),
        np.full((4, 4, 1), 0.2),
    ]
    images = data.Reader(1).open_images(arrays)
    shape = data.PatchShape(size=4, scale=1, margin=2)
    batch = data.patch_batches(images, shape, batch_size=3, seed=0)[0]
    np.testing.assert_array_equal(batch, np.full((3, 8, 8, 3), 13107, np.uint16), strict=True)


@pytest.mark.parametrize(("factor", "expected_stride"), [(1, 1), (0.5, 2), (0.1, 40 / 16)])
def test_rescaled_patches_are_unaligned_and_limited_by_the_image_size(factor, expected_stride):
    rows, columns = np.indices((40, 53), np.uint8)
    ramps = np.dstack([2 * rows, 2 * columns, np.full_like(rows, 255)])
    images = data.Reader(4).open_images([ramps])
    shape = data.PatchShape(size=16, scale=4, margin=0, rescale=(factor,))
    batch = data.patch_batches(images, shape, batch_size=40, seed=0)[0]
    assert batch.shape == (40, 16, 16, 3)
    assert batch.dtype == np.uint8
    increase_over_8_pixels = batch[:, 12, 12, :2] - batch[:, 4, 4, :2]
    np.testing.assert_allclose(increase_over_8_pixels, 2 * 8 * expected_stride, atol=1)
    assert (batch[..., 2] == 255).all()
    source_columns = batch[:, 4, 4, 1] // 2
    assert set(source_columns % shape.scale) == {0, 1, 2, 3}
