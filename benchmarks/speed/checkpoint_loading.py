"""Times `jaxsr.load` on PyTorch files: `python -m benchmarks.speed.checkpoint_loading`."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np

from jaxsr.models.registry import build_abstract_model
from jaxsr.weights import to_state_dict
from jaxsr.weights.torch.writer import serialize_state_dict
from jaxsr.weights.variables import get_shapes, load_state_dict

_REPEAT_COUNT = 5

# Each repetition times the first load of a new process, excluding the imports.
_TIMING_SCRIPT = """
import sys, time, jax
from jaxsr import load
start_time = time.perf_counter()
jax.block_until_ready(load(sys.argv[1], quiet=True))
print(time.perf_counter() - start_time)
"""


def print_load_time(path: Path) -> None:
    """Prints the median and maximum time to load `path`."""
    command = [sys.executable, "-c", _TIMING_SCRIPT, str(path)]
    times = [float(subprocess.check_output(command)) for _ in range(_REPEAT_COUNT)]
    megabytes = path.stat().st_size / 1e6
    median = statistics.median(times)
    print(f"{path.name}, {megabytes:.0f} MB: {median:.2f} s, slowest {max(times):.2f} s")


def write_random_rrdbnet(path: Path) -> None:
    """Writes a PyTorch file of the size of RealESRGAN_x4plus, without jaxsr's metadata."""
    model = build_abstract_model({"name": "RRDBNet"})
    rng = np.random.default_rng(0)
    weights = {name: rng.random(shape, np.float32) for name, shape in get_shapes(model).items()}
    load_state_dict(model, weights)
    path.write_bytes(serialize_state_dict(to_state_dict(model), {}, "params_ema"))


@click.command()
@click.argument("files", nargs=-1, type=Path)
def main(files: tuple[Path, ...]) -> None:
    """Time loading each of FILES, or by default a file of the size of RealESRGAN_x4plus."""
    for path in files:
        print_load_time(path)
    if not files:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "rrdbnet.pth")
            write_random_rrdbnet(path)
            print_load_time(path)


if __name__ == "__main__":
    main()
