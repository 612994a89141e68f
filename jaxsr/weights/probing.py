"""Scores a checkpoint's candidate settings by running the network on test images."""

import math
from importlib import resources
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from PIL import Image

from jaxsr.layers import ActivatedConv, Layer, ResidualBlock
from jaxsr.models import Generator
from jaxsr.weights.formats.base import Settings, format_settings
from jaxsr.weights.variables import get_shapes

ImageSet = Literal["detailed", "smooth"]

# The values that the probed network is built with. `Probe` applies each candidate's own.
NEUTRAL_SETTINGS: Settings = {
    "residual_scale": 1.0,
    "pixel_range": 1.0,
    "mean": [0.0, 0.0, 0.0],
    "activation": "relu",
}

_PHOTO_PATH = "data/photos/train/astronaut.png"
_LR_SIZE = 16
_BORDER = 2  # LR pixels whose value depends on how the resize treats the image edge.
_MAX_PATCH_COUNT = 16
_SINGLE_PATCH_MARGIN_DB = 0.12
_PARAMETER_PATCH_BUDGET = 6_000_000  # Bounds parameters * patches, the cost of a forward pass.


class Probe:
    """Scores settings by the L1 error on bicubically downscaled images, as -20 log10(error) dB.

    L1 is the loss that these networks are trained with, so the score is stationary at the training
    settings. All candidates share one compiled program.

    Args:
        model: the network, built with `NEUTRAL_SETTINGS` for `setting_names`. It is modified.
        setting_names: the settings that vary between candidates.
    """

    def __init__(self, model: Generator, setting_names: set[str]) -> None:
        self.scale: int = model.scale
        self._model = model
        self._scores: dict[tuple[str, str, int], float] = {}
        self._targets = _make_targets(model)
        parameter_count = sum(math.prod(shape) for shape in get_shapes(model).values())
        max_patch_count = max(_PARAMETER_PATCH_BUDGET // parameter_count, 1)
        self._patch_count = min(max_patch_count, _MAX_PATCH_COUNT)
        self._inputs = {
            image_set: _resize(hr, _LR_SIZE).clip(0, 1) for image_set, hr in self._targets.items()
        }
        for _, layer in list(nnx.iter_modules(model)):
            if isinstance(layer, ResidualBlock):
                stack_shape = layer.conv1.kernel.shape[:-4]
                if "residual_scale" in setting_names:
                    layer.attention = _ScaledAttention(layer.attention, stack_shape)
            elif isinstance(layer, ActivatedConv):
                stack_shape = layer.conv.kernel.shape[:-4]
            else:
                continue
            if "activation" in setting_names:
                layer.activation = _MixedActivation(stack_shape)

    @property
    def margin_db(self) -> float:
        """The score difference on detailed images that the choice of patches can explain."""
        return _SINGLE_PATCH_MARGIN_DB / math.sqrt(self._patch_count)

    def increase_patch_count(self) -> None:
        """Quadruples the number of patches, up to `_MAX_PATCH_COUNT`, which halves `margin_db`."""
        self._patch_count = min(4 * self._patch_count, _MAX_PATCH_COUNT)

    def compute_score(self, settings: Settings, image_set: ImageSet) -> float:
        """Returns the score in dB, or minus infinity if the output is not finite."""
        key = (format_settings(settings), image_set, self._patch_count)
        if key not in self._scores:
            lr = self._inputs[image_set][: self._patch_count]
            sr = self._run_model(NEUTRAL_SETTINGS | settings, lr)
            self._scores[key] = _compute_score(sr, self._targets[image_set][: self._patch_count])
        return self._scores[key]

    def compute_bicubic_score(self) -> float:
        """Returns the score of bicubic upscaling on the detailed images, in dB."""
        sr = _resize(self._inputs["detailed"][: self._patch_count], _LR_SIZE * self._model.scale)
        return _compute_score(sr, self._targets["detailed"][: self._patch_count])

    def _run_model(self, settings: Settings, lr: np.ndarray) -> np.ndarray:
        for _, layer in nnx.iter_modules(self._model):
            if isinstance(layer, _ScaledAttention):
                _set_parameter(layer.residual_scale, settings["residual_scale"])
            elif isinstance(layer, _MixedActivation):
                _set_parameter(layer.coefficients, _get_coefficients(settings["activation"]))
        mean = np.asarray(settings["mean"], np.float32)
        if lr.shape[-1] != 3:
            mean = mean.mean()
        pixel_range = np.float32(settings["pixel_range"])
        with jax.default_matmul_precision("highest"):
            output = np.asarray(self._model((lr - mean) * pixel_range))
        return output / pixel_range + mean


class _ScaledAttention(nnx.Module):
    """The last layer of a residual branch, times a `residual_scale` that is a run-time value."""

    def __init__(self, attention: Layer, stack_shape: tuple[int, ...]) -> None:
        self.attention = attention
        self.residual_scale = nnx.Param(jax.device_put(np.ones(stack_shape, np.float32)))

    def __call__(self, x: Array) -> Array:
        return self.residual_scale[...] * self.attention(x)


class _MixedActivation(nnx.Module):
    """A weighted sum of max(x, 0), min(x, 0), GELU and SiLU, with run-time `coefficients`."""

    def __init__(self, stack_shape: tuple[int, ...]) -> None:
        self.coefficients = nnx.Param(jax.device_put(np.zeros((*stack_shape, 4), np.float32)))

    def __call__(self, x: Array) -> Array:
        positive, negative, gelu, silu = self.coefficients[...]
        piecewise_linear = positive * jnp.maximum(x, 0) + negative * jnp.minimum(x, 0)
        return piecewise_linear + gelu * nnx.gelu(x, approximate=False) + silu * nnx.silu(x)


def _get_coefficients(activation: str | Settings) -> tuple[float, ...]:
    if isinstance(activation, dict):  # A leaky ReLU.
        return (1, activation["slope"], 0, 0)
    return {"relu": (1, 0, 0, 0), "gelu": (0, 0, 1, 0), "silu": (0, 0, 0, 1)}[activation]


def _set_parameter(parameter: nnx.Param[Array], value: float | tuple[float, ...]) -> None:
    parameter.set_value(jax.device_put(np.full(parameter.shape, value, np.float32)))


def _make_targets(model: Generator) -> dict[ImageSet, np.ndarray]:
    """Returns HR patches of a photo, and smooth color gradients that any network preserves."""
    with resources.files("jaxsr").joinpath(_PHOTO_PATH).open("rb") as file:
        photo = np.asarray(Image.open(file).reduce(2), np.float32) / 255
    photo = photo[..., np.arange(model.image_channels) % 3]
    hr_size = _LR_SIZE * model.scale
    if hr_size > len(photo):
        photo = _resize(photo[None], hr_size)[0]
    # The first patch, the only one for a large network, shows the face.
    centers = np.random.default_rng(0).uniform(0.1, 0.9, (_MAX_PATCH_COUNT, 2))
    centers[0] = (0.23, 0.44)
    corners = (centers * len(photo) - hr_size / 2).astype(int).clip(0, len(photo) - hr_size)
    hr = np.stack([photo[top : top + hr_size, left : left + hr_size] for top, left in corners])
    return {"detailed": hr, "smooth": _resize(_resize(hr, 3), hr_size).clip(0, 1)}


def _resize(images: np.ndarray, size: int) -> np.ndarray:
    """Resizes (N, H, W, C) bicubically with Pillow, which needs no compilation."""
    resized = np.empty((len(images), size, size, images.shape[-1]), np.float32)
    for index, channel in np.ndindex(len(images), images.shape[-1]):
        plane = Image.fromarray(images[index, :, :, channel])
        plane = plane.resize((size, size), Image.Resampling.BICUBIC)
        resized[index, :, :, channel] = np.asarray(plane)
    return resized


def _compute_score(sr: np.ndarray, hr: np.ndarray) -> float:
    if not np.isfinite(sr).all():
        return -math.inf
    border = _BORDER * hr.shape[1] // _LR_SIZE
    error = (sr.astype(np.float64) - hr)[:, border:-border, border:-border]
    return float(-20 * np.log10(np.abs(error).mean() + 1e-6))
