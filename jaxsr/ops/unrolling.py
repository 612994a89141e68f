"""Loops without a loop in the compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsr._utils.types import PyTree


def unstack_tree(tree: PyTree, length: int) -> list[Any]:
    """Splits every array of `tree` along its first axis, into `length` trees."""
    leaves, structure = jax.tree.flatten(tree)
    slices = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, [x[index] for x in slices]) for index in range(length)]


def stack_trees(trees: list[Any]) -> Any:
    """The inverse of `unstack_tree`."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def unrolled_scan(function: Callable[..., Any], carry: Any, inputs: Any, length: int) -> Any:
    """Equals `lax.scan`, whose gradient stacks what it stores even with `unroll=True`."""
    traced_once = jax.jit(function)
    outputs = []
    for item in unstack_tree(inputs, length):
        carry, output = traced_once(carry, item)
        outputs.append(output)
    return carry, stack_trees(outputs)
