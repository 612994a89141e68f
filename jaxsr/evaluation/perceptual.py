"""LPIPS for images of many sizes, with a bounded number of executables."""

import functools

import jax
import numpy as np
from jax import Array

from jaxsr import backend
from jaxsr.inference import program
from jaxsr.inference.predictor import select_device
from jaxsr.memory import check_host_memory
from jaxsr.metrics.perceptual import compute_lpips
from jaxsr.models import LPIPS


class LPIPSScorer:
    """Computes `metrics.lpips` with `network` for pairs of (H, W, 3) uint8 images."""

    def __init__(self, network: LPIPS) -> None:
        self._device = select_device(network)
        self._structure, weights = program.split_model(network)
        self._weights = jax.device_put(weights, program.get_sharding(self._device))

    def __call__(self, sr: np.ndarray, hr: np.ndarray) -> float:
        selected_backend = backend.select_backend([self._device])
        executable, memory_bytes = _compile_lpips(
            self._structure, self._device, selected_backend, hr.shape
        )
        if backend.is_host_platform([self._device]):
            check_host_memory(memory_bytes, "LPIPS")
        return float(jax.device_get(executable(self._weights, np.stack([sr, hr]))))


@functools.lru_cache(program.MAX_PROGRAM_COUNT)
def _compile_lpips(
    structure: program.ModelStructure,
    device: jax.Device,
    selected_backend: backend.Backend,
    image_shape: tuple[int, ...],
) -> program.Program:
    def score_pair(network: LPIPS, pair: Array) -> Array:
        return compute_lpips(pair[0], pair[1], network)

    pair_type = jax.ShapeDtypeStruct((2, *image_shape), np.uint8)
    with backend.use_backend(selected_backend):
        lowered = program.lower_function(score_pair, structure, pair_type, device)
    return program.compile_lowered(lowered, device)
