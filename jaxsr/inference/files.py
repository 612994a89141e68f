"""Upscaling files. Other cores decode and encode while the device computes."""

import hashlib
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from PIL import Image

from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr.inference.comparison import draw_comparison
from jaxsr.inference.parallel import map_in_threads
from jaxsr.inference.tasks import ImageTask
from jaxsr.inference.upscaling import Upscaler
from jaxsr.media.formats import COMPARISON_SUFFIX
from jaxsr.media.images import DecodedImage, read_image, write_image
from jaxsr.memory import convert_allocation_errors
from jaxsr.models import Model, get_model_config

_DECODING_BYTES_PER_PIXEL = 16  # Two copies of 16-bit RGBA.
TILE_HINT = "A smaller --tile needs less memory."


class _Job(NamedTuple):
    """One file. `lr` is None if it could not be read or cannot be upscaled."""

    output_path: Path
    input_path: Path
    lr: DecodedImage | None = None


def upscale_files(
    upscaler: Upscaler,
    plan: Mapping[Path, Path],
    on_written: Callable[[Path, Path], None] | None = None,
    *,
    compare: bool = False,
) -> Iterator[UserError | None]:
    """Writes each output file from its input file, and continues after a file fails.

    Args:
        upscaler: the model and its options.
        plan: the input path for each output path.
        on_written: called from any thread with each complete output's path and its input's.
        compare: also write a comparison with bicubic upscaling, to `get_comparison_path`.

    Returns:
        An iterator over each file's error, or None for a file that was written, in order.
    """

    def read_file(job: _Job) -> tuple[_Job, ImageTask]:
        try:
            with convert_allocation_errors(job.input_path):
                lr = read_image(job.input_path)
                with prefix_errors(job.input_path):
                    task = upscaler.create_task(lr.pixels)
                    lr.check_writable(job.output_path, task.output_size)
        except UserError as error:
            return job, ImageTask(error=_copy_error(error))
        return job._replace(lr=lr), task

    def write_file(item: tuple[_Job, ImageTask]) -> UserError | None:
        job, task = item
        if job.lr is None:
            assert isinstance(task.error, UserError)
            return task.error
        try:
            with convert_allocation_errors(job.input_path, TILE_HINT):
                with prefix_errors(job.input_path):
                    sr = DecodedImage(task.get_result(), job.lr.icc_profile)
                if compare:  # First, so that an output exists only if its job is complete.
                    write_image(get_comparison_path(job.output_path), draw_comparison(job.lr, sr))
                write_image(job.output_path, sr)
        except UserError as error:
            return _copy_error(error)
        if on_written is not None:
            on_written(job.output_path, job.input_path)
        return None

    jobs = (_Job(output_path, input_path) for output_path, input_path in plan.items())
    tasks = map_in_threads(read_file, jobs, lambda job: estimate_decoded_bytes(job.input_path))
    finished_tasks = upscaler.run_tasks(tasks)
    return map_in_threads(write_file, finished_tasks, lambda item: 2 * item[1].output_bytes)


def get_comparison_path(output_path: Path) -> Path:
    """Returns the path of the comparison image that belongs to `output_path`."""
    return output_path.with_name(output_path.name + COMPARISON_SUFFIX)


def compute_model_id(model: Model) -> str:
    """Returns the name of `model` and a digest of its config and weights, for output manifests."""
    config = get_model_config(model)
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for array in jax.tree.leaves(nnx.state(model)):
        if not jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key):
            digest.update(np.asarray(array).tobytes())
    return f"{config['name']}-{digest.hexdigest()[:16]}"


def estimate_decoded_bytes(path: Path) -> float:
    """Returns an upper bound on the memory for decoding `path`: infinity if its header has none."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            return image.width * image.height * _DECODING_BYTES_PER_PIXEL
    except Exception:  # `read_image` reports what is wrong with the file, if anything.
        return math.inf


def _copy_error(error: UserError) -> UserError:
    """Returns a new `UserError`, since the traceback of `error` would keep the pixels alive."""
    return UserError(str(error))
