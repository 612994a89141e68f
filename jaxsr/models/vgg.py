"""The convolutional layers of VGG (Simonyan and Zisserman, ICLR 2015), for perceptual losses."""

from collections.abc import Collection
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxsr._utils.errors import UserError, suggest_name
from jaxsr.layers import Conv
from jaxsr.ops.pool import max_pool
from jaxsr.ops.relu import relu

CONVS_PER_STAGE: dict[Literal[16, 19], tuple[int, ...]] = {16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class VGG(nnx.Module):
    """Five stages of convolutions. `jaxsr.weights.load_vgg` returns one with trained weights.

    >>> vgg = VGG(16, channels=4, rngs=nnx.Rngs(0))
    >>> vgg(jnp.zeros((1, 20, 30, 3)), ["relu2_2"])["relu2_2"].shape
    (1, 10, 15, 8)

    Args:
        depth: 16 for VGG16, 19 for VGG19.
        channels: the number of channels in the first stage.
        rngs: the random streams for the initial weights.

    Attributes:
        widths: the number of channels in each stage.
        dtype: the dtype that the layers compute in; see `set_compute_dtype`.
    """

    def __init__(self, depth: Literal[16, 19] = 19, channels: int = 64, *, rngs: nnx.Rngs) -> None:
        self.depth = depth
        self.dtype: DTypeLike | None = None
        self.widths = tuple(channels * factor for factor in (1, 2, 4, 8, 8))
        stages = []
        in_channels = 3
        for conv_count, width in zip(CONVS_PER_STAGE[depth], self.widths, strict=True):
            convs = []
            for _ in range(conv_count):
                convs.append(Conv(in_channels, width, rngs=rngs))
                in_channels = width
            stages.append(nnx.List(convs))
        self.stages = nnx.List(stages)

    def __call__(self, images: Array, layers: Collection[str]) -> dict[str, Array]:
        """Computes the features of some layers.

        Args:
            images: grayscale or RGB images in [0, 1], (N, H, W, C).
            layers: names such as `conv5_4`, before the activation, and `relu5_4`, after it.

        Returns:
            The features by name, in the dtype of `images`. Those of stage s have the shape
            (N, H // 2**(s - 1), W // 2**(s - 1), widths[s - 1]).
        """
        stage_count = self._count_required_stages(layers)
        _, height, width, _ = images.shape
        min_size = 2 ** (stage_count - 1)
        if min(height, width) < min_size:
            raise UserError(
                f"An image of {width}x{height} pixels is too small for VGG's stage {stage_count}: "
                f"its width and height must be at least {min_size}."
            )
        mean, std = jnp.array([_IMAGENET_MEAN, _IMAGENET_STD], images.dtype)[:, None, None, None]
        x = jnp.asarray((images - mean) / std, self.dtype)
        features = {}
        for stage_number, convs in enumerate(self.stages[:stage_count], start=1):
            if stage_number > 1:
                x = max_pool(x)
            for conv_number, conv in enumerate(convs, start=1):
                x = conv(x)
                features[f"conv{stage_number}_{conv_number}"] = x
                x = relu(x)
                features[f"relu{stage_number}_{conv_number}"] = x
        return {name: features[name].astype(images.dtype) for name in layers}

    def _count_required_stages(self, layers: Collection[str]) -> int:
        """Returns the number of the last stage that contains one of `layers`."""
        stage_numbers = {}
        for stage_number, conv_count in enumerate(CONVS_PER_STAGE[self.depth], start=1):
            for conv_number in range(conv_count, 0, -1):
                stage_numbers[f"conv{stage_number}_{conv_number}"] = stage_number
                stage_numbers[f"relu{stage_number}_{conv_number}"] = stage_number
        for name in layers:
            if name not in stage_numbers:
                hint = suggest_name(name, stage_numbers)
                raise UserError(f"VGG{self.depth} has no layer '{name}'. {hint}")
        return max(stage_numbers[name] for name in layers)
