"""Loads and saves discriminators, with BasicSR's keys."""

import os
from pathlib import Path

import safetensors.numpy
from flax import nnx

from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr._utils.files import write_atomically
from jaxsr.models import DISCRIMINATORS, Discriminator, UNetDiscriminator, VGGDiscriminator
from jaxsr.weights.checkpoint import Checkpoint, compute_checksum, read_checkpoint
from jaxsr.weights.downloads import Source, locate
from jaxsr.weights.formats.base import StateDictView, TorchFormat
from jaxsr.weights.formats.unet_discriminator import UNetDiscriminatorFormat
from jaxsr.weights.formats.vgg_discriminator import VGGDiscriminatorFormat
from jaxsr.weights.torch.converter import StateDict
from jaxsr.weights.variables import format_names, load_state_dict

RUN_DISCRIMINATOR_FILE = "discriminator.safetensors"
"""The name of the discriminator's file in a run directory."""

_CHECKSUM_KEY = "jaxsr_checksum"
_FORMATS: dict[type[Discriminator], TorchFormat] = {
    UNetDiscriminator: UNetDiscriminatorFormat(),
    VGGDiscriminator: VGGDiscriminatorFormat(),
}

SAVABLE_DISCRIMINATORS = tuple(_FORMATS)
"""The classes that `save_discriminator` accepts."""


def load_discriminator(source: Source) -> Discriminator:
    """Loads a `UNetDiscriminator` or a `VGGDiscriminator`.

    Args:
        source: a PyTorch or safetensors file, the directory of a GAN run, a URL, or a published
            name such as "realesrgan-x4plus-netd".

    Returns:
        The discriminator, in `eval()` mode.
    """
    directory = Path(source).expanduser()
    if directory.is_dir():
        source = directory / RUN_DISCRIMINATOR_FILE
    path = locate(source)
    with prefix_errors(path):
        checkpoint = read_checkpoint(path)
        _verify_checksum(checkpoint)
        torch_format = _detect_format(checkpoint.tensors)
        config = torch_format.infer_config(StateDictView(torch_format, checkpoint.tensors))
        network_class = DISCRIMINATORS[torch_format.network]
        network = nnx.eval_shape(lambda: network_class(**config, rngs=nnx.Rngs(0)))
        load_state_dict(network, torch_format.convert_from_torch(checkpoint.tensors, network))
    network.eval()
    return network


def save_discriminator(network: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Writes a safetensors file that `load_discriminator` and BasicSR's networks can load.

    Args:
        network: a `UNetDiscriminator` or a `VGGDiscriminator`.
        path: the file to create or replace. Its metadata holds a checksum of the tensors.
    """
    tensors = _get_format(network).convert_to_torch(network)
    content = safetensors.numpy.save(tensors, {_CHECKSUM_KEY: compute_checksum(tensors)})
    write_atomically(Path(path).expanduser(), content)


def _get_format(network: nnx.Module) -> TorchFormat:
    for network_class, torch_format in _FORMATS.items():
        if isinstance(network, network_class):
            return torch_format
    raise UserError(f"{type(network).__name__} is not one of BasicSR's discriminators.")


def _detect_format(tensors: StateDict) -> TorchFormat:
    for torch_format in _FORMATS.values():
        if torch_format.matches_keys(tensors):
            return torch_format
    raise UserError(f"This is no U-Net or VGG discriminator; it holds {format_names(tensors, 4)}.")


def _verify_checksum(checkpoint: Checkpoint) -> None:
    """Checks the tensors against the checksum in the metadata, if there is one."""
    expected_checksum = checkpoint.metadata.get(_CHECKSUM_KEY)
    if expected_checksum is not None and expected_checksum != compute_checksum(checkpoint.tensors):
        raise UserError(
            "This file is damaged: its tensors do not match its checksum. Copy or download it "
            f"again. If you edited it on purpose, delete `{_CHECKSUM_KEY}` from its metadata."
        )
