"""A stack of equal blocks on the fused kernels, with its backward pass.

A block is a short list of steps over numbered values. Value 0 is the block's input, step `i` makes
value `i + 1`, and the last value is the output. EDSR's block is:

    Convolution(layer=0, source=0, activated=True), Convolution(layer=1, source=1, residual=0)

In training, each convolution copies its input to a tape, and in the backward pass the gradient of
its output to a second tape. One launch then computes all kernel gradients from the two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsr._utils.types import PyTree
from jaxsr.ops.gpu.conv import Operands
from jaxsr.ops.gpu.tiles import CHANNELS, DTYPE
from jaxsr.ops.gpu.verified import compute_kernel_gradients, convolve
from jaxsr.ops.unrolling import stack_trees, unstack_tree


class Convolution(NamedTuple):
    """activation(conv(source) + bias + residual), with the weights of the block's `layer`."""

    layer: int
    source: int
    residual: int | None = None
    activated: bool = False


class Call(NamedTuple):
    """`function(params, *sources)`: any other JAX code, given one block's `Weights.params`."""

    function: Callable[..., Array]
    sources: tuple[int, ...]


Step = Convolution | Call


class Program(NamedTuple):
    """The steps of a block. Both lists compute the same function.

    Attributes:
        training: is differentiated. It uses every layer once and in order, and activates only with
            constant slopes that are not negative, since the backward pass reads the output's sign.
        inference: has no such limits.
    """

    training: tuple[Step, ...]
    inference: tuple[Step, ...]


class Weights(NamedTuple):
    """The weights of `depth` blocks of `L` layers.

    Attributes:
        kernels: (depth, L, 3, 3, C, C) float32.
        biases: (depth, L, C) float32.
        slopes: (depth, L, C) float32, of the activations. They get no gradient.
        params: a tree of arrays with a leading axis of `depth`, for the `Call` steps.
    """

    kernels: Array
    biases: Array
    slopes: Array
    params: PyTree = None


def repeat_steps(steps: Sequence[Convolution], count: int) -> tuple[Step, ...]:
    """Returns the steps of `count` such blocks in turn, as one block."""
    repeated = []
    for offset in range(0, count * len(steps), len(steps)):
        for layer, source, residual, activated in steps:
            shifted_residual = None if residual is None else residual + offset
            repeated.append(
                Convolution(layer + offset, source + offset, shifted_residual, activated)
            )
    return tuple(repeated)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_stack(program: Program, weights: Weights, x: Array) -> Array:
    """Applies the blocks in turn to `x`, (N, H, W, 64) in bfloat16."""
    return _run_steps(program.inference, weights, x, None)[0]


def _run_steps(
    steps: Sequence[Step], weights: Weights, x: Array, tape: Any
) -> tuple[Array, list[dict[int, Any]]]:
    """Returns the output and, for each block, the pullback of each `Call` if there is a `tape`."""
    depth, layer_count = weights.kernels.shape[:2]
    kernels, biases, slopes = _flatten_layers(weights)
    functions = {step: jax.jit(step.function) for step in steps if isinstance(step, Call)}
    pullbacks: list[dict[int, Any]] = [{} for _ in range(depth)]
    for block, params in enumerate(unstack_tree(weights.params, depth)):
        values = [x]
        for index, step in enumerate(steps):
            if isinstance(step, Convolution):
                operands = Operands(values[step.source], kernels, biases, tape=tape)
                if step.residual is not None:
                    operands = operands._replace(residual=values[step.residual])
                if step.activated:
                    operands = operands._replace(slopes=slopes)
                y = convolve(operands, block * layer_count + step.layer)
            elif tape is None:
                y = functions[step](params, *(values[source] for source in step.sources))
            else:
                sources = [values[source] for source in step.sources]
                y, pullbacks[block][index] = jax.vjp(functions[step], params, *sources)
            values.append(y)
        x = values[-1]
    return x, pullbacks


def _run_forward(program: Program, weights: Weights, x: Array) -> tuple[Array, Any]:
    tape = _allocate_tape(weights, x)
    y, pullbacks = _run_steps(program.training, weights, x, tape)
    return y, (weights, jax.freeze(tape), pullbacks, y)


def _run_backward(program: Program, saved: Any, cotangent: Array) -> tuple[Weights, Array]:
    weights, input_tape, pullbacks, y = saved
    steps = program.training
    depth, layer_count = weights.kernels.shape[:2]
    kernels, _, slopes = _flatten_layers(weights)
    # A convolution's input gradient is masked with the slopes of the layer before it.
    input_slopes = jnp.roll(slopes, 1, axis=0)
    tape = _allocate_tape(weights, y)
    if _is_activated(steps[-1]):
        masked = cotangent.astype(jnp.float32) * slopes[-1][None, None, None]
        cotangent = jnp.where(y > 0, cotangent, masked.astype(DTYPE))

    param_gradients: list[Any] = []
    for block in reversed(range(depth)):
        cotangents = {len(steps): cotangent}
        block_gradients = []
        for index, step in reversed(list(enumerate(steps))):
            cotangent = cotangents.pop(index + 1)
            if isinstance(step, Call):
                to_params, *to_sources = pullbacks[block][index](cotangent)
                block_gradients.append(to_params)
                for source, to_source in zip(step.sources, to_sources, strict=True):
                    _accumulate(cotangents, source, to_source)
                continue
            if step.residual is not None:
                _accumulate(cotangents, step.residual, cotangent)
            operands = Operands(cotangent, kernels, residual=cotangents.get(step.source), tape=tape)
            # An activated value's first reader is the next step, which completes its gradient.
            if step.source == index and (block or index) and _is_activated(steps[index - 1]):
                operands = operands._replace(slopes=input_slopes, mask_tape=input_tape)
            layer = block * layer_count + step.layer
            cotangents[step.source] = convolve(operands, layer, transpose=True)
        cotangent = cotangents[0]
        param_gradients.insert(0, _sum_trees(block_gradients))

    cotangent_tape = jax.freeze(tape)
    kernel_gradients = compute_kernel_gradients(input_tape, cotangent_tape, len(kernels))
    bias_gradients = cotangent_tape.reshape(len(kernels), -1, CHANNELS).sum(1, dtype=jnp.float32)
    gradients = Weights(
        kernels=kernel_gradients.reshape(weights.kernels.shape),
        biases=bias_gradients.reshape(weights.biases.shape),
        slopes=jnp.zeros_like(weights.slopes),
        params=stack_trees(param_gradients),
    )
    return gradients, cotangent


run_stack.defvjp(_run_forward, _run_backward)


def _flatten_layers(weights: Weights) -> tuple[Array, Array, Array]:
    """Returns the kernels, biases and slopes with one axis over the layers of all blocks."""
    kernels = lax.collapse(weights.kernels, 0, 2).astype(DTYPE)
    return kernels, lax.collapse(weights.biases, 0, 2), lax.collapse(weights.slopes, 0, 2)


def _allocate_tape(weights: Weights, x: Array) -> Any:
    depth, layer_count = weights.kernels.shape[:2]
    return jax.new_ref(lax.empty((depth * layer_count * len(x), *x.shape[1:]), DTYPE))


def _is_activated(step: Step) -> bool:
    return isinstance(step, Convolution) and step.activated


def _accumulate(cotangents: dict[int, Array], value: int, term: Array) -> None:
    cotangents[value] = cotangents[value] + term if value in cotangents else term


def _sum_trees(trees: list[Any]) -> Any:
    if not trees:
        return None
    return jax.tree.map(lambda first, *others: sum(others, first), *trees)
