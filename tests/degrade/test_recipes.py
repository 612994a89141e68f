import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from scipy import ndimage

from jaxsr import UserError, backend, degrade
from jaxsr.config.loading import parse_yaml
from jaxsr.ops import crop_border
from jaxsr.ops.host_resize import downscale_image
from jaxsr.training.step import TrainStep
from tests.support.helpers import build_random_model, crop_photo

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("name", "scale", "channel_count"),
    [
        ("BI", 2, 3),
        ("BD", 4, 1),
        ("DN", 3, 3),
        ("denoising", 1, 1),
        ("deblurring", 1, 3),
        ("jpeg-removal", 2, 3),
        ("real-esrgan", 1, 1),
    ],
)
def test_recipes_return_8_bit_inputs_and_unchanged_targets(name, scale, channel_count):
    hr = np.stack([crop_photo(13 * scale, 18 * scale, seed) for seed in (3, 4)])
    hr = hr[..., :channel_count]
    degradation = degrade.build_degradation({"name": name}, scale)
    lr, target = map(np.asarray, degradation(KEY, hr))
    np.testing.assert_allclose(target * 255, hr, atol=1e-4)
    np.testing.assert_allclose(lr * 255, np.rint(lr.clip(0, 1) * 255), atol=1e-4)
    assert lr.shape == (2, 13, 18, channel_count)
    clean_lr = hr.reshape(2, 13, scale, 18, scale, channel_count).mean(axis=(2, 4)) / 255
    assert 0 < np.abs(lr - clean_lr).mean() < 0.2


def test_bd_is_gaussian_blur_and_decimation():
    image = crop_photo(39, 54, seed=3)
    blurred = ndimage.gaussian_filter(
        image.astype(float), 1.6, mode="nearest", radius=3, axes=(0, 1)
    )
    lr = degrade.degrade_image(degrade.BD(), KEY, image)
    assert np.abs(lr - blurred[1::3, 1::3]).max() < 0.501


def test_dn_is_bicubic_plus_noise():
    image = crop_photo(301, 400) // 8 + 112  # Mid-range values, so that noise is not clipped.
    lr = degrade.degrade_image(degrade.DN(), KEY, image)
    noise = lr.astype(float) - downscale_image(image, 3)
    assert noise.mean() == pytest.approx(0, abs=0.4)
    assert noise.std() == pytest.approx(30, abs=0.4)


@pytest.mark.parametrize("recipe", [degrade.BD(2), degrade.Deblurring(2, size=9, noise=0)])
def test_margin_covers_all_boundary_effects(recipe):
    image = crop_photo(64, 72, seed=3)[None]
    image_lr, _ = recipe(KEY, image)
    patch_lr, _ = recipe(KEY, crop_border(image, 4 * recipe.scale))
    actual = crop_border(patch_lr, recipe.margin)
    expected = crop_border(image_lr, recipe.margin + 4)
    np.testing.assert_allclose(actual, expected, atol=1.01 / 255)


def test_random_resizes_keep_inputs_aligned_with_targets():
    stages = [
        degrade.Resize((0.15, 1.5)),
        degrade.Resize((0.3, 1.2), of="input"),
        degrade.Resize(of="input"),
    ]
    pipeline = degrade.Pipeline(4, stages, round=False)
    # Each pixel holds the coordinates of its center, in input pixels.
    rows, columns = (np.indices((200, 168), np.float32) + 0.5) / 4
    hr = np.dstack([rows, columns, rows])
    lr, _ = pipeline(KEY, np.broadcast_to(hr, (64, *hr.shape)))
    expected = np.dstack(np.indices((50, 42)) + 0.5)
    shifts = np.asarray(lr)[..., :2] - expected
    assert np.abs(shifts.mean(axis=(1, 2))).max() < 0.02
    assert len(np.unique(shifts.std(axis=(1, 2, 3)))) > 50


def shard_batch(batch, device_count, axis_type=AxisType.Auto):
    mesh = Mesh(jax.devices()[:device_count], ("data",), axis_types=(axis_type,))
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))


