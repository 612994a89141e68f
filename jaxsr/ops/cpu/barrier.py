"""Keeping XLA's CPU compiler from a fusion that it would run slowly."""

from typing import TypeVar

from jax import lax

from jaxsr.backend import Backend, dispatch

Tree = TypeVar("Tree")


def materialize_on_cpu(arrays: Tree) -> Tree:
    """Returns `arrays`. A CPU stores them, and accelerators may fuse them into their consumers."""
    return dispatch(_materialize, arrays)


def _materialize(backend: Backend, arrays: Tree) -> Tree:
    if backend.cpu_rewrites:
        return lax.optimization_barrier(arrays)
    return arrays
