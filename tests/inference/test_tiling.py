import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage

import jaxsr
from jaxsr import memory
from jaxsr.inference.stitching import Stitcher
from jaxsr.inference.tiling import AxisTiling, TileGrid
from tests.inference.support import MeanModel, PoolingModel, apply_to_whole_image
from tests.support.helpers import build_random_model, build_randomized, crop_photo, load_with_pillow
from tests.support.small_models import SMALL_MODEL_CONFIGS

LOCAL_MODEL_NAMES = [name for name in SMALL_MODEL_CONFIGS if name not in ("RCAN", "CAN", "NAFNet")]
LENGTHS = st.integers(1, 70)


@settings(max_examples=300)
@given(st.integers(1, 300), st.integers(1, 80), st.integers(0, 40), st.sampled_from([1, 2, 16]))
def test_windows_partition_the_axis_and_include_the_overlap(length, tile, overlap, multiple):
    windows = AxisTiling.from_max_size(length, tile + 2 * overlap, overlap, multiple).windows
    assert [pixel for window in windows for pixel in window.keep] == list(range(length))
    assert len({len(window.read) for window in windows}) == 1
    for read, keep in windows:
        assert 0 <= read.start <= max(keep.start - overlap, 0)
        assert min(keep.stop + overlap, length) <= read.stop <= length
        assert len(read) <= tile + 2 * overlap + 4 * (multiple - 1)
        assert read.start % multiple == 0


@settings(max_examples=400)
@given(LENGTHS, LENGTHS, LENGTHS, LENGTHS, st.integers(0, 6), st.sampled_from([1, 2, 4]))
def test_any_grid_equals_the_untiled_result(
    height, width, max_size, tile_size, layer_count, multiple
):
    def apply_network(x):  # Every layer pads with zeros, and a pixel's index in its cell matters.
        x = x * (1 + np.indices(x.shape)[:2] % multiple).prod(0)
        for _ in range(layer_count):
            x = ndimage.uniform_filter(x, (3, 3, 1), mode="constant") + 1
        return x.repeat(2, 0).repeat(2, 1)

    image = np.random.default_rng(0).random((height, width, 1))
    rows = AxisTiling.from_max_size(height, max_size, layer_count, multiple)
    columns = AxisTiling.from_max_size(width, max_size, layer_count, multiple)
    grid = TileGrid(rows, columns).with_tile_size(tile_size)
    tiles = grid.split_image(image)
    assert {tile.shape for tile in tiles} == {(grid.rows.tile_size, grid.columns.tile_size, 1)}
    stitcher = Stitcher(grid, 2, 1, image.dtype)
    stitcher.output[...] = np.nan
    for index in np.random.default_rng(0).permutation(len(tiles)):
        stitcher.add_tile(index, apply_network(tiles[index]))
    np.testing.assert_allclose(stitcher.output, apply_network(image))


@pytest.mark.parametrize("name", LOCAL_MODEL_NAMES)
@settings(max_examples=1)
@example(43, 39, None)
@given(st.integers(17, 70), st.integers(61, 70), st.integers(3, 30))
def test_every_local_model_equals_its_untiled_result(name, height, width, tile):
    model = build_random_model(name, **SMALL_MODEL_CONFIGS[name])
    image = crop_photo(height, width) / np.float32(255)
    assert model.receptive_radius is not None
    sr = jaxsr.upscale(model, image, tile=tile)
    np.testing.assert_allclose(sr, apply_to_whole_image(model, image), atol=2e-5)


@pytest.mark.parametrize(
    ("file", "size", "tile"),
    [
        ("realesr-animevideov3.pth", (1, 1), None),
        ("realesr-animevideov3.pth", (45, 131), 60),
        ("vdsr.pth", (23, 70), 18),
        ("srcnn_x2.pth", (37, 75), None),
    ],
)
def test_published_weights_equal_their_untiled_result(public_data, file, size, tile):
    model = jaxsr.load(public_data / "checkpoints" / file, quiet=True)
    image = load_with_pillow(public_data / "Set14/HR/comic.bmp")[: size[0], : size[1]]
    expected = 255 * apply_to_whole_image(model, image / np.float32(255))
    assert np.abs(jaxsr.upscale(model, image, tile=tile) - expected).max() < 0.51


def test_the_ensemble_is_the_same_in_tiles():
    model = build_random_model("RRDBNet", **SMALL_MODEL_CONFIGS["RRDBNet"])
    image = crop_photo(5, 131) / np.float32(255)
    tiled = jaxsr.upscale(model, image, ensemble=True, tile=9)
    untiled = jaxsr.upscale(model, image, ensemble=True, tile=200)
    np.testing.assert_allclose(tiled, untiled, atol=2e-5)


def test_many_sizes_share_one_program(compilations):
    model = build_random_model("MiniSR", scale=4, channels=3, blocks=1)
    compilations.clear()
    for height in range(12, 78, 3):
        assert jaxsr.upscale(model, crop_photo(height, 89 - height), scale=3).shape[0] == 3 * height
    assert len(compilations) == 1


def test_a_module_without_a_radius_runs_untiled(compilations):
    model = build_randomized(PoolingModel)
    image = crop_photo(259, 263) / np.float32(255)
    compilations.clear()
    sr = jaxsr.upscale(model, image)
    assert len(compilations) == 1  # The memory analysis reuses the program.
    np.testing.assert_allclose(sr, apply_to_whole_image(model, image), atol=1e-5)


def test_an_image_that_exceeds_the_memory_is_tiled_without_seams(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda device: 1000)
    ramp = (np.indices((450, 470)).sum(0) / np.float32(920)).astype(np.float32)
    sr = jaxsr.upscale(MeanModel(), ramp)
    assert np.ptp(sr) > 0.3
    assert max(np.abs(np.diff(sr, axis=axis)).max() for axis in (0, 1)) < 1 / 255


def test_a_radius_counts_listed_layers_and_no_weights():
    class ConvList(jaxsr.layers.Local):
        def __init__(self, rngs):
            self.gain = nnx.Param(jnp.ones(3))
            self.convs = nnx.List([jaxsr.layers.Conv(3, 3, size, rngs=rngs) for size in (3, 5)])

    assert build_randomized(ConvList).receptive_radius == 3
    assert build_random_model("SRVGGNetCompact", channels=2).receptive_radius == 18


def test_a_subclass_that_pools_does_not_inherit_the_radius():
    class CenteredBlock(jaxsr.layers.ResidualBlock):
        def __call__(self, x):
            return super().__call__(x - x.mean((1, 2), keepdims=True))

    model = build_random_model("ResidualNet", scale=1, channels=2, blocks=1, block=CenteredBlock)
    image = crop_photo(19, 200) / np.float32(255)
    expected = apply_to_whole_image(model, image)
    np.testing.assert_allclose(jaxsr.upscale(model, image), expected, atol=2e-5)
