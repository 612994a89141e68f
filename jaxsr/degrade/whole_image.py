"""Degrades one image of any size, with a bounded number of compiled programs."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsr import backend
from jaxsr.degrade.bicubic import Bicubic
from jaxsr.degrade.degradation import Degradation
from jaxsr.degrade.per_sample import use_operand_backend
from jaxsr.memory import check_host_memory, estimate_program_bytes
from jaxsr.ops import crop_to_multiple, from_float, to_float
from jaxsr.ops.host_resize import downscale_image, get_downscaled_size

DegradationFunction = Callable[[Array, Array], tuple[Array, Array]]

# One RealESRGAN program for a CPU holds about 2,200 of Linux's 65,530 memory maps.
_MAX_CACHED_PROGRAMS = 12
_CHUNK_LENGTH = 2**18
_MAX_UNCHECKED_VALUES = 3 * 512 * 512
_HOST_BYTES_PER_VALUE = 10  # Two uint8 and two float32 copies of the image.


def degrade_image(degradation: Degradation, key: Array, image: np.ndarray) -> np.ndarray:
    """Degrades one whole image.

    `Bicubic` on uint8 runs in bands and compiles nothing. Otherwise each image size compiles a
    program, and only the most recently used programs stay in memory.

    Args:
        degradation: a pure function of a key and a batch, with a `scale`.
        key: the PRNG key.
        image: (H, W, C). Rows and columns beyond a multiple of the scale are dropped, as in
            evaluation.

    Returns:
        The (H // scale, W // scale, C) network input, in the dtype of `image`.

    Raises:
        UserError: the image is too small, or its program needs more memory than is available.
    """
    scale = degradation.scale
    height, width = get_downscaled_size(image, scale)
    if type(degradation) is Bicubic and image.dtype == np.uint8:
        return np.array(downscale_image(np.asarray(image), scale))
    operation = f"{type(degradation).__name__} on {image.shape[1]}x{image.shape[0]} pixels"
    check_host_memory(_HOST_BYTES_PER_VALUE * image.size, operation)
    # Padding to a multiple of the optional `size_step` reduces the number of distinct sizes.
    lr_size_step = math.ceil(getattr(degradation, "size_step", 1) / scale)
    extra_rows = (-height % lr_size_step) * scale
    extra_columns = (-width % lr_size_step) * scale
    padding = ((0, extra_rows), (0, extra_columns), (0, 0))
    padded = np.pad(crop_to_multiple(image, scale), padding, "symmetric")
    hr = jax.device_put(_convert_in_chunks(to_float, padded[None]))
    with use_operand_backend(key, hr):
        program: Any = _get_program(degradation, hr.shape)
        if hr.size > _MAX_UNCHECKED_VALUES and backend.is_host_platform([hr.device]):
            lowered = program.lower(key, hr)
            executable = lowered.compile()  # The call below reuses it.
            check_host_memory(estimate_program_bytes(lowered, executable, hr.device), operation)
        lr, _ = program(key, hr)
    cropped = np.asarray(lr)[0, :height, :width]
    return _convert_in_chunks(functools.partial(from_float, dtype=image.dtype), cropped)


def _get_program(degradation: Degradation, shape: tuple[int, ...]) -> DegradationFunction:
    """Returns `degradation` under a `jit` that is used for this `shape` only."""
    # A user's degradation may be mutable, and unhashable. Its bound method hashes by identity.
    attributes = repr(getattr(degradation, "__dict__", None))
    if isinstance(degradation, Hashable):
        with contextlib.suppress(TypeError):  # One of its fields is unhashable.
            return _create_program(degradation, shape, attributes)
    return _create_program(degradation.__call__, shape, attributes)


@functools.lru_cache(_MAX_CACHED_PROGRAMS)
def _create_program(function: DegradationFunction, *_cache_key: Any) -> DegradationFunction:
    # JAX frees an executable with the function that it compiled, so each entry has its own.
    return jax.jit(lambda key, hr: function(key, hr))


def _convert_in_chunks(convert: Callable[[Array], Array], image: np.ndarray) -> np.ndarray:
    """Applies the elementwise `convert` to chunks of one length, so that it compiles once.

    Inside the degradation's program, XLA would fuse the conversion and change its rounding.
    """
    values = np.pad(image.ravel(), (0, -image.size % _CHUNK_LENGTH))
    chunks = [convert(jax.device_put(chunk)) for chunk in values.reshape(-1, _CHUNK_LENGTH)]
    return np.concatenate(chunks)[: image.size].reshape(image.shape)
