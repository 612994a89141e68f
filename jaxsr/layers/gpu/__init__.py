"""Implementations of whole stacks of the built-in blocks, for GPUs.

Each computes what the blocks' own `__call__` does, with fewer kernel launches and less traffic. A
stack that none of them recognises, such as one of a subclass with its own `__call__`, runs block by
block. Here `blocks` is always one module whose weights have a leading axis, as `Stack` holds it.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxsr.backend import Backend
from jaxsr.layers.gpu import xla

Implementation = Callable[[Array], Array]


def find_implementation(blocks: Any, x: Array, backend: Backend) -> Implementation | None:
    """Returns a faster function that applies `blocks` to features such as `x`, if there is one."""
    if any(jax.typeof(x).sharding.spec):  # The rearranged weights would lack explicit shardings.
        return None
    if backend.fused_conv:
        from jaxsr.layers.gpu import fused  # Pallas is slow to import.

        implementation = fused.find_implementation(blocks, x)
        if implementation is not None:
            return implementation
    return xla.find_implementation(blocks, x)
