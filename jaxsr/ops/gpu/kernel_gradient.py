"""The kernel gradients of all layers of a stack, in one launch.

A single layer's gradient is too small to divide among all multiprocessors: each would write a
partial sum larger than its share of the input. With all layers at once, few partial sums suffice.
Each of a block's three warpgroups accumulates one kernel column.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxsr.ops.gpu import tiles
from jaxsr.ops.gpu.tiles import CHANNELS, Tiling

_TILE = (16, 8)
_STAGE_COUNT = 3  # The tiles in flight, which fill the shared memory.
_MAX_WAVES = 2


class _Scratch(NamedTuple):
    inputs: Any
    cotangents: Any
    inputs_ready: Any
    cotangents_ready: Any
    cotangents_consumed: Any


@functools.partial(jax.jit, static_argnames="layer_count")
def compute_kernel_gradients(inputs: Array, cotangents: Array, layer_count: int) -> Array:
    """Correlates each layer's input with the gradient of its output.

    Args:
        inputs, cotangents: (layer_count * N, H, W, C) tapes in bfloat16.

    Returns:
        (layer_count, 3, 3, C, C) in float32.
    """
    tiling = Tiling.from_shapes(inputs.shape, _TILE)
    layer_tile_count = tiling.tile_count // layer_count
    split_count = _choose_split_count(layer_count, layer_tile_count)

    def kernel_gradients(inputs_ref: Any, cotangents_ref: Any, output_ref: Any, *refs: Any) -> None:
        layer = lax.axis_index("layer")
        split = lax.axis_index("split")
        # Splits take tiles in turn, so that they share each other's halos in the L2 cache.
        first_tile = layer * layer_tile_count + split
        iteration_count = lax.div(layer_tile_count - split + split_count - 1, split_count)
        scratch = _Scratch(*refs)
        column = lax.axis_index("warpgroup")

        def load_stage(iteration: Array, *, is_refill: bool) -> None:
            stage = lax.rem(iteration, _STAGE_COUNT)
            slot = 3 * stage + column
            position = tiling.locate_tile(first_tile + iteration * split_count)
            shifted = position.shift(-1, column - 1)
            barrier = scratch.inputs_ready.at[slot]
            tiles.start_load(inputs_ref, shifted, scratch.inputs, slot, barrier)
            if is_refill:
                plgpu.barrier_arrive(scratch.cotangents_consumed.at[stage])

            @pl.when(column == 0)
            def load_cotangents() -> None:
                if is_refill:
                    plgpu.barrier_wait(scratch.cotangents_consumed.at[stage])
                barrier = scratch.cotangents_ready.at[stage]
                tiles.start_load(cotangents_ref, position, scratch.cotangents, stage, barrier)

        @pl.loop(0, jnp.minimum(iteration_count, _STAGE_COUNT))
        def fill_stage(iteration: Array) -> None:
            load_stage(iteration, is_refill=False)

        def accumulate(*accumulators: Any) -> None:
            @pl.loop(0, iteration_count)
            def multiply_tile(iteration: Array) -> None:
                stage = lax.rem(iteration, _STAGE_COUNT)
                slot = 3 * stage + column
                plgpu.barrier_wait(scratch.inputs_ready.at[slot])
                plgpu.barrier_wait(scratch.cotangents_ready.at[stage])
                input_tile = tiles.get_matrix(scratch.inputs, slot)
                cotangent_tile = tiles.get_matrix(scratch.cotangents, stage)
                for row, accumulator in enumerate(accumulators):
                    pixels = input_tile.at[pl.ds(row * tiling.tile_width, tiling.tile_pixels)]
                    plgpu.wgmma(accumulator, pixels.T, cotangent_tile)
                plgpu.wgmma_wait(0)

                @pl.when(iteration + _STAGE_COUNT < iteration_count)
                def refill_stage() -> None:
                    load_stage(iteration + _STAGE_COUNT, is_refill=True)

            for row, accumulator in enumerate(accumulators):
                output_ref[split, layer, row, column] = accumulator[...]

        pl.run_scoped(accumulate, *[plgpu.ACC((CHANNELS, CHANNELS), jnp.float32)] * 3)

    scratch_types = _Scratch(
        inputs=tiles.allocate_tiles(3 * _STAGE_COUNT, tiling.tile_height + 2, tiling.tile_width),
        cotangents=tiles.allocate_tiles(_STAGE_COUNT, tiling.tile_height, tiling.tile_width),
        inputs_ready=plgpu.Barrier(num_barriers=3 * _STAGE_COUNT),
        cotangents_ready=plgpu.Barrier(num_barriers=_STAGE_COUNT),
        cotangents_consumed=plgpu.Barrier(num_arrivals=3, num_barriers=_STAGE_COUNT),
    )
    partial_shape = (split_count, layer_count, 3, 3, CHANNELS, CHANNELS)
    kernel = plgpu.kernel(
        kernel_gradients,
        out_type=jax.ShapeDtypeStruct(partial_shape, jnp.float32),
        scratch_types=list(scratch_types),
        grid=(layer_count, split_count),
        grid_names=("layer", "split"),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=tiles.COMPILER_PARAMS,
    )
    return kernel(inputs, cotangents).sum(0)


def _choose_split_count(layer_count: int, layer_tile_count: int) -> int:
    """Returns the blocks per layer that leave the fewest multiprocessors idle."""

    def estimate_time(split_count: int) -> float:
        wave_count = pl.cdiv(layer_count * split_count, tiles.MULTIPROCESSOR_COUNT)
        return wave_count / split_count

    limit = max(_MAX_WAVES * tiles.MULTIPROCESSOR_COUNT // layer_count, 1)
    return min(range(1, min(limit, layer_tile_count) + 1), key=estimate_time)
