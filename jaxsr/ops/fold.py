"""The linear tail of EDSR-style networks, folded into a single convolution.

The tail is a convolution and a pixel shuffle per stage, then an output convolution, with no
activation between them. Composed, these are one 5x5 convolution and one shuffle: at x4, a tenth
of the multiplies. The composition is differentiable, so it serves training too.

Only the border differs. Each stage zero-pads its input, whereas the composed convolution reads the
previous stage's result one pixel beyond the image. CPUs compute the contribution of those pixels at
each edge, and subtract it. That takes few multiplies but many small operations, so GPUs recompute
the border with the unfolded tail instead.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsr.backend import Backend, dispatch
from jaxsr.ops.conv import conv2d
from jaxsr.ops.shuffle import pixel_shuffle
from jaxsr.ops.xla_conv import Padding, count_pixels

# On smaller images the border corrections are most of the work.
MIN_FOLDED_SIZE = 12
# Below these, a GPU spends more on the border's launches and strips than folding saves.
MIN_GPU_FOLDED_SIZE = 24
MIN_GPU_FOLDED_PIXELS = 8192
_STRIP_DEPTH = 3  # The input pixels that the outermost cell of the output depends on.


class TailStage(NamedTuple):
    """A convolution and a pixel shuffle.

    Attributes:
        kernel: (3, 3, I, O·factor²); a composed stage's is 5x5.
        bias: (O·factor²,).
        factor: the factor of the pixel shuffle, which is 1 in a tail's last stage.
    """

    kernel: Array
    bias: Array
    factor: int


class _Edge(NamedTuple):
    """The start or the end of one axis of an array."""

    axis: int
    is_end: bool

    def get_strip(self, x: Array, depth: int) -> Array:
        """Returns the `depth` slices of `x` that are nearest to this edge."""
        start = self._get_strip_start(x, depth)
        return lax.slice_in_dim(x, start, start + depth, axis=self.axis)

    def subtract_strip(self, x: Array, strip: Array) -> Array:
        """Returns `x` with `strip` subtracted from the slices at this edge."""
        depth = strip.shape[self.axis]
        difference = self.get_strip(x, depth) - strip
        start = self._get_strip_start(x, depth)
        return lax.dynamic_update_slice_in_dim(x, difference, start, self.axis)

    def get_padding(self, outward: int, inward: int, along: int) -> Padding:
        """Returns the padding of an NHWC strip: outside this edge, opposite it, and at its ends."""
        across = (inward, outward) if self.is_end else (outward, inward)
        if self.axis == 1:
            return across, (along, along)
        return (along, along), across

    def _get_strip_start(self, x: Array, depth: int) -> int:
        if self.is_end:
            return x.shape[self.axis] - depth
        return 0


_IMAGE_EDGES = (_Edge(1, False), _Edge(1, True), _Edge(2, False), _Edge(2, True))


def apply_tail(x: Array, stages: Sequence[TailStage]) -> Array:
    """Applies `stages` in order to (N, H, W, C) features."""
    for stage in stages:
        x = _apply_stage(stage, x)
    return x


def apply_folded_tail(x: Array, stages: Sequence[TailStage]) -> Array:
    """Computes `apply_tail` with fewer multiplies. Values and gradients match at every pixel."""
    if min(x.shape[1:3]) < MIN_FOLDED_SIZE or len(stages) == 1:
        return apply_tail(x, stages)
    return dispatch(partial(_fold_and_apply, stages), x)


def _fold_and_apply(stages: Sequence[TailStage], backend: Backend, x: Array) -> Array:
    is_small = min(x.shape[1:3]) < MIN_GPU_FOLDED_SIZE or count_pixels(x) < MIN_GPU_FOLDED_PIXELS
    if backend.minimize_launches and is_small:
        return apply_tail(x, stages)
    suffixes = [stages[-1]]  # Finally, `suffixes[i]` is the composition of `stages[i:]`.
    for stage in reversed(stages[:-1]):
        suffixes.insert(0, _compose_stages(stage, suffixes[0]))
    y = _apply_stage(suffixes[0], x)
    if backend.minimize_launches:
        return _recompute_border(y, x, stages)
    for edge in _IMAGE_EDGES:
        for correction in _compute_border_corrections(x, stages, suffixes[1:], edge):
            y = edge.subtract_strip(y, correction)
    return y


def _recompute_border(y: Array, x: Array, stages: Sequence[TailStage]) -> Array:
    """Replaces the outermost cells of `y` with the unfolded tail's result on strips of `x`."""
    scale = y.shape[1] // x.shape[1]
    for axis in (1, 2):
        start = _Edge(axis, is_end=False)
        end = _Edge(axis, is_end=True)
        strips = [start.get_strip(x, _STRIP_DEPTH), end.get_strip(x, _STRIP_DEPTH)]
        border = apply_tail(jnp.concatenate(strips, axis), stages)
        interior = lax.slice_in_dim(y, scale, -scale, axis=axis)
        pieces = [start.get_strip(border, scale), interior, end.get_strip(border, scale)]
        y = jnp.concatenate(pieces, axis)
    return y


