import dataclasses

import jax
import numpy as np
import pytest

from jaxsr import backend, memory
from jaxsr.inference import planning
from jaxsr.inference.planning import TilePlanner
from jaxsr.inference.predictor import TilePredictor, TileType
from tests.inference.support import LocalModel, PoolingModel
from tests.support.helpers import build_random_model, build_randomized

UINT8 = np.dtype(np.uint8)


def create_planner(model, selected_backend=backend.CPU, precision=None, **options):
    with backend.use_backend(selected_backend):
        return TilePlanner(TilePredictor(model, jax.devices()[0], precision=precision), **options)


def plan_tile_size(planner, height, width):
    image = np.broadcast_to(np.uint8(0), (height, width, 3))
    rows, columns = planner.plan_tiles(image).grid
    return rows.tile_size, columns.tile_size


def set_available_memory(monkeypatch, byte_count):
    monkeypatch.setattr(memory, "get_available_memory", lambda device: byte_count)


def test_a_recurring_size_gets_fitted_tiles():
    model = build_random_model("MiniSR")
    assert plan_tile_size(create_planner(model, repeats=1000), 90, 120) == (90, 120)
    planner = create_planner(model)
    tile_sizes = [plan_tile_size(planner, 90, 120) for _ in range(1000)]
    assert tile_sizes[0] == (168, 168)
    assert tile_sizes[-1] == (90, 120)


@pytest.mark.parametrize("name", ["SRVGGNetCompact", "RRDBNet"])
def test_many_sizes_share_few_tile_sizes_on_a_gpu(monkeypatch, rng, name):
    set_available_memory(monkeypatch, 2**36)
    planner = create_planner(build_random_model(name, channels=8), backend.GPU)
    tile_sizes = {plan_tile_size(planner, *size) for size in rng.integers(160, 1500, (300, 2))}
    assert len(tile_sizes) <= len(backend.GPU.tile_sizes) + 1


def test_deep_network_tiles_are_platform_independent_at_highest_precision(monkeypatch):
    set_available_memory(monkeypatch, 2**36)
    model = build_random_model("RRDBNet", channels=8)
    for selected_backend in (backend.CPU, backend.GPU, backend.TPU):
        planner = create_planner(model, selected_backend, "highest")
        tile_sizes = [plan_tile_size(planner, *size) for size in [(200, 300), (300, 900)] * 2]
        assert tile_sizes == [(200, 300), (300, 530)] * 2


@pytest.mark.parametrize(("name", "scale"), [("Bicubic", 128), ("VDSR", 16), ("VDSR", 32)])
def test_large_scales_need_no_more_memory_than_a_usual_tile(name, scale):
    height, width = plan_tile_size(create_planner(build_random_model(name, scale=scale)), 24, 32)
    assert height * width <= max(24 * 32, (168 * 4 / scale) ** 2)


def test_tiles_stop_growing_with_the_image():
    planner = create_planner(build_random_model("MiniSR", channels=3, blocks=1))
    assert max(plan_tile_size(planner, 30_000, 40_000)) <= 512


def test_tiles_shrink_until_they_fit(monkeypatch):
    monkeypatch.setattr(planning, "_MIN_BYTES_PER_PIXEL", 1)
    planner = create_planner(build_randomized(PoolingModel))
    planner.available_bytes = planner.predictor.get_memory_bytes(TileType(700, 900, 3, UINT8)) // 2
    tile_type = TileType(*plan_tile_size(planner, 700, 900), 3, UINT8)
    required_bytes = planner.predictor.get_memory_bytes(tile_type)
    assert planner.available_bytes / 3 < required_bytes <= planner.available_bytes


def test_batches_shrink_until_they_fit(monkeypatch):
    monkeypatch.setattr(planning, "_MIN_BYTES_PER_PIXEL", 1)
    planner = create_planner(build_randomized(LocalModel), backend.GPU)
    tile_type = TileType(256, 256, 3, UINT8)
    planner.available_bytes = planner.predictor.get_memory_bytes(tile_type, 8)
    assert planner.get_max_batch_size(tile_type) == 16
    assert planner.select_batch_size(tile_type, 16) == 8


def test_padding_ends_once_it_has_cost_a_compilation():
    selected_backend = dataclasses.replace(backend.GPU, compile_cost=1e9, batch_pixels=4096)
    planner = create_planner(build_randomized(LocalModel), selected_backend)
    tile_type = TileType(16, 16, 3, UINT8)
    assert planner.select_batch_size(tile_type, 16) == 16
    batch_sizes = [planner.select_batch_size(tile_type, 1) for _ in range(100)]
    assert (batch_sizes[0], batch_sizes[-1]) == (16, 1)
    assert planner.select_batch_size(tile_type, 15) == 16


def test_a_size_leaves_its_bucket_once_padding_has_cost_a_compilation(monkeypatch, compilations):
    monkeypatch.setattr(TilePredictor, "get_memory_bytes", lambda self, tile_type: 0)
    model = build_random_model("RCAN", channels=4, groups=1, blocks=1)
    planner = create_planner(model, dataclasses.replace(backend.CPU, compile_cost=1e9))

    def plan_tile_type(height, width):
        tile_type = planner.plan_tiles(np.zeros((height, width, 3), np.uint8)).tile_type
        return tile_type.height, tile_type.width, tile_type.is_padded

    assert [plan_tile_type(9, width) for width in (7, 8, 9)] == [(9, w, False) for w in (7, 8, 9)]
    tile_types = list(dict.fromkeys(plan_tile_type(70, 300) for _ in range(300)))
    assert (tile_types[0], tile_types[-1]) == ((384, 384, True), (70, 300, False))


def test_pooling_networks_batch_only_small_images():
    planner = create_planner(build_randomized(PoolingModel), backend.GPU)
    assert planner.get_max_batch_size(TileType(128, 128, 3, UINT8)) > 1
    assert planner.get_max_batch_size(TileType(480, 640, 3, UINT8)) == 1
