"""The fused 3x3 convolution: bias, activation, residual and mask are applied in registers.

One thread block runs on each multiprocessor and keeps the layer's weights in shared memory. Each of
its warpgroups takes one tile after another, so that one's epilogue overlaps another's products. A
tile is loaded three times, shifted by each kernel column; the kernel rows are offsets into those
copies. Products are (channel, pixel), which reads less shared memory than (pixel, channel).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from jaxsr._utils.types import PyTree
from jaxsr.ops.gpu import tiles
from jaxsr.ops.gpu.tiles import CHANNELS, Tiling

_load_registers: Any = plgpu.load  # mypy may see JAX 0.10, in which its signature differs.

_WARPGROUP_COUNT = 2
_TILE_SHAPES = ((12, 8), (16, 8))  # Larger tiles exceed the shared memory.
_TILE_OVERHEAD_PIXELS = 24  # A tile's fixed cost, in the time of this many pixels.
_CENTER = 1
_COLUMN_ORDER = (_CENTER, 0, 2)  # The center comes first, because it is also copied to the tape.


class Operands(NamedTuple):
    """The arrays of one launch. Each that is None is left out of the computation.

    Attributes:
        x: (N, H, W, C) input.
        kernels: (L, 3, 3, C, C) weights of all layers.
        biases: (L, C) float32, added first.
        residual: (N, H, W, C), added next.
        slopes: (L, C) float32, which then multiply the negative values.
        mask_tape: (L * N, H, W, C) inputs of all layers. With it, `slopes` apply where this
            layer's input was not positive, which is the gradient of the activation before it.
        tape: a mutable (L * N, H, W, C) reference, to which `x` is copied.
    """

    x: Any
    kernels: Any
    biases: Any = None
    residual: Any = None
    slopes: Any = None
    mask_tape: Any = None
    tape: Any = None


class _Scratch(NamedTuple):
    weights: PyTree
    inputs: Any
    staging: Any
    weights_ready: Any
    inputs_ready: Any
    staging_ready: Any


@functools.partial(jax.jit, static_argnames="transpose")
def convolve(operands: Operands, layer: ArrayLike, *, transpose: bool = False) -> Array:
    """Runs one layer of a stack, with zero padding.

    Args:
        operands: the input, the stack's weights, and the epilogue's arrays.
        layer: (1,) int32 index into the weights and the tapes. As an operand, it lets all layers
            share one compiled kernel.
        transpose: compute the gradient of the layer's input, given that of its output as `x`.

    Returns:
        (N, H, W, C) in bfloat16.
    """
    tiling = choose_tiling(operands)
    operands = operands._replace(kernels=operands.kernels.reshape(-1, 9 * CHANNELS, CHANNELS))
    arrays = {name: array for name, array in operands._asdict().items() if array is not None}

    def fused_conv(layer_ref: Any, *refs: Any) -> None:
        operand_refs = Operands(**dict(zip(arrays, refs, strict=False)))
        output_ref, *scratch_refs = refs[len(arrays) :]
        scratch = _Scratch(*scratch_refs)
        _Warpgroup(operand_refs, output_ref, scratch, layer_ref[0], tiling, transpose).run()

    input_count = 3 * _WARPGROUP_COUNT
    staging_count = _count_staging_buffers(operands) * _WARPGROUP_COUNT
    scratch_types = _Scratch(
        weights=tiles.allocate_matrix(9 * CHANNELS),
        inputs=tiles.allocate_tiles(input_count, tiling.tile_height + 2, tiling.tile_width),
        staging=tiles.allocate_tiles(staging_count, tiling.tile_height, tiling.tile_width),
        weights_ready=plgpu.Barrier(),
        inputs_ready=plgpu.Barrier(num_barriers=input_count),
        staging_ready=plgpu.Barrier(num_barriers=staging_count),
    )
    kernel = plgpu.kernel(
        fused_conv,
        out_type=jax.ShapeDtypeStruct(operands.x.shape, tiles.DTYPE),
        scratch_types=list(scratch_types),
        grid=(_count_blocks(tiling),),
        grid_names=("block",),
        num_threads=_WARPGROUP_COUNT,
        thread_name="warpgroup",
        compiler_params=tiles.COMPILER_PARAMS,
    )
    return kernel(layer, *arrays.values())


def choose_tiling(operands: Operands) -> Tiling:
    """Returns the tiling that gives the busiest multiprocessor the least work."""

    def estimate_time(tiling: Tiling) -> int:
        tiles_per_block = pl.cdiv(tiling.tile_count, tiles.MULTIPROCESSOR_COUNT)
        return tiles_per_block * (tiling.tile_pixels + _TILE_OVERHEAD_PIXELS)

    candidates = [Tiling.from_shapes(operands.x.shape, shape) for shape in _TILE_SHAPES]
    if _count_staging_buffers(operands) > 1:
        return candidates[0]  # Only the smallest tile leaves space for a second buffer.
    return min(candidates, key=estimate_time)


def _count_staging_buffers(operands: Operands) -> int:
    """A warpgroup's output replaces its residual or its mask; with both, it needs two buffers."""
    if operands.residual is not None and operands.mask_tape is not None:
        return 2
    return 1


