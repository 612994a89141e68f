"""Tests the batched implementation, which accelerators run, against the serial one."""

import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsr import backend, degrade
from jaxsr.degrade.distributions import sample_index
from tests.support.helpers import crop_photo

KEY = jax.random.key(0)
SERIAL_OPERATION = re.compile(r"stablehlo\.(while|case|if|scatter|sort)\b")


def make_batch(sample_count, height, width):
    return np.stack([crop_photo(height, width, seed) for seed in range(sample_count)])


def run_batched(function, *arguments):
    with backend.use_backend(backend.GPU):
        return function(*arguments)


def lower_to_text(degradation, platform):
    traced = jax.jit(degradation.__call__).trace(KEY, np.zeros((2, 168, 180, 3), np.uint8))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    "name",
    ["Bicubic", "MixedBicubic", "BD", "DN", "Deblurring", "JPEGRemoval", "RealESRGAN"],
)
def test_recipes_have_no_loop_branch_scatter_or_sort(name):
    degradation = degrade.build_degradation({"name": name}, 4)
    for platform in ("cuda", "tpu"):
        assert not SERIAL_OPERATION.search(run_batched(lower_to_text, degradation, platform))


@pytest.mark.parametrize(("platform", "has_loop"), [("cpu", True), ("cuda", False), ("tpu", False)])
def test_lowering_platform_selects_the_implementation(platform, has_loop):
    pipeline = degrade.Pipeline(1, [lambda key, batch: 1 - batch])
    assert ("stablehlo.while" in lower_to_text(pipeline, platform)) == has_loop


@pytest.mark.parametrize("channel_count", [1, 3])
def test_noise_equals_serial_noise_in_every_size_bucket(channel_count):
    stage = degrade.OneOf([degrade.GaussianNoise(grey=0.5), degrade.PoissonNoise(grey=0.5)])
    sample_count = 24
    pixels = make_batch(sample_count, 23, 170)[..., :channel_count].transpose(0, 3, 1, 2)
    # Posterizing varies the distinct 8-bit values, which set the Poisson noise's photon count.
    steps = np.resize([1, 3, 7, 20, 50], (sample_count, 1, 1, 1))
    pixels = (pixels // steps * steps / 255).astype(np.float32)
    sizes = np.resize(np.int32([[7, 57], [8, 58], [17, 30], [23, 170]]), (sample_count, 2))
    samples = jax.random.split(KEY, sample_count), degrade.PaddedImage(pixels, sizes, (23, 170))

    def add_noise(sample):
        image = stage.apply(*sample)
        return jnp.where(image.compute_valid_mask(), image.pixels, 0)

    expected = jax.lax.map(add_noise, samples)
    actual = run_batched(jax.jit(jax.vmap(add_noise)), samples)
    # Rounding can move a Poisson quantile across an integer.
    assert np.mean(np.abs(actual - expected) > 1e-5) < 1e-4


def test_batched_implementation_runs_inside_shard_map():
    pipeline = degrade.Pipeline(1, [degrade.Sometimes(0.5, degrade.PoissonNoise(grey=0.5))])
    hr = make_batch(4, 9, 14)
    mesh = Mesh(jax.devices()[:2], ("data",))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    sharded_hr = jax.device_put(np.concatenate([hr, hr]), sharding)
    degrade_shards = jax.shard_map(
        lambda shard: pipeline(KEY, shard)[0],
        mesh=mesh,
        in_specs=PartitionSpec("data"),
        out_specs=PartitionSpec("data"),
    )
    actual = run_batched(jax.jit(degrade_shards), sharded_hr)
    np.testing.assert_allclose(actual[4:], pipeline(KEY, hr)[0], atol=1e-6)


@dataclass(frozen=True)
class RandomInvert(degrade.Stage):
    def apply(self, key, image):
        def invert(cropped):
            is_inverted = jax.random.bernoulli(key)
            return jax.lax.cond(is_inverted, lambda x: 1 - x, jnp.sqrt, cropped.pixels)

        return image.map_pixels(invert)


def scale_randomly(key, batch):
    return batch * jax.random.uniform(key)


def square_on_host(key, batch):
    return jax.pure_callback(np.square, jax.ShapeDtypeStruct(batch.shape, batch.dtype), batch)


@pytest.mark.parametrize("stage", [RandomInvert(), scale_randomly, square_on_host])
def test_user_stages_run_in_both_implementations(stage):
    pipeline = degrade.Pipeline(1, [stage], round=False)
    hr = make_batch(6, 9, 14)
    expected, _ = jax.jit(pipeline.__call__)(KEY, hr)
    actual, _ = run_batched(pipeline, KEY, hr)
    assert np.abs(expected - hr / np.float32(255)).mean() > 0.05
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("weights", [(1.0,), (0.8, 0.2), (40.5, 0.0, 10.8, 2.7, 10.0)])
def test_sample_index_equals_random_choice(weights):
    probabilities = jnp.float32(weights) / jnp.float32(weights).sum()

    def sample_both(key):
        return sample_index(key, weights), jax.random.choice(key, len(weights), p=probabilities)

    actual, expected = jax.jit(jax.vmap(sample_both))(jax.random.split(KEY, 2000))
    np.testing.assert_array_equal(actual, expected)
