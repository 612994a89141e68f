import functools
import gc
import itertools
import threading

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.errors import JaxRuntimeError

from jaxsr import Upscaler, UserError, backend, memory, upscale
from jaxsr.inference import lower_forward, parallel, program, scheduling
from jaxsr.inference.predictor import TilePredictor
from jaxsr.models import Generator
from tests.inference.support import (
    SMALL_GPU,
    LocalModel,
    MeanModel,
    PoolingModel,
    assert_matches_reference,
)
from tests.support.helpers import build_random_model, build_randomized, crop_photo

IMAGE_SIZES = st.lists(st.tuples(st.integers(4, 70), st.integers(4, 70)), min_size=1, max_size=12)


def create_gpu_upscaler(model, **options):
    with backend.use_backend(SMALL_GPU):
        return Upscaler(model, **options)


def create_images(sizes):
    rng = np.random.default_rng(0)
    return [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]


@settings(max_examples=12)
@given(IMAGE_SIZES)
def test_batched_tiles_of_any_sizes_match_the_reference(sizes):
    model = build_randomized(LocalModel)
    images = create_images(sizes)
    for image, sr in zip(images, create_gpu_upscaler(model).map(images), strict=True):
        assert_matches_reference(model, image, sr)


@pytest.mark.parametrize("model_class", [LocalModel, PoolingModel])
def test_frames_run_in_uint8_batches_of_one_size(model_class, batches, compilations):
    model = build_randomized(model_class)
    frames = create_images([(31, 29)] * 11)
    compilations.clear()
    outputs = list(create_gpu_upscaler(model, repeats=10**9).map(iter(frames)))
    assert [(batch.shape, batch.dtype) for batch in batches] == [((4, 62, 58, 3), np.uint8)] * 3
    assert len(compilations) == 1
    for frame, sr in zip(frames, outputs, strict=True):
        assert_matches_reference(model, frame, sr)
        assert sr.flags.writeable


def test_batches_match_single_images_with_alpha_ensemble_and_resizing(rng):
    model = build_random_model("MiniSR", scale=2, channels=4, blocks=1, image_channels=1)
    images = [rng.integers(2**16, size=(9, 11, 4), dtype=np.uint16) for _ in range(17)]
    options = {"ensemble": True, "scale": 1.5}
    expected = [upscale(model, image, repeats=10**9, **options) for image in images]
    actual = list(create_gpu_upscaler(model, **options).map(images))
    np.testing.assert_allclose(actual, expected, atol=2)


def test_a_batch_that_exhausts_the_memory_is_retried_unbatched(monkeypatch):
    dispatch_batch = TilePredictor.dispatch_batch
    batch_sizes = []

    def dispatch_with_memory_limit(self, tiles, tile_type, batch_size):
        batch_sizes.append(batch_size)
        if batch_size > 1:
            raise JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return dispatch_batch(self, tiles, tile_type, batch_size)

    monkeypatch.setattr(TilePredictor, "dispatch_batch", dispatch_with_memory_limit)
    model = build_randomized(PoolingModel)
    frames = create_images([(31, 29)] * 9)
    for frame, sr in zip(frames, create_gpu_upscaler(model).map(frames), strict=True):
        assert_matches_reference(model, frame, sr)
    assert batch_sizes == [4] + [1] * 9


def test_a_batch_that_runs_out_of_memory_after_dispatch_is_retried(monkeypatch):
    stitch_batch = scheduling._stitch_batch
    failed_batches = []

    def stitch_with_memory_limit(tiles, results):
        if len(results[0]) > 1:
            failed_batches.append(tiles)
            raise JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return stitch_batch(tiles, results)

    monkeypatch.setattr(scheduling, "_stitch_batch", stitch_with_memory_limit)
    model = build_randomized(PoolingModel)
    frames = create_images([(31, 29)] * 25)
    for frame, sr in zip(frames, create_gpu_upscaler(model).map(frames), strict=True):
        assert_matches_reference(model, frame, sr)
    assert 1 <= len(failed_batches) < 25 // 4


def test_batched_blending_equals_unbatched_blending():
    image = crop_photo(170, 190)
    with backend.use_backend(backend.GPU):
        actual = upscale(MeanModel(), image, tile=2)
    assert np.ptp(actual[..., 0]) > 0
    np.testing.assert_allclose(actual, upscale(MeanModel(), image, tile=2), atol=1)


def test_map_reads_a_bounded_number_of_frames_ahead_from_a_reused_buffer():
    buffer = np.zeros((31, 29, 3), np.uint8)

    def generate_frames():
        for index in itertools.count():
            buffer[...] = index
            yield buffer

    outputs = create_gpu_upscaler(MeanModel()).map(generate_frames())
    for index, sr in enumerate(itertools.islice(outputs, 40)):
        assert (sr == index).all()
        assert index < buffer[0, 0, 0] <= index + 20


