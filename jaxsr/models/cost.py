"""The parameter count and the FLOPs of a network, computed from shapes without running it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxsr import backend
from jaxsr.layers.base import get_receptive_radius
from jaxsr.models.generator import get_image_channels
from jaxsr.models.padding import call_padded
from jaxsr.models.registry import get_model_config
from jaxsr.models.types import Model


@dataclasses.dataclass(frozen=True)
class ModelSummary:
    """What `jaxsr info` reports about a network.

    Attributes:
        name: the name of the network.
        arguments: the arguments of its constructor.
        parameter_count: the number of trainable values.
        flops: the FLOPs for one input image, of the network as published.
        folded_flops: the same with a linear tail folded into one convolution, as jaxsr runs it.
        receptive_field: the width of the input region that an output pixel reads, in pixels. None
            means the whole image.
    """

    name: str
    arguments: dict[str, Any]
    parameter_count: int
    flops: int
    folded_flops: int
    receptive_field: int | None


def summarize_model(model: Model, height: int, width: int) -> ModelSummary:
    """Computes the size and the cost of a network in evaluation mode.

    Args:
        model: the network, which may be abstract. It is not modified.
        height: the height of the input image.
        width: the width of the input image.

    Returns:
        The summary.
    """
    model = _clone_for_evaluation(model)
    arguments = get_model_config(model)
    name = arguments.pop("name")
    radius = get_receptive_radius(model)
    return ModelSummary(
        name=name,
        arguments=arguments,
        parameter_count=count_parameters(model),
        flops=count_flops(model, height, width),
        folded_flops=count_flops(model, height, width, folded=True),
        receptive_field=None if radius is None else 2 * radius + 1,
    )


def count_parameters(model: Model | nnx.Module) -> int:
    """Counts the trainable values of a module.

    Args:
        model: any module, which may be abstract.

    Returns:
        The total size of its `nnx.Param`s.
    """
    params = jax.tree.leaves(nnx.state(model, nnx.Param))
    return sum(math.prod(param.shape) for param in params)


def count_flops(model: Model, height: int, width: int, *, folded: bool = False) -> int:
    """Counts the floating-point operations of a network on one image.

    >>> from jaxsr.models import EDSR
    >>> round(count_flops(nnx.eval_shape(lambda: EDSR(rngs=nnx.Rngs(0))), 180, 320) / 2e9)
    114

    Args:
        model: the network, which may be abstract.
        height: the height of the input image.
        width: the width of the input image.
        folded: whether to count a linear tail as the one convolution that jaxsr runs. By default,
            the network is counted as published.

    Returns:
        Twice the multiply-adds of the convolutions and matrix products, excluding interpolation.
    """
    module = _clone_for_evaluation(model)
    if not folded:
        module.set_attributes(fold=False, raise_if_not_found=False)
    lr = jax.ShapeDtypeStruct((1, height, width, get_image_channels(module)), jnp.float32)
    graph, state = nnx.split(module)

    def run_copy(state: nnx.State, lr: jax.Array) -> Any:
        return call_padded(lambda module, x: module(x), nnx.merge(graph, state), lr)

    with backend.use_backend(backend.PLAIN):
        closed_jaxpr = jax.make_jaxpr(run_copy)(state, lr)
    return 2 * _count_multiply_adds(closed_jaxpr.jaxpr)


def _clone_for_evaluation(model: Model) -> Any:
    module: Any = nnx.clone(model)
    module.eval()
    return module


def _count_multiply_adds(jaxpr: Jaxpr) -> int:
    return sum(_count_equation_multiply_adds(equation) for equation in jaxpr.eqns)


def _count_equation_multiply_adds(equation: JaxprEqn) -> int:
    """Returns the multiply-adds of `equation`, including those of the jaxprs that it calls."""
    primitive_name = equation.primitive.name
    if primitive_name == "conv_general_dilated":
        return _count_conv_multiply_adds(equation)
    if primitive_name == "dot_general":
        return _count_dot_multiply_adds(equation)
    if equation.params.get("name") == "resize":  # Papers do not count interpolation.
        return 0
    counts = [_count_multiply_adds(jaxpr) for jaxpr in jaxprs_in_params(equation.params)]
    if primitive_name == "cond":  # Only one branch runs.
        return max(counts)
    iteration_count = equation.params.get("length", 1)  # Of a `scan`.
    return iteration_count * sum(counts)


def _count_conv_multiply_adds(equation: JaxprEqn) -> int:
    _, kernel_shape, output_shape = _get_shapes(equation)
    out_channel_axis = equation.params["dimension_numbers"].rhs_spec[0]
    filter_size = math.prod(kernel_shape) // kernel_shape[out_channel_axis]
    return math.prod(output_shape) * filter_size


def _count_dot_multiply_adds(equation: JaxprEqn) -> int:
    lhs_shape, _, output_shape = _get_shapes(equation)
    (lhs_contracting_axes, _), _ = equation.params["dimension_numbers"]
    contracting_size = math.prod(lhs_shape[axis] for axis in lhs_contracting_axes)
    return math.prod(output_shape) * contracting_size


def _get_shapes(equation: JaxprEqn) -> list[tuple[int, ...]]:
    """Returns the shapes of the inputs of `equation`, followed by those of its outputs."""
    variables = (*equation.invars, *equation.outvars)
    return [getattr(variable.aval, "shape", ()) for variable in variables]
