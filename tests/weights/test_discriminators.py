from functools import partial

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxsr
from jaxsr.models import UNetDiscriminator, VGGDiscriminator
from jaxsr.weights import load_discriminator, read_tensors, save_discriminator
from jaxsr.weights.variables import get_arrays
from tests.support.helpers import assert_close, build_randomized
from tests.support.perceptual_weights import create_vgg_tensors


@pytest.fixture(
    scope="module", params=[UNetDiscriminator, partial(VGGDiscriminator, 16)], ids=["unet", "vgg"]
)
def network(request):
    return build_randomized(lambda rngs: request.param(channels=2, image_channels=1, rngs=rngs))


@pytest.fixture
def path(network, tmp_path):
    save_discriminator(network, tmp_path / "discriminator.safetensors")
    return tmp_path / "discriminator.safetensors"


def test_run_directory_round_trips(network, path):
    assert_close(nnx.state(load_discriminator(path.parent)), nnx.state(network), 0)


def test_generator_loader_rejects_a_discriminator(path):
    with pytest.raises(jaxsr.UserError, match="load_discriminator reads this one"):
        jaxsr.load(path)


def test_flipped_bit_fails_the_checksum(path):
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    with pytest.raises(jaxsr.UserError, match="checksum"):
        load_discriminator(path)


def test_file_without_a_checksum_loads(network, path):
    old_path = path.with_name("old.safetensors")
    save_file(load_file(path), old_path)
    np.testing.assert_equal(get_arrays(load_discriminator(old_path)), get_arrays(network))


def test_missing_tensor_is_named(path, save_tensors):
    tensors = read_tensors(path)
    missing_key = min(key for key in tensors if key.startswith("conv1"))
    del tensors[missing_key]
    with pytest.raises(jaxsr.UserError, match=missing_key):
        load_discriminator(save_tensors(tensors))


def test_other_network_raises(save_tensors):
    with pytest.raises(jaxsr.UserError, match="no U-Net or VGG discriminator"):
        load_discriminator(save_tensors(create_vgg_tensors(16)))
