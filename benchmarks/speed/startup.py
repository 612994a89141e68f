"""Times how long RCAN takes to build and compile: `python -m benchmarks.speed.startup`."""

import time

import jax
import numpy as np
from flax import nnx

from jaxsr.devices import describe_devices
from jaxsr.models import RCAN


def main() -> None:
    print(describe_devices())
    lr = np.random.default_rng(0).random((1, 48, 48, 3), np.float32)
    start_time = time.perf_counter()
    model = jax.block_until_ready(RCAN(scale=4, rngs=nnx.Rngs(0)))
    build_seconds = time.perf_counter() - start_time
    jax.jit(lambda model, lr: model(lr))(model, lr).block_until_ready()
    first_result_seconds = time.perf_counter() - start_time
    print(f"Built in {build_seconds:.1f} s; first 48x48 result after {first_result_seconds:.1f} s")

    start_time = time.perf_counter()
    jax.jit(jax.grad(lambda model, lr: model(lr).mean())).lower(model, lr).compile()
    print(f"Gradient compiled in {time.perf_counter() - start_time:.1f} s")


if __name__ == "__main__":
    main()