def _count_blocks(tiling: Tiling) -> int:
    return min(tiles.MULTIPROCESSOR_COUNT, tiling.tile_count)


class _Warpgroup:
    """The program of one warpgroup."""

    def __init__(
        self,
        refs: Operands,
        output: Any,
        scratch: _Scratch,
        layer: Array,
        tiling: Tiling,
        transpose: bool,
    ) -> None:
        self.refs = refs
        self.output = output
        self.scratch = scratch
        self.layer = layer
        self.tiling = tiling
        self.transpose = transpose
        self.index = lax.axis_index("warpgroup")
        self.mask_slot = self.index + (_count_staging_buffers(refs) - 1) * _WARPGROUP_COUNT
        self.first_tile = self.index * _count_blocks(tiling) + lax.axis_index("block")
        self.tile_stride = _count_blocks(tiling) * _WARPGROUP_COUNT

    def run(self) -> None:
        # The launch overlaps the end of the kernel before it, whose results are awaited here.
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()

        @pl.when(self.index == 0)
        def load_weights() -> None:
            kernel = self.refs.kernels.at[self.layer]
            plgpu.copy_gmem_to_smem(kernel, self.scratch.weights, self.scratch.weights_ready)

        for column in _COLUMN_ORDER:
            self._load_input(self.first_tile, column)
        bias = self._load_vector(self.refs.biases)
        slope = self._load_vector(self.refs.slopes)
        plgpu.barrier_wait(self.scratch.weights_ready)

        remaining_tiles = self.tiling.tile_count - self.first_tile
        iteration_count = lax.div(remaining_tiles + self.tile_stride - 1, self.tile_stride)

        @pl.loop(0, iteration_count)
        def compute_tile(iteration: Array) -> None:
            tile_index = self.first_tile + iteration * self.tile_stride
            accumulator = plgpu.ACC((CHANNELS, self.tiling.tile_pixels), jnp.float32)
            y = pl.run_scoped(functools.partial(self._accumulate, tile_index), accumulator)
            self._load_input(tile_index + self.tile_stride, _COLUMN_ORDER[-1])
            self._store_output(tile_index, self._apply_epilogue(y, bias, slope))

        plgpu.wait_smem_to_gmem(0)

    def _accumulate(self, tile_index: Array, accumulator: Any) -> Array:
        """Sums the nine taps. Each column's slot is refilled as soon as its products are done."""
        center, left, right = _COLUMN_ORDER
        self._multiply_column(accumulator, center)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last output has left the staging.
        self._start_auxiliary_copies(tile_index)
        for column, finished_column in ((left, center), (right, left)):
            self._multiply_column(accumulator, column)
            plgpu.wgmma_wait(3)
            if self.refs.tape is not None and finished_column == center:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self._load_input(tile_index + self.tile_stride, finished_column)
        return accumulator[...]

    def _multiply_column(self, accumulator: Any, column: int) -> None:
        slot = 3 * self.index + column
        plgpu.barrier_wait(self.scratch.inputs_ready.at[slot])
        inputs = tiles.get_matrix(self.scratch.inputs, slot)
        for row in range(3):
            pixels = inputs.at[pl.ds(row * self.tiling.tile_width, self.tiling.tile_pixels)]
            plgpu.wgmma(accumulator, self._get_tap(3 * row + column), pixels.T)

    def _get_tap(self, tap: int) -> Any:
        """Returns one tap's (output channel, input channel) matrix."""
        if self.transpose:
            return self.scratch.weights.at[pl.ds((8 - tap) * CHANNELS, CHANNELS)]
        return self.scratch.weights.at[pl.ds(tap * CHANNELS, CHANNELS)].T

    def _load_input(self, tile_index: Array, column: int) -> None:
        @pl.when(tile_index < self.tiling.tile_count)
        def load() -> None:
            slot = 3 * self.index + column
            position = self.tiling.locate_tile(tile_index).shift(-1, column - 1)
            barrier = self.scratch.inputs_ready.at[slot]
            tiles.start_load(self.refs.x, position, self.scratch.inputs, slot, barrier)

    def _start_auxiliary_copies(self, tile_index: Array) -> None:
        """Loads the residual or the mask into the staging buffer, and stores the tape."""
        position = self.tiling.locate_tile(tile_index)
        on_tape = position._replace(image=self.layer * self.tiling.image_count + position.image)
        for source, source_position, slot in (
            (self.refs.residual, position, self.index),
            (self.refs.mask_tape, on_tape, self.mask_slot),
        ):
            if source is not None:
                barrier = self.scratch.staging_ready.at[slot]
                tiles.start_load(source, source_position, self.scratch.staging, slot, barrier)
        if self.refs.tape is not None:
            center_slot = 3 * self.index + _CENTER
            tiles.start_store(self.refs.tape, on_tape, self.scratch.inputs, center_slot, halo=1)

    def _load_vector(self, vectors: Any) -> Array | None:
        if vectors is None:
            return None
        layout = plgpu.Layout.WGMMA.reduce(1)
        return _load_registers(vectors.at[self.layer], layout=layout, optimized=False)

    def _apply_epilogue(self, y: Array, bias: Array | None, slope: Array | None) -> Array:
        def broadcast(vector: Array) -> Array:
            matrix = lax.broadcast_in_dim(vector, y.shape, (0,))
            return plgpu.layout_cast(matrix, plgpu.Layout.WGMMA)

        if bias is not None:
            y += broadcast(bias)
        if self.refs.residual is not None:
            y += self._read_staging(self.index)
        if slope is not None:
            sign = y if self.refs.mask_tape is None else self._read_staging(self.mask_slot)
            y = jnp.where(sign > 0, y, y * broadcast(slope))
        return y

    def _read_staging(self, slot: Array) -> Array:
        plgpu.barrier_wait(self.scratch.staging_ready.at[slot])
        staging = tiles.get_matrix(self.scratch.staging, slot)
        values = _load_registers(staging.T, layout=plgpu.Layout.WGMMA_TRANSPOSED)
        return plgpu.layout_cast(values, plgpu.Layout.WGMMA).astype(jnp.float32)

    def _store_output(self, tile_index: Array, y: Array) -> None:
        staging = tiles.get_matrix(self.scratch.staging, self.index)
        staging.T[...] = plgpu.layout_cast(y.astype(tiles.DTYPE), plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        position = self.tiling.locate_tile(tile_index)
        tiles.start_store(self.output, position, self.scratch.staging, self.index)
