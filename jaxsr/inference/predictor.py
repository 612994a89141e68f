"""A model on one device, as a function of batches of tiles."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxsr import backend
from jaxsr._utils.types import PyTree
from jaxsr.inference import program
from jaxsr.inference.buckets import has_only_built_in_layers
from jaxsr.inference.program import Precision, check_precision
from jaxsr.models import Model, clone_with_scale, get_image_channels, get_receptive_radius

_ENSEMBLE_SIZE = 8
_MAX_UNROLLED_TILE_TYPES = 3
_MAX_UNPADDED_TILE_TYPES = 3


class TileType(NamedTuple):
    """The shape and dtype of a tile. Tiles of one type can share a batch.

    With `is_padded`, it is a size bucket, which serves every tile that fits in it.
    """

    height: int
    width: int
    channel_count: int
    dtype: np.dtype
    is_padded: bool = False

    @property
    def pixel_count(self) -> int:
        return self.height * self.width


class TilePredictor:
    """Runs a model on batches of (H, W, C) tiles, and returns outputs of the same dtype.

    Args:
        model: it is copied, and run in evaluation mode.
        device: the device that holds the weights and runs the programs.
        ensemble, precision: as in `Upscaler`.

    Attributes:
        radius: the model's receptive radius; None if it pools over the image or states none.
        size_multiple: the size of the pixel cells that the model works in.
        multiplies_per_pixel: an estimate, at one multiply per weight and pixel of the layers.
    """

    def __init__(
        self,
        model: Model,
        device: jax.Device,
        *,
        ensemble: bool = False,
        precision: Precision | None = None,
    ) -> None:
        check_precision(precision)
        self.model = nnx.clone(model)
        cast(nnx.Module, self.model).eval()
        self.device = device
        self.backend = backend.select_backend([device])
        self.scale: int = model.scale
        self.radius: int | None = get_receptive_radius(self.model)
        self.size_multiple: int = getattr(model, "size_multiple", 1)
        self._unrolled_tile_types: set[TileType] = set()
        self._ensemble = ensemble
        self._precision = precision
        self._default_matmul_precision = jax.default_matmul_precision.value
        self._sharding = program.get_sharding(device)
        self._structure, self._weights = program.split_model(self.model)
        self.multiplies_per_pixel = sum(math.prod(np.shape(array)) for array in self._weights)
        if getattr(model, "any_scale", False):  # Its layers run at the output resolution.
            self.multiplies_per_pixel *= self.scale**2
        if ensemble:
            self.multiplies_per_pixel *= _ENSEMBLE_SIZE

    def with_scale(self, scale: int) -> "TilePredictor":
        """Returns a predictor with the same settings for `scale`, if the model runs at any."""
        if scale == self.scale:
            return self
        model = clone_with_scale(self.model, scale)
        matmul_precision = jax.default_matmul_precision(self._default_matmul_precision)
        with backend.use_backend(self.backend), matmul_precision:
            return TilePredictor(
                model, self.device, ensemble=self._ensemble, precision=self._precision
            )

    def get_precision(self, dtype: np.dtype) -> Precision | None:
        """Returns the precision for tiles of `dtype`. None keeps the model's own dtype.

        TF32 and bfloat16 have 11 and 8 significant bits, so only uint8 images use them by default.
        """
        if self._precision is None and dtype != np.uint8:
            return "highest"
        return self._precision

    def get_spec(self, tile_type: TileType, batch_size: int) -> program.ProgramSpec:
        """Returns the specification of the program for `batch_size` tiles of `tile_type`."""
        precision = self.get_precision(tile_type.dtype)
        matmul_precision = self._default_matmul_precision
        if precision == "highest":
            matmul_precision = "highest"
        return program.ProgramSpec(
            structure=self._structure,
            ensemble=self._ensemble,
            precision=precision,
            matmul_precision=matmul_precision,
            device=self.device,
            backend=self._select_backend(tile_type),
            batch_shape=(batch_size, tile_type.height, tile_type.width, tile_type.channel_count),
            batch_dtype=np.dtype(jax.dtypes.canonicalize_dtype(tile_type.dtype)),
            is_padded=tile_type.is_padded,
        )

    def should_pad(self, tile_type: TileType) -> bool:
        """Whether tiles of `tile_type` should run in a size bucket, instead of their own program.

        A program for one size is faster, so the first few sizes of an architecture get one.
        """
        unpadded_types = _get_unpadded_tile_types(self._structure)
        if len(unpadded_types) < _MAX_UNPADDED_TILE_TYPES:
            unpadded_types.add(tile_type)
        return tile_type not in unpadded_types and self._supports_padding

    def compile_bucket(self, bucket: TileType) -> int | None:
        """Returns `get_memory_bytes(bucket)`, or None if the model cannot run on padded tiles."""
        try:
            return self.get_memory_bytes(bucket)
        except Exception:  # If the model itself is at fault, the unpadded program reports that.
            self._supports_padding = False
            return None

    def get_memory_bytes(self, tile_type: TileType, batch_size: int = 1) -> int:
        """Returns the device memory of one call. It compiles the program that the call uses."""
        return program.compile_program(self.get_spec(tile_type, batch_size)).memory_bytes

    def dispatch_batch(
        self, tiles: Sequence[np.ndarray], tile_type: TileType, batch_size: int
    ) -> tuple[Array, Array]:
        """Starts the upload, the computation and the download of `tiles`, and does not wait.

        Returns:
            `batch_size` outputs, of which those beyond `len(tiles)` are padding, and for each
            whether it was finite before clipping. In a size bucket, each output is padded too.
        """
        spec = self.get_spec(tile_type, batch_size)
        buffers = np.zeros(spec.batch_shape, spec.batch_dtype)
        valid_sizes = np.ones((batch_size, 2), np.int32)
        for index, tile in enumerate(tiles):
            height, width, _ = tile.shape
            buffers[index, :height, :width] = tile
            valid_sizes[index] = height, width
        batch: PyTree = buffers
        if tile_type.is_padded:
            batch = (buffers, valid_sizes)
        executable = program.compile_program(spec).executable
        results = executable(self._device_weights, jax.device_put(batch, self._sharding))
        return jax.copy_to_host_async(results)

    def _select_backend(self, tile_type: TileType) -> backend.Backend:
        """Unrolls the stacks for the first few tile types only.

        An unrolled network takes several times as long to compile, and few images would use each
        of many programs. Unrolling also needs a static size, which a bucket lacks.
        """
        if tile_type.is_padded:
            return dataclasses.replace(self.backend, unroll_stacks=False)
        if len(self._unrolled_tile_types) < _MAX_UNROLLED_TILE_TYPES:
            self._unrolled_tile_types.add(tile_type)
        shares_tiles = self.radius is not None and self.get_precision(tile_type.dtype) != "highest"
        if shares_tiles or tile_type in self._unrolled_tile_types:
            return dataclasses.replace(self.backend, scan_outer_stacks=True)
        return dataclasses.replace(self.backend, unroll_stacks=False)

    @functools.cached_property
    def _supports_padding(self) -> bool:
        return has_only_built_in_layers(self.model)

    @functools.cached_property
    def _device_weights(self) -> list[Array]:
        return jax.device_put(self._weights, self._sharding)


@functools.lru_cache(program.MAX_PROGRAM_COUNT)
def _get_unpadded_tile_types(structure: program.ModelStructure) -> set[TileType]:
    """Returns one set for the process, since `upscale` creates a predictor for every image."""
    return set()


def select_device(model: Model | nnx.Module) -> Any:
    """Returns the device that the weights of `model` are committed to, or else the default one."""
    for array in jax.tree.leaves(nnx.state(model)):
        if isinstance(array, Array) and array.committed:
            return array.addressable_shards[0].device
    return jax.device_put(np.uint8(0)).addressable_shards[0].device


def lower_forward(
    model: Model,
    height: int,
    width: int,
    devices: Sequence[jax.Device],
    *,
    precision: Precision | None = None,
) -> jax.stages.Lowered:
    """Lowers the program that `Upscaler` runs for one uint8 tile, with its compiler options.

    Args:
        model: the network. Its weights may be `jax.ShapeDtypeStruct`s.
        height, width: the tile size in input pixels.
        devices: the program runs on the first of them, which may be a compile-only device.
        precision: as in `Upscaler`.

    Returns:
        A program from the weights and a (1, height, width, channels) batch to the output batch
        and a flag that tells whether the output is finite.
    """
    predictor = TilePredictor(model, devices[0], precision=precision)
    tile_type = TileType(height, width, get_image_channels(model), np.dtype(np.uint8))
    return program.lower_program(predictor.get_spec(tile_type, batch_size=1))
