"""The benchmark cases. A new network needs cases here and a class in `torch_reference.networks`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import click

Shape = tuple[int, int, int]
Mode = Literal["forward", "train"]


@dataclass(frozen=True)
class BenchmarkCase:
    """A forward pass or a train step of one network at one input shape.

    Attributes:
        label: the name of the network variant in tables.
        network: the name of the class, both in `jaxsr.models` and in `torch_reference.networks`.
        mode: whether a forward pass or a train step is timed.
        shape: (batch, height, width) of the input.
        arguments: the arguments of the network's constructor.
        discriminator_channels: the width of the discriminator and of VGG19. If it is set, the train
            step is Real-ESRGAN's.
        is_large: whether this is the larger of two shapes. Peak memory is summarized for these.
    """

    label: str
    network: str
    mode: Mode
    shape: Shape
    arguments: dict[str, Any] = field(default_factory=dict)
    discriminator_channels: int | None = None
    is_large: bool = False

    @property
    def name(self) -> str:
        batch_size, height, width = self.shape
        return f"{self.label}, {self.mode} {batch_size}x{height}x{width}"

    @property
    def workload(self) -> tuple[str, Mode, int | None]:
        """A key that is equal for cases that differ only in shape and network arguments."""
        return self.network, self.mode, self.discriminator_channels


def _make_cases(
    label: str, forward_shapes: list[Shape], train_shapes: list[Shape], **arguments: Any
) -> list[BenchmarkCase]:
    """Returns a case per shape. `label` starts with the network, and larger shapes come first."""
    network = label.split()[0]
    shapes_by_mode: dict[Mode, list[Shape]] = {"forward": forward_shapes, "train": train_shapes}
    cases = []
    for mode, shapes in shapes_by_mode.items():
        for shape in shapes:
            is_large = shape != shapes[-1]
            cases.append(BenchmarkCase(label, network, mode, shape, arguments, is_large=is_large))
    return cases


def _make_gan_case(shape: Shape, is_large: bool = False) -> BenchmarkCase:
    return BenchmarkCase(
        "Real-ESRGAN x4", "RRDBNet", "train", shape, discriminator_channels=64, is_large=is_large
    )


MAIN_CASES = [
    *_make_cases("SRCNN x4", [(1, 192, 192), (1, 128, 128)], [(16, 48, 48), (16, 16, 16)]),
    *_make_cases("VDSR x4", [(1, 128, 128), (1, 64, 64)], [(16, 20, 20), (16, 12, 12)]),
    *_make_cases("EDSR baseline x4", [(1, 256, 256), (1, 128, 128)], [(16, 48, 48), (4, 32, 32)]),
    *_make_cases(
        "EDSR large x4", [(1, 64, 64), (1, 32, 32)], [(2, 32, 32), (1, 24, 24)], preset="large"
    ),
    *_make_cases("RCAN x4", [(1, 96, 96), (1, 48, 48)], [(2, 48, 48), (2, 24, 24)]),
    *_make_cases("RRDBNet x4", [(1, 96, 96), (1, 48, 48)], [(2, 32, 32), (1, 24, 24)]),
    *_make_cases("SRVGGNetCompact x4", [(1, 360, 640), (1, 128, 128)], [(16, 48, 48), (4, 32, 32)]),
    *_make_cases("NAFNet SIDD-32", [(1, 512, 512), (1, 256, 256)], [(4, 160, 160), (2, 128, 128)]),
    *_make_cases("CAN x4", [(1, 160, 160), (1, 96, 96)], [(4, 48, 48), (2, 32, 32)]),
    _make_gan_case((2, 24, 24), is_large=True),
    _make_gan_case((1, 16, 16)),
]

# Shapes, scales and widths that are never used for tuning.
HELD_OUT_CASES = [
    *_make_cases("SRCNN 96 wide x3", [(1, 141, 203)], [(12, 30, 30)], scale=3, channels=[96, 48]),
    *_make_cases("VDSR 48 wide x2", [(1, 150, 230)], [(10, 35, 35)], scale=2, channels=48),
    *_make_cases("EDSR 96 wide x2", [(1, 135, 241)], [(6, 38, 38)], scale=2, channels=96, blocks=8),
    *_make_cases(
        "EDSR 192 wide x3", [(1, 45, 67)], [(3, 26, 26)], preset="large", scale=3, channels=192
    ),
    *_make_cases("RCAN 3 groups x3", [(1, 101, 143)], [(3, 42, 42)], scale=3, groups=3),
    *_make_cases("RRDBNet anime x4", [(1, 75, 130)], [(3, 38, 38)], preset="anime"),
    *_make_cases(
        "SRVGGNetCompact 48 wide x2", [(1, 270, 481)], [(10, 54, 54)], scale=2, channels=48
    ),
    *_make_cases("NAFNet SIDD-64", [(1, 150, 230)], [(1, 112, 112)], preset="sidd-64"),
    *_make_cases("CAN x3", [(1, 83, 117)], [(3, 38, 38)], scale=3),
]

GPU_CASES = [
    *_make_cases("EDSR baseline x4", [], [(16, 48, 48)]),
    *_make_cases("RCAN x4", [], [(16, 48, 48)]),
    _make_gan_case((12, 64, 64)),
    *_make_cases("SRVGGNetCompact x4", [(1, 480, 640)], []),
    *_make_cases("RCAN x4", [(1, 480, 640)], []),
    *_make_cases("RRDBNet x4", [(1, 480, 640)], []),
]

# A forward pass, a train step and a GAN step, small enough to test the harness.
SMOKE_CASES = [
    *_make_cases("EDSR tiny", [(1, 13, 18)], [(2, 16, 16)], channels=8, blocks=1),
    BenchmarkCase(
        "Real-ESRGAN tiny",
        "RRDBNet",
        "train",
        (2, 8, 8),
        arguments={"channels": 8, "blocks": 6, "growth": 4},  # Deep enough to compile by regions.
        discriminator_channels=4,
    ),
]

CASE_SETS = {"main": MAIN_CASES, "held-out": HELD_OUT_CASES, "gpu": GPU_CASES, "smoke": SMOKE_CASES}


def filter_cases(cases: Sequence[BenchmarkCase], pattern: str) -> list[BenchmarkCase]:
    """Returns the cases whose names match the regular expression `pattern`.

    Raises:
        click.UsageError: if there are none.
    """
    matches = [case for case in cases if re.search(pattern, case.name)]
    if not matches:
        names = "\n".join(case.name for case in cases)
        raise click.UsageError(f"No case matches {pattern!r}. The cases are:\n{names}")
    return matches
