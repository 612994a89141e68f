"""Networks with shapes instead of weights, so that compiling a recipe downloads nothing."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from jaxsr import models, weights
from jaxsr._utils.errors import UserError
from jaxsr.config.schema import FinetuneConfig
from jaxsr.training.setup import NetworkLoader
from jaxsr.weights.downloads import find_published_name

PUBLISHED_GENERATORS: dict[str, dict[str, Any]] = {
    "realesrgan-x4plus": {"name": "RRDBNet"},
    "realesrgan-x2plus": {"name": "RRDBNet", "scale": 2},
    "realesrgan-x4plus-anime-6b": {"name": "RRDBNet", "preset": "anime"},
    "realesrnet-x4plus": {"name": "RRDBNet"},
    "esrgan-x4": {"name": "RRDBNet"},
    "realesr-animevideov3": {"name": "SRVGGNetCompact"},
    "realesr-general-x4v3": {"name": "SRVGGNetCompact", "preset": "general"},
    "realesr-general-wdn-x4v3": {"name": "SRVGGNetCompact", "preset": "general"},
    **{
        f"edsr-{preset}-x{scale}": {"name": "EDSR", "preset": preset, "scale": scale}
        for preset in ("baseline", "large")
        for scale in (2, 3, 4)
    },
    **{f"rcan-x{scale}": {"name": "RCAN", "scale": scale} for scale in (2, 3, 4, 8)},
    **{f"srcnn-x{scale}": {"name": "SRCNN", "scale": scale} for scale in (2, 3, 4)},
    "vdsr": {"name": "VDSR"},
}
"""The architecture of each generator in `jaxsr.weights.PUBLISHED_MODELS`."""

PUBLISHED_DISCRIMINATORS = ("realesrgan-x4plus-netd", "realesrgan-x2plus-netd")
"""The published models that are a `UNetDiscriminator` of the default size."""

_VGG_DEPTHS: dict[str, Any] = {"vgg16": 16, "vgg19": 19}
# The arguments of `jaxsr.load` that are not settings of the network.
_LOADING_OPTIONS = ("entry", "layout", "denoise", "blend", "quiet", "requested_scale")


class AbstractNetworkLoader(NetworkLoader):
    """Builds published networks from their known architectures. Local files are still read."""

    def build_network(self, constructor: Callable[..., Any], key: Any) -> Any:
        return nnx.eval_shape(functools.partial(super().build_network, constructor, key))

    def build_generator(self, model_config: Mapping[str, Any], seed: int) -> models.Model:
        return models.build_abstract_model(model_config)

    def load_generator(self, settings: FinetuneConfig) -> models.Generator | None:
        name = find_published_name(settings.source or "")
        if name in PUBLISHED_GENERATORS:
            options = settings.options.items()
            overrides = {key: value for key, value in options if key not in _LOADING_OPTIONS}
            model = models.build_abstract_model(PUBLISHED_GENERATORS[name] | overrides)
            return models.clone_with_scale(model, settings.options.get("requested_scale"))
        _check_is_local(settings.source)
        return super().load_generator(settings)

    def transfer_weights(self, source: models.Model, model: models.Model) -> None:
        """Does nothing, because the program does not depend on the values of the weights."""

    def load_discriminator(self, source: str) -> nnx.Module:
        if find_published_name(source) in PUBLISHED_DISCRIMINATORS:
            return self.build_network(models.UNetDiscriminator, 0)
        _check_is_local(source)
        return super().load_discriminator(source)

    def load_vgg(self, network: str = "vgg19") -> models.VGG:
        if network.lower() in _VGG_DEPTHS:
            return self.build_network(
                functools.partial(models.VGG, _VGG_DEPTHS[network.lower()]), 0
            )
        _check_is_local(network)
        return weights.load_vgg(network)

    def load_lpips(self, vgg: str = "vgg16", heads: str | None = None) -> models.LPIPS:
        trunk = self.load_vgg(vgg)
        if trunk.depth != 16:
            raise UserError(f"LPIPS needs a VGG16, but vgg={vgg!r} is a VGG{trunk.depth}.")
        return self.build_network(functools.partial(models.LPIPS, trunk.widths[0]), 0)


def _check_is_local(source: str | None) -> None:
    if source is not None and ("://" in source or find_published_name(source)):
        raise UserError(
            f"The architecture of {source} is unknown, and compiling downloads nothing. "
            "Download the file, and give its path instead."
        )
