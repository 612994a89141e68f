"""Pixel shuffle (Shi et al., CVPR 2016) and its inverse, in PyTorch's channel order."""

from jax import Array


def pixel_shuffle(x: Array, factor: int) -> Array:
    """Rearranges channels into pixels: channel c·r² + i·r + j goes to offset (i, j) of channel c.

    Args:
        x: an array of shape (..., H, W, C·r²).
        factor: the upscaling factor r.

    Returns:
        An array of shape (..., H·r, W·r, C).
    """
    *batch_shape, height, width, channels = x.shape
    if channels % factor**2:
        raise ValueError(f"pixel_shuffle: {channels} channels are not divisible by {factor}²")
    cells = x.reshape(-1, height, width, channels // factor**2, factor, factor)
    cells = cells.transpose(0, 1, 4, 2, 5, 3)
    # With explicit shardings, one reshape may merge or split only one group of axes.
    rows = cells.reshape(*batch_shape, height, factor, width * factor, -1)
    return rows.reshape(*batch_shape, height * factor, width * factor, -1)


def pixel_unshuffle(x: Array, factor: int) -> Array:
    """Rearranges pixels into channels. It is the inverse of `pixel_shuffle`.

    Args:
        x: an array of shape (..., H·r, W·r, C).
        factor: the downscaling factor r.

    Returns:
        An array of shape (..., H, W, C·r²).
    """
    *batch_shape, height, width, channels = x.shape
    if height % factor or width % factor:
        raise ValueError(f"pixel_unshuffle: {height}x{width} pixels are not divisible by {factor}")
    rows = x.reshape(-1, height // factor, factor, width, channels)
    cells = rows.reshape(-1, height // factor, factor, width // factor, factor, channels)
    cells = cells.transpose(0, 1, 3, 5, 2, 4)
    return cells.reshape(*batch_shape, height // factor, width // factor, -1)