def test_real_esrgan_is_independent_of_sharding_and_needs_no_communication():
    hr = np.broadcast_to(crop_photo(48, 56, seed=3), (8, 48, 56, 3))
    sharded_hr = shard_batch(hr, 4)
    recipe = degrade.RealESRGAN(sharpen_target=True)

    @jax.jit
    def flip_and_degrade(key, batch):
        return recipe(key, batch[:, ::-1])

    program = flip_and_degrade.lower(KEY, sharded_hr).compile()
    assert not re.search("all-gather|all-reduce|all-to-all|collective|callback", program.as_text())
    lr, target = program(KEY, sharded_hr)
    single_device_lr, _ = recipe(KEY, hr[:, ::-1])
    np.testing.assert_array_equal(lr, single_device_lr)
    np.testing.assert_allclose(target, degrade.unsharp_mask(hr[:, ::-1]), atol=1e-6)
    assert len(np.unique(np.asarray(lr), axis=0)) == 8


def test_batched_real_esrgan_equals_serial_on_8_devices():
    # The recipe and shape of the previous test, which has compiled the serial implementation.
    hr = np.stack([crop_photo(48, 56, seed) for seed in range(8)])
    recipe = degrade.RealESRGAN(sharpen_target=True)
    expected, _ = recipe(KEY, hr)
    with backend.use_backend(backend.GPU):
        program = jax.jit(recipe.__call__).lower(KEY, shard_batch(hr, 8)).compile()
    assert not re.search("all-gather|all-reduce|all-to-all|collective", program.as_text())
    actual, _ = program(KEY, shard_batch(hr, 8))
    # Rounding can move a JPEG coefficient to the next step, which changes a whole block.
    sample_errors = np.abs(np.asarray(actual) - expected).mean((1, 2, 3)) * 255
    assert np.median(sample_errors) < 0.01
    assert sample_errors.max() < 1


def test_pipeline_runs_under_explicit_sharding_and_shard_map():
    noise = degrade.Sometimes(0.5, degrade.GaussianNoise())
    pipeline = degrade.Pipeline(2, [degrade.Blur(size=5), degrade.Shrink(), noise])
    hr = np.stack([crop_photo(12, 16, seed) for seed in range(4)])
    expected = np.asarray(pipeline(KEY, hr)[0])
    actual, _ = pipeline(KEY, shard_batch(hr, 2, AxisType.Explicit))
    np.testing.assert_array_equal(actual, expected)

    repeated_hr = shard_batch(np.concatenate([hr, hr]), 2)
    degrade_shards = jax.shard_map(
        lambda shard: pipeline(KEY, shard)[0],
        mesh=repeated_hr.sharding.mesh,
        in_specs=PartitionSpec("data"),
        out_specs=PartitionSpec("data"),
    )
    np.testing.assert_array_equal(jax.jit(degrade_shards)(repeated_hr)[4:], expected)


def test_pipeline_from_yaml_equals_pipeline_from_python():
    text = """
    name: Pipeline
    stages:
      - {name: Blur, kind: {gaussian: 3, sinc: 1}, sigma: [0.5, 2]}
      - Shrink
      - {name: Sometimes, probability: 0.5, stage: [PoissonNoise, {name: JPEG, quality: 60}]}
    """
    stages = [
        degrade.Blur({"gaussian": 3, "sinc": 1}, sigma=(0.5, 2)),
        degrade.Shrink(),
        degrade.Sometimes(0.5, [degrade.PoissonNoise(), degrade.JPEG(60)]),
    ]
    assert degrade.build_degradation(parse_yaml(text, "text"), 2) == degrade.Pipeline(2, stages)


@pytest.mark.parametrize(
    ("stages", "shape", "message"),
    [
        (["JPEG"], (1, 8, 8, 3), "do not end at 1/2"),
        ([degrade.Resize((0.5, 1)), "Shrink"], (1, 8, 8, 3), "cannot follow a random resize"),
        (["Shrink"], (1, 9, 8, 3), "does not divide"),
        (["Shrink"], (8, 8, 3), r"must have shape \(N, H, W, 1\)"),
    ],
)
def test_invalid_stages_and_shapes_raise(stages, shape, message):
    with pytest.raises(UserError, match=message):
        degrade.Pipeline(2, stages)(KEY, np.zeros(shape, np.uint8))


def test_train_step_has_no_all_gather():
    model = build_random_model("MiniSR", scale=1, channels=4, blocks=1)
    step = TrainStep(model, optax.sgd(0.1), degradation=degrade.Deblurring(size=5))
    batch = jax.device_put(np.zeros((8, 12, 12, 3), np.uint8), step.batch_sharding)
    with jax.numpy_dtype_promotion("standard"):
        program = step.compiled.lower(step.init(), batch).compile().as_text()
    assert "fft" in program
    assert "all-gather" not in program
