"""Convolution as a pair of JAX primitives, so that each platform has its own lowering rule.

Autodiff of a fast forward implementation gives a slow backward one, and `custom_vjp` would give up
forward mode. But a convolution and its kernel gradient are both bilinear, and every transpose of
either is again one of the two. So this pair gives derivatives of any order, all of which use the
fast implementations.

Both take any number of leading axes, which `vmap` adds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import PartitionSpec

from jaxsr._utils.types import PyTree
from jaxsr.ops import xla_conv
from jaxsr.ops.cpu import conv as cpu_conv
from jaxsr.ops.xla_conv import Padding

convolve_p = Primitive("jaxsr_convolve")
kernel_gradient_p = Primitive("jaxsr_kernel_gradient")


class ConvSpec(NamedTuple):
    """The static parameters of both primitives.

    Attributes:
        padding: the zeros around the convolution's input.
        depthwise: whether each channel is filtered separately.
        precision: the value of `jax.default_matmul_precision` when the call was traced.
    """

    padding: Padding
    depthwise: bool
    precision: str | None


def convolve(x: Array, kernel: Array, spec: ConvSpec) -> Array:
    """Computes `xla_conv.convolve` at stride 1, with the platform's fastest implementation."""
    varying_x = _match_varying_axes(x, kernel)
    varying_kernel = _match_varying_axes(kernel, x)
    return convolve_p.bind(varying_x, varying_kernel, spec=spec)


def is_convolution(primitive: Primitive, *_: Any, **__: Any) -> bool:
    """A `jax.checkpoint` policy that saves the outputs of convolutions, and recomputes the rest."""
    return primitive in (convolve_p, lax.conv_general_dilated_p)


def _compute_input_gradient(cotangent: Array, kernel: Array, spec: ConvSpec) -> Array:
    padding = xla_conv.transpose_padding(spec.padding, kernel.shape[-4:-2])
    transposed_kernel = xla_conv.transpose_kernel(kernel, spec.depthwise)
    return convolve(cotangent, transposed_kernel, spec._replace(padding=padding))


def _match_varying_axes(array: Array, reference: Array) -> Array:
    """Inside `shard_map`, marks `array` as varying over each mesh axis over which `reference` is.

    The gradient of `array` is then summed over those axes.
    """
    reference_axes = jax.typeof(reference).manual_axis_type.varying
    missing_axes = reference_axes - jax.typeof(array).manual_axis_type.varying
    if not missing_axes:
        return array
    return lax.pcast(array, tuple(missing_axes), to="varying")


def _infer_output_type(x: ShapedArray, kernel: ShapedArray, spec: ConvSpec) -> ShapedArray:
    height, width = xla_conv.infer_output_size(x.shape, kernel.shape, spec.padding)
    shape = (*x.shape[:-3], height, width, kernel.shape[-1])
    return _replace_shape(x, shape, sharded_axis_count=x.ndim - 3)


def _infer_gradient_type(x: ShapedArray, cotangent: ShapedArray, spec: ConvSpec) -> ShapedArray:
    shape = xla_conv.infer_kernel_shape(x.shape, cotangent.shape, spec.padding, spec.depthwise)
    return _replace_shape(x, (*x.shape[:-4], *shape), sharded_axis_count=x.ndim - 4)


def _replace_shape(x: ShapedArray, shape: tuple[int, ...], sharded_axis_count: int) -> ShapedArray:
    """Returns the type of `x` with another shape, in which only the first axes stay sharded."""
    leading_specs = tuple(x.sharding.spec)[:sharded_axis_count]
    sharding = x.sharding.update(spec=PartitionSpec(*leading_specs))
    return x.update(shape=shape, sharding=sharding, weak_type=False)


def _apply_batched(
    primitive: Primitive, operands: tuple[Array, Array], axes: tuple[Any, Any], spec: ConvSpec
) -> tuple[Array, int]:
    """The `vmap` rule of both primitives. Returns the result and its mapped axis."""
    lhs, rhs = operands
    lhs_axis, rhs_axis = axes
    if primitive is convolve_p and rhs_axis is None:
        # The kernel is shared, so the mapped axis can be merged into the batch axis.
        axis = lhs.ndim - 5
        x = jnp.moveaxis(lhs, lhs_axis, axis)
        y = convolve(lax.collapse(x, axis, axis + 2), rhs, spec)
        return y.reshape(*x.shape[:-3], *y.shape[-3:]), axis
    size = rhs.shape[rhs_axis] if lhs_axis is None else lhs.shape[lhs_axis]
    lhs = batching.bdim_at_front(lhs, lhs_axis, size)
    rhs = batching.bdim_at_front(rhs, rhs_axis, size)
    return primitive.bind(lhs, rhs, spec=spec), 0


def _lower_implementation(
    implementation: Callable[..., Array], context: Any, *operands: PyTree, spec: ConvSpec
) -> Any:
    function: Callable[..., Array]
    function = partial(implementation, padding=spec.padding, depthwise=spec.depthwise)
    for _ in range(context.avals_in[0].ndim - 4):
        function = jax.vmap(function)
    # The implementations do not handle explicit shardings, so the compiler partitions them.
    unsharded_types = [_replace_shape(x, x.shape, sharded_axis_count=0) for x in context.avals_in]
    context = context.replace(avals_in=unsharded_types)
    with jax.default_matmul_precision(spec.precision):
        return mlir.lower_fun(function, multiple_results=False)(context, *operands)


def _register_rules(
    primitive: Primitive, default: cpu_conv.Implementation, cpu: cpu_conv.Implementation
) -> None:
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    batching.primitive_batchers[primitive] = partial(_apply_batched, primitive)
    mlir.register_lowering(primitive, partial(_lower_implementation, default))
    mlir.register_lowering(primitive, partial(_lower_implementation, cpu), platform="cpu")


_register_rules(convolve_p, xla_conv.convolve, cpu_conv.convolve)
convolve_p.def_abstract_eval(_infer_output_type)
ad.defbilinear(
    convolve_p,
    lambda dy, _, kernel, spec: _compute_input_gradient(dy, kernel, spec),
    lambda dy, x, _, spec: kernel_gradient_p.bind(x, dy, spec=spec),
)

_register_rules(
    kernel_gradient_p, xla_conv.compute_kernel_gradient, cpu_conv.compute_kernel_gradient
)
kernel_gradient_p.def_abstract_eval(_infer_gradient_type)
ad.defbilinear(
    kernel_gradient_p,
    lambda dkernel, _, dy, spec: _compute_input_gradient(dy, dkernel, spec),
    lambda dkernel, x, _, spec: convolve(x, dkernel, spec),
)
