"""Locates the standard datasets by name, in the layouts to which their archives unpack."""

import os
from pathlib import Path

from jaxsr._utils.errors import UserError

BUILT_IN_PHOTOS = Path(__file__).parent / "photos"
"""The directory of the bundled photos, with the subdirectories `train` and `val`."""

DATASET_NAMES = {
    "div2k": "DIV2K",
    "set5": "Set5",
    "set14": "Set14",
    "b100": "B100",
    "bsd100": "B100",
    "urban100": "Urban100",
}
"""The directory name of each standard dataset, by lowercase name."""

_DIV2K_URL = "https://data.vision.ee.ethz.ch/cvl/DIV2K/"
_BENCHMARKS_URL = "https://cv.snu.ac.kr/research/EDSR/benchmark.tar"


def locate_dataset(
    source: str | os.PathLike[str],
    root: Path | None = None,
    *,
    training: bool = False,
    input_scale: int | None = None,
) -> Path:
    """Resolves a standard dataset to the directory of its targets or its inputs.

    Args:
        source: a dataset's name, the path of a directory in a standard layout, or any other path.
        root: where names are looked up. By default `$JAXSR_DATA`, or else `datasets`.
        training: whether to select DIV2K's training split instead of its validation split.
        input_scale: selects the dataset's own bicubic inputs at this scale instead of its targets.

    Returns:
        The selected directory, or `source` itself if it is not a standard dataset.

    Raises:
        UserError: a named dataset is not under `root`, or its targets cannot be identified.
    """
    path = Path(source).expanduser()
    name = DATASET_NAMES.get(path.name.lower())
    subdirectory = _get_subdirectory(name, training, input_scale)
    # Reading a dataset's top directory would mix its inputs, targets and splits.
    if (path / subdirectory).is_dir() and (name or any(path.glob("LR*"))):
        return path / subdirectory
    if name is None:
        return path
    if not input_scale and any(child.is_dir() for child in path.glob("LR*")):
        raise UserError(f"{path} also contains inputs. Name its subdirectory of targets.")
    if path.exists() or len(path.parts) > 1:
        return path
    return _find_under_root(name, subdirectory, root)


def _get_subdirectory(name: str | None, training: bool, input_scale: int | None) -> str:
    """Returns the relative path of the targets or, with `input_scale`, of the inputs."""
    if name != "DIV2K":
        return "LR_bicubic" if input_scale else "HR"
    prefix = "DIV2K_train" if training else "DIV2K_valid"
    if not input_scale:
        return f"{prefix}_HR"
    if input_scale == 8:
        return f"{prefix}_LR_x8"
    return f"{prefix}_LR_bicubic/X{input_scale}"


def _find_under_root(name: str, subdirectory: str, root: Path | None) -> Path:
    root = Path(root or os.environ.get("JAXSR_DATA") or "datasets").expanduser()
    if name == "DIV2K":
        unpacked_directory = root
        url = _DIV2K_URL
    else:
        unpacked_directory = root / "benchmark" / name
        url = _BENCHMARKS_URL
    candidates = [root / name / subdirectory, unpacked_directory / subdirectory]
    for candidate in candidates:
        if candidate.is_dir():
            return candidate
    raise UserError(
        f"{name} is not at {candidates[0]} or {candidates[1]}. Unpack it there from {url}, "
        "or set data.root or JAXSR_DATA to the directory that contains it."
    )
