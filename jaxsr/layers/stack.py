"""A sequence of blocks of the same structure, which is traced once."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxsr._utils.errors import UserError
from jaxsr._utils.types import PyTree
from jaxsr.backend import Backend, dispatch
from jaxsr.layers import views
from jaxsr.layers.base import BaseLayer, annotate_layer, sum_receptive_radii
from jaxsr.layers.init import to_philox_key
from jaxsr.layers.recording import is_recording, record
from jaxsr.ops.conv import is_convolution
from jaxsr.ops.cpu.barrier import materialize_on_cpu
from jaxsr.ops.unrolling import unrolled_scan

_MIN_DEPTH_FOR_REMAT = 8


class Stack(BaseLayer):
    """Applies blocks in series: in a `lax.scan` on CPUs and TPUs, and unrolled on GPUs.

    `stack[i]` is a view of one block: an edit to it changes the stack. An edit to more than the
    values of its arrays, such as assigning a layer of another type, first calls `unstack`.
    After `stack[i] = block`, `block` is such a view too. Blocks cannot share weights:
    `stack[1] = stack[0]` copies the values.

    >>> from jaxsr.layers import ResidualBlock
    >>> stack = Stack(lambda rngs: ResidualBlock(8, rngs=rngs), 5, rngs=nnx.Rngs(0))
    >>> stack.blocks.conv1.kernel.shape, stack[2].conv1.kernel.shape
    ((5, 3, 3, 8, 8), (3, 3, 8, 8))

    Args:
        make_block: builds one block when called as `make_block(rngs=rngs)`.
        depth: the number of blocks. Each has its own weights.
        rngs: the random streams for the initial weights.

    Attributes:
        blocks: one module whose arrays have a leading axis of size `depth`, or after `unstack` a
            list of blocks.
        remat: whether the backward pass recomputes each block from its input, which takes a third
            more time and much less memory. By default, it stores the outputs of the convolutions.
    """

    def __init__(self, make_block: Callable[..., Any], depth: int, *, rngs: nnx.Rngs) -> None:
        self.depth = depth
        self.remat = False
        keys = jax.random.split(to_philox_key(rngs.params()), depth)
        self.blocks = nnx.vmap(partial(_build_block, make_block))(keys)
        self._initial_ranks = tuple(_get_ranks(self.blocks).items())

    @property
    def is_stacked(self) -> bool:
        """Whether `blocks` is one module with a leading axis, and not a list of blocks."""
        return not isinstance(self.blocks, nnx.List)

    def unstack(self) -> None:
        """Turns `blocks` into an `nnx.List` of separate blocks, which may then differ in structure.

        The result of a call is the same, but each block is compiled on its own.
        """
        stack = views.unstack_source(self)
        if not stack.is_stacked:
            return
        stack._check_is_outermost()
        rows = [views.Row(stack, index) for index in range(stack.depth)]
        stack.blocks = nnx.List([views.extract_block(stack.blocks, (row,)) for row in rows])

    def __call__(self, x: Array) -> Array:
        if not self.is_stacked:
            return self._run_unstacked(x)
        graph, *state = nnx.split(self.blocks, nnx.Param, ...)
        self._check_leading_axis(state)
        x, new_buffers, features = dispatch(partial(self._run_stacked, graph), x, state)
        nnx.update(self.blocks, new_buffers)  # Such as batch statistics.
        if features is not None:
            record(self, "features", features)
        return x

    def _run_stacked(
        self, graph: Any, backend: Backend, x: Array, state: PyTree
    ) -> tuple[Array, Any, Array | None]:
        """Returns the output, the blocks' new buffers and, if recording, each block's output."""
        recording = is_recording(self)
        excluded_types = nnx.Param if recording else (nnx.Param, nnx.Intermediate)

        def run_block(x: Array, state: PyTree) -> tuple[Array, Any]:
            # Without the barrier, a CPU fuses the slicing of the weights and does not vectorize.
            block = nnx.merge(graph, *materialize_on_cpu(state), copy=True)
            y = block(x).astype(x.dtype)
            new_buffers = nnx.state(block, nnx.Not(excluded_types))
            features = y if recording else None
            return y, (new_buffers, features)

        _, buffers = state
        if backend.unroll_stacks and not (recording or self.remat or buffers):
            from jaxsr.layers.gpu import find_implementation  # Avoids a circular import.

            implementation = find_implementation(nnx.merge(graph, *state), x, backend)
            if implementation is not None:
                return implementation(x), buffers, None

        inner_depths = _get_stack_depths(self.blocks)
        run_block = self._apply_remat_policy(run_block, backend, inner_depths)
        scan: Any = lax.scan
        if backend.unroll_stacks and not (inner_depths and backend.scan_outer_stacks):
            scan = unrolled_scan
        x, (new_buffers, features) = scan(run_block, x, state, self.depth)
        return x, new_buffers, features

    def _apply_remat_policy(
        self, run_block: Callable[..., Any], backend: Backend, inner_depths: list[int]
    ) -> Callable[..., Any]:
        """Wraps `run_block` to select which values the backward pass recomputes."""
        if inner_depths:
            if backend.cpu_rewrites and max(inner_depths) >= _MIN_DEPTH_FOR_REMAT:
                # An outer scan copies the residuals of its inner scans. On a CPU, recomputing a
                # deep inner scan is faster than that copy.
                return jax.checkpoint(run_block, prevent_cse=False)
            return run_block
        if self.remat:
            return jax.checkpoint(run_block, prevent_cse=backend.unroll_stacks)
        if backend.unroll_stacks:
            return run_block  # Without a loop, the compiler chooses what to store.
        return jax.checkpoint(run_block, prevent_cse=False, policy=is_convolution)

    def _run_unstacked(self, x: Array) -> Array:
        features = []
        for block in self.blocks:
            if self.remat and isinstance(block, nnx.Module):
                y = nnx.remat(_apply_block)(block, x)
            else:
                y = block(x)
            x = y.astype(x.dtype)
            features.append(x)
        if is_recording(self) and features:
            record(self, "features", jnp.stack(features))
        return x

    def _check_leading_axis(self, state: PyTree) -> None:
        for path, array in jax.tree.leaves_with_path(state):
            if jnp.shape(array)[:1] != (self.depth,):
                name = jax.tree_util.keystr(path[1:], simple=True, separator=".")
                raise UserError(
                    f"`blocks.{name.removesuffix('.value')}` has shape {jnp.shape(array)}, but the "
                    f"arrays in a Stack's `blocks` need a leading axis of depth={self.depth}. Edit "
                    "each block instead, as in `for block in stack: block.conv1 = layer`."
                )

    def _check_is_outermost(self) -> None:
        """Raises a `UserError` inside another stack's `blocks`, where axis 0 is that stack's."""
        ranks = _get_ranks(self.blocks)
        added_axis_counts = [
            ranks[path] - initial_rank
            for path, initial_rank in self._initial_ranks
            if path in ranks
        ]
        if added_axis_counts and min(added_axis_counts) > 0:
            raise UserError(
                "This Stack is inside the `blocks` of another, so its arrays have a further axis. "
                "Index the outer one first, as in `model.body[0].body[1]`, or call "
                "`jaxsr.layers.unstack(model)`."
            )

    def _locate_block(self, index: int) -> tuple[Any, views.Rows]:
        """Returns the stacked module that holds block `index`, and the block's rows in it."""
        stack, rows = views.get_source(self)
        if not rows:
            stack._check_is_outermost()
        if not -self.depth <= index < self.depth:
            raise IndexError(f"Block index {index} is out of range for depth={self.depth}.")
        nonnegative_index = range(self.depth)[index]
        return stack.blocks, (*rows, views.Row(stack, nonnegative_index))

    def __setattr__(self, name: str, value: Any) -> None:
        is_depth_change = name == "depth" and vars(self).get("depth", value) != value
        if is_depth_change and not self.is_stacked and value != len(self.blocks):
            raise UserError(
                f"Cannot set depth={value} on an unstacked Stack of {len(self.blocks)} blocks. "
                "Remove blocks with `del stack[start:]`, or assign to a slice."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        if self.is_stacked:
            return self.depth
        return len(self.blocks)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(len(self))[index])
        if self.is_stacked:
            return views.create_view(*self._locate_block(index))
        return self.blocks[int(index)]

    def __setitem__(self, index: int | slice, block: Any) -> None:
        if isinstance(index, slice):
            self._set_slice(index, list(block))
            return
        if self.is_stacked and views.write_rows(*self._locate_block(index), block):
            return
        if not callable(block):
            raise UserError(f"A block must be callable, which {type(block).__name__} is not.")
        self.unstack()
        self.blocks[int(index)] = annotate_layer(views.resolve_aliases(block))

    def __delitem__(self, index: int | slice) -> None:
        self.unstack()
        del self.blocks[index]
        self.depth = len(self.blocks)

    def _set_slice(self, selection: slice, blocks: list[Any]) -> None:
        indices = range(len(self))[selection]
        if len(indices) == len(blocks):
            for index, block in zip(indices, blocks, strict=True):
                self[index] = block
            return
        self.unstack()
        all_blocks = list(self.blocks)
        all_blocks[selection] = map(views.resolve_aliases, blocks)
        self.blocks = nnx.List(all_blocks)
        self.depth = len(all_blocks)

    @property
    def receptive_radius(self) -> int | None:
        if self.is_stacked:
            return sum_receptive_radii(*[self.blocks] * self.depth)
        return sum_receptive_radii(*self.blocks)