@pytest.mark.parametrize(
    ("invalid_value", "message"), [(255.0, "spans"), (0.0, "not finite"), (None, "decoder failed")]
)
def test_map_raises_an_error_after_all_earlier_results(invalid_value, message):
    class ReciprocalModel(nnx.Module):
        scale = 1

        def __call__(self, x):
            return 0.25 / x

    def generate_frames():
        yield from np.full((5, 31, 29), 0.5, np.float32)
        if invalid_value is None:
            raise ValueError("decoder failed")
        yield np.full((31, 29), invalid_value, np.float32)

    outputs = create_gpu_upscaler(ReciprocalModel()).map(generate_frames())
    np.testing.assert_allclose(list(itertools.islice(outputs, 5)), np.full((5, 31, 29), 0.5), 1e-6)
    with pytest.raises(ValueError, match=message):
        next(outputs)


def test_an_upscaler_keeps_its_weights_and_clones_nothing_per_image(monkeypatch):
    model = build_randomized(LocalModel)
    upscaler = Upscaler(model)
    expected = upscaler(crop_photo(9, 11))
    model.conv.kernel[...] *= 2
    monkeypatch.setattr(nnx, "clone", None)
    monkeypatch.setattr(nnx, "split", None)
    np.testing.assert_array_equal(upscaler(crop_photo(9, 11)), expected)


def test_new_weights_reuse_the_program(compilations):
    models = [build_randomized(PoolingModel, seed=seed) for seed in range(3)]
    compilations.clear()
    for model in models:
        assert_matches_reference(model, crop_photo(9, 11), upscale(model, crop_photo(9, 11)))
    assert len(compilations) == 1


def test_the_program_runs_on_the_device_of_the_weights_under_any_mesh(batches):
    devices = jax.devices("cpu")
    model = jax.device_put(build_randomized(LocalModel), devices[3])
    with jax.set_mesh(jax.make_mesh((len(devices),), ("data",), devices=devices)):
        sr = upscale(model, crop_photo(9, 11))
    assert_matches_reference(model, crop_photo(9, 11), sr)
    assert batches[0].devices() == {devices[3]}


def test_evicted_programs_are_freed(monkeypatch):
    assert program.compile_program.cache_info().maxsize == program.MAX_PROGRAM_COUNT
    small_cache = functools.lru_cache(2)(program.compile_program.__wrapped__)
    monkeypatch.setattr(program, "compile_program", small_cache)
    model = build_randomized(PoolingModel)
    client = jax.devices()[0].client
    upscaler = Upscaler(model)
    gc.collect()
    initial_count = len(client.live_executables())
    for width in range(5, 9):
        upscaler(crop_photo(7, width))
    gc.collect()
    assert len(client.live_executables()) == initial_count + 2


def test_no_trace_of_a_generator_outlives_its_program():
    traced_shapes = []

    class IdentityModel(Generator):
        def forward(self, lr):
            traced_shapes.append(lr.shape)
            return lr

    for _ in range(2):
        upscale(IdentityModel(scale=1), crop_photo(9, 11))
        program.compile_program.cache_clear()
    assert traced_shapes == [(1, 9, 11, 3)] * 2


def test_lower_forward_is_the_program_that_runs(monkeypatch, compilations):
    lower_program = program.lower_program
    texts = []

    def record_program(spec):
        lowered = lower_program(spec)
        texts.append(lowered.as_text())
        return lowered

    monkeypatch.setattr(program, "lower_program", record_program)
    upscale(build_randomized(PoolingModel), crop_photo(9, 11))
    abstract_model = nnx.eval_shape(lambda: PoolingModel(nnx.Rngs(0)))
    assert lower_forward(abstract_model, 9, 11, jax.devices()).as_text() == texts[0]


@pytest.mark.parametrize(
    ("options", "message"), [({"precision": "bfloat"}, "bfloat16"), ({"repeats": 0}, "repeats")]
)
def test_invalid_options_raise(options, message):
    with pytest.raises(UserError, match=message):
        Upscaler(MeanModel(), **options)


@pytest.mark.parametrize(("item_bytes", "concurrency"), [(1, 4), (40, 2), (1000, 1)])
def test_threads_are_limited_by_cores_and_memory(monkeypatch, item_bytes, concurrency):
    monkeypatch.setattr(parallel, "get_core_count", lambda: 4)
    monkeypatch.setattr(memory, "get_available_host_memory", lambda: 1600)
    barrier = threading.Barrier(concurrency, timeout=30)
    read_items = []

    def generate_items():
        for item in range(12):
            read_items.append(item)
            yield item

    def wait_for_other_threads(item):
        barrier.wait()
        return item

    results = parallel.map_in_threads(
        wait_for_other_threads, generate_items(), lambda _: item_bytes
    )
    for index, result in enumerate(results):
        assert result == index
        assert len(read_items) <= index + concurrency + 1
    assert index == 11
