"""Runs the Pallas kernels in JAX's interpreter.

The interpreter lacks three features of the hardware: views of shared memory that alias, loads from
negative offsets, and dependent launches. The fixture emulates these, and nothing else.
"""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxsr.ops.gpu import tiles


@pytest.fixture
def interpreter(monkeypatch):
    start_hardware_store = tiles.start_store

    def start_load(source, position, buffers, slot, barrier):
        images, matrix = buffers
        _, height, width, channels = images.shape
        padded = jnp.pad(source[position.image], ((1, height), (1, width), (0, 0)))
        corner = (position.top + 1, position.left + 1, 0)
        tile = lax.dynamic_slice(padded, corner, (height, width, channels))
        matrix[slot] = tile.reshape(-1, channels)
        plgpu.commit_smem()
        plgpu.barrier_arrive(barrier)

    def start_store(destination, position, buffers, slot, halo=0):
        images, matrix = buffers
        images[slot] = matrix[slot].reshape(images.shape[1:])
        plgpu.commit_smem()
        start_hardware_store(destination, position, buffers, slot, halo)

    monkeypatch.setattr(plgpu, "RefUnion", lambda *views: views)
    monkeypatch.setattr(plgpu, "griddepcontrol_wait", lambda: None)
    monkeypatch.setattr(plgpu, "griddepcontrol_launch_dependents", lambda: None)
    monkeypatch.setattr(tiles, "start_load", start_load)
    monkeypatch.setattr(tiles, "start_store", start_store)
    # With two multiprocessors, every warpgroup loops over several tiles of a small image.
    monkeypatch.setattr(tiles, "MULTIPROCESSOR_COUNT", 2)
    with plgpu.force_gpu_interpret_mode(), jax.numpy_dtype_promotion("standard"):
        yield