def unstack(module: nnx.Module) -> None:
    """Calls `Stack.unstack` on every stack in a module, outer stacks first.

    Args:
        module: any network or layer, which is modified in place.
    """
    stacks = find_stacks(module)
    while stacks:
        min_path_length = min(map(len, stacks))
        for path, stack in stacks.items():
            if len(path) == min_path_length:
                stack.unstack()
        stacks = find_stacks(module)


def find_stacks(module: nnx.Module) -> dict[tuple[Any, ...], Stack]:
    """Returns the stacks in `module` that add an axis to their arrays, by path."""
    stacks = {}
    for path, layer in nnx.iter_modules(module):
        if isinstance(layer, Stack) and layer.is_stacked:
            stacks[path] = layer
    return stacks


def _get_stack_depths(module: nnx.Module) -> list[int]:
    return [len(layer) for _, layer in nnx.iter_modules(module) if isinstance(layer, Stack)]


def _build_block(make_block: Callable[..., Any], key: Array) -> Any:
    """Builds one block under `vmap`, from a key of `to_philox_key`'s type."""
    block = make_block(rngs=nnx.Rngs(key))
    for _, node in list(nnx.iter_graph(block)):
        if isinstance(node, nnx.RngKey) and node.dtype == key.dtype:
            # JAX 0.10 cannot partition a Philox draw over devices.
            key_data = jax.random.key_data(node[...])
            node.set_value(jax.random.wrap_key_data(key_data, impl="threefry2x32"))
        if isinstance(node, nnx.Pytree):
            for name, value in list(vars(node).items()):
                if isinstance(value, jax.core.Tracer):  # Flax would make it a static attribute.
                    setattr(node, name, nnx.data(value))
    return block


def _apply_block(block: Any, x: Array) -> Array:
    return block(x)


def _get_ranks(blocks: Any) -> dict[str, int]:
    leaves = jax.tree.leaves_with_path(blocks)
    return {jax.tree_util.keystr(path): jnp.ndim(array) for path, array in leaves}