def _apply_stage(stage: TailStage, x: Array, padding: Padding | None = None) -> Array:
    y = conv2d(x, stage.kernel, stage.bias, padding=padding)
    return pixel_shuffle(y, stage.factor)


def _compose_stages(first: TailStage, second: TailStage) -> TailStage:
    """Returns the 5x5 stage that equals `first` followed by `second`, except at the border."""
    einsum = partial(jnp.einsum, precision="highest")
    second_kernel = _move_before_shuffle(second, first.factor)

    # Two consecutive 3x3 convolutions are a 5x5 one. Tap i + j sums the products of taps i and j.
    second_tap, first_tap, composed_tap = np.ogrid[:3, :3, :5]
    selector = jnp.asarray(second_tap + first_tap == composed_tap, second_kernel.dtype)
    products = einsum("yxcm,uvmo->yxcuvo", first.kernel, second_kernel)
    kernel = einsum("uyh,vxw,yxcuvo->hwco", selector, selector, products)

    first_bias = einsum("m,uvmo->o", first.bias, second_kernel)
    second_bias = second.bias.reshape(-1, second.factor, second.factor)
    second_bias = jnp.tile(second_bias, (1, first.factor, first.factor)).ravel()
    return TailStage(kernel, first_bias + second_bias, first.factor * second.factor)


def _move_before_shuffle(stage: TailStage, factor: int) -> Array:
    """Returns the 3x3 kernel that applies `stage` before a pixel shuffle by `factor`, not after.

    The shuffle turns each input pixel into a cell of factor x factor pixels. Through one tap, an
    output offset in a cell reads an input offset in the previous, the same or the next cell.
    """
    kernel_size, _, input_channels, _ = stage.kernel.shape
    cell, input_offset, output_offset, tap = np.ogrid[-1:2, :factor, :factor, :kernel_size]
    displacement = cell * factor + input_offset - output_offset
    selector = jnp.asarray(displacement + kernel_size // 2 == tap, stage.kernel.dtype)
    kernel = stage.kernel.reshape(*stage.kernel.shape[:3], -1, stage.factor, stage.factor)
    kernel = jnp.einsum(
        "uipy,vjqx,yxcoab->uvcijopaqb", selector, selector, kernel, precision="highest"
    )
    return kernel.reshape(3, 3, input_channels * factor**2, -1)


def _compute_border_corrections(
    x: Array, stages: Sequence[TailStage], suffixes: Sequence[TailStage], edge: _Edge
) -> Iterator[Array]:
    """Yields what each stage's result outside `edge` contributes to the folded tail's output.

    Args:
        x: the tail's (N, H, W, C) input.
        stages: all stages of the tail.
        suffixes: for each stage but the last, the composition of the stages after it.
        edge: an edge of the image. The corners are counted with the top and the bottom.
    """
    corner_pixels = int(edge.axis == 1)
    kernel_edge = _Edge(edge.axis - 1, edge.is_end)  # Kernels have no batch axis.
    opposite_kernel_edge = _Edge(edge.axis - 1, not edge.is_end)
    for stage, suffix in zip(stages, suffixes, strict=False):
        # One pixel outside the image, only one row or column of the kernel overlaps it.
        taps = opposite_kernel_edge.get_strip(stage.kernel, 1)
        padding = edge.get_padding(0, 0, 1 + corner_pixels)
        exterior = _apply_stage(stage._replace(kernel=taps), edge.get_strip(x, 1), padding)

        radius = len(suffix.kernel) // 2
        padding = edge.get_padding(
            outward=radius - stage.factor,
            inward=radius - 1,
            along=radius - corner_pixels * stage.factor,
        )
        correction = conv2d(exterior, kernel_edge.get_strip(suffix.kernel, radius), padding=padding)
        yield pixel_shuffle(correction, suffix.factor)

        if suffix is not suffixes[-1]:
            x = _apply_stage(stage, edge.get_strip(x, 2), edge.get_padding(1, 0, 1))
