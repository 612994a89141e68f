"""Type aliases for values that Python's type system cannot describe."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""A nested structure of arrays, such as parameters or gradients. See `jax.tree`."""
