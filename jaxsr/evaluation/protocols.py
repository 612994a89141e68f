"""Evaluation protocols: the channels and the border that papers score, and the resulting scores.

`jaxsr eval --help` reads `PROTOCOL_PRESETS`, so this module imports nothing slow.
"""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxsr._utils.errors import UserError, suggest_name

if TYPE_CHECKING:
    import numpy as np


class ProtocolPreset(NamedTuple):
    """The settings that a protocol's name stands for.

    Attributes:
        y: whether the Y channel is scored, instead of RGB.
        extra_crop: the pixels cropped at each edge in addition to the scale; None crops nothing.
    """

    y: bool
    extra_crop: int | None

    def get_crop(self, scale: int) -> int:
        """Returns the number of pixels to crop at each edge for `scale`."""
        if self.extra_crop is None:
            return 0
        return scale + self.extra_crop


PROTOCOL_PRESETS = {
    "y": ProtocolPreset(y=True, extra_crop=0),
    "rgb": ProtocolPreset(y=False, extra_crop=0),
    "div2k": ProtocolPreset(y=False, extra_crop=6),
    "restoration": ProtocolPreset(y=False, extra_crop=None),
}

BICUBIC_INPUTS = "MATLAB bicubic inputs"


def get_protocol_preset(name: str) -> ProtocolPreset:
    """Returns the preset for `name`, in any case, or raises a `UserError`."""
    if name.lower() not in PROTOCOL_PRESETS:
        raise UserError(f"There is no protocol '{name}'. {suggest_name(name, PROTOCOL_PRESETS)}")
    return PROTOCOL_PRESETS[name.lower()]


class Score(NamedTuple):
    """The metrics of one image, or their means. `lpips` is None unless it was requested."""

    psnr: float
    ssim: float
    lpips: float | None = None

    def to_dict(self) -> dict[str, float]:
        """Returns the value of each metric that was computed, by its name."""
        return {name: value for name, value in self._asdict().items() if value is not None}


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How images are scored. Scores under different protocols cannot be compared.

    Attributes:
        scale: the ratio of the target's size to the input's.
        crop: the number of pixels that are ignored at each edge.
        y: whether the Y channel is scored, instead of RGB.
        inputs: a description of the model's inputs.
        tiling: a description of the tiles if they changed any output, and otherwise None.
    """

    scale: int
    crop: int
    y: bool = True
    inputs: str = BICUBIC_INPUTS
    tiling: str | None = None

    def score(self, sr: "np.ndarray", hr: "np.ndarray") -> Score:
        """Scores one image on the host, in float64.

        Args:
            sr: the (H, W, C) output: uint8, uint16 or floats in [0, 1].
            hr: the target, of the same shape.

        Returns:
            The PSNR and the SSIM.
        """
        from jaxsr.metrics.host import compute_psnr_and_ssim  # Imports JAX, which is slow.

        psnr, ssim = compute_psnr_and_ssim(sr, hr, y=self.y, crop=self.crop)
        return Score(psnr, ssim)

    def with_tiling(self, inexact_tile_sizes: Sequence[int | None]) -> "Protocol":
        """Returns this protocol with a description of the tiles that changed any output.

        Args:
            inexact_tile_sizes: for each image, its tile size if the tiles changed it, or else None.
        """
        tiles = [tile for tile in inexact_tile_sizes if tile is not None]
        if not tiles:
            return self
        size_range = str(min(tiles))
        if max(tiles) > min(tiles):
            size_range += f" to {max(tiles)}"
        tiling = f"{len(tiles)} of {len(inexact_tile_sizes)} images in tiles of {size_range} px"
        return dataclasses.replace(self, tiling=tiling)

    def __str__(self) -> str:
        channels = "Y channel" if self.y else "RGB"
        text = f"x{self.scale}, {channels}, 8-bit, {self.crop} px border cropped, {self.inputs}"
        if self.tiling is None:
            return text
        return f"{text}, {self.tiling}"


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of evaluating one model on one dataset.

    Attributes:
        protocol: how the images were scored.
        images: the score of each image, by its name.
    """

    protocol: Protocol
    images: Mapping[str, Score]

    @property
    def mean(self) -> Score:
        """The mean of each metric over the images."""
        return Score(self.psnr, self.ssim, self.lpips)

    @property
    def psnr(self) -> float:
        """The mean PSNR in dB."""
        return statistics.fmean(score.psnr for score in self.images.values())

    @property
    def ssim(self) -> float:
        """The mean SSIM."""
        return statistics.fmean(score.ssim for score in self.images.values())

    @property
    def lpips(self) -> float | None:
        """The mean LPIPS, or None if it was not requested."""
        distances = [score.lpips for score in self.images.values() if score.lpips is not None]
        if not distances:
            return None
        return statistics.fmean(distances)
