"""Running a function on a zero-padded buffer, with the result that it has on the unpadded input.

The function is traced once with a symbolic height and width, and its jaxpr is evaluated on buffers
of a fixed size. Every array then has a buffer shape, which is static, and a valid shape, which is
computed at run time. The leading block of the valid shape holds the exact values, and the rest is
arbitrary. Convolutions and reductions mask that rest, and means divide by the valid size.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim, symbolic_shape
from jax.extend.core import JaxprEqn, Literal

from jaxsr._utils.types import PyTree
from jaxsr.backend import Backend, dispatch
from jaxsr.ops import conv2d

# Their valid outputs depend on valid inputs only. That holds for `gather` if its indices are valid.
_UNMASKED_PRIMITIVES = frozenset(
    {
        *("abs", "add", "and", "clamp", "convert_element_type", "copy", "div", "eq", "erf", "erfc"),
        *("exp", "floor", "ge", "gt", "integer_pow", "is_finite", "le", "logistic", "lt", "max"),
        *("min", "mul", "ne", "neg", "or", "rem", "rsqrt", "select_n", "sign", "sqrt", "square"),
        *("sub", "tanh", "optimization_barrier", "stop_gradient"),
        *("broadcast_in_dim", "gather", "iota", "squeeze", "stack", "transpose", "unstack"),
    }
)
_REDUCTION_IDENTITIES = {"reduce_sum": 0, "reduce_max": -math.inf, "reduce_and": True}
_CALL_JAXPR_PARAMS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def call_on_padded_batch(
    function: Callable[[Any, Array], Any], weights: PyTree, batch: Array, valid_sizes: Array
) -> Any:
    """Calls `function(weights, image[None])` on the valid region of each image of `batch`.

    Args:
        function: returns arrays with a leading batch axis. It must not branch on the image size.
        weights: a tree of arrays.
        batch: (N, H, W, C) buffers, each with an image in its top left corner.
        valid_sizes: (N, 2), the height and width of each image.

    Returns:
        The outputs for all N images, padded with arbitrary values.

    Raises:
        NotImplementedError: `function` uses an operation that has no rule for padded operands.
    """
    _, height, width, channel_count = batch.shape
    image_shape = (1, *symbolic_shape("height, width"), channel_count)
    image_type = jax.ShapeDtypeStruct(image_shape, batch.dtype)
    jaxpr, output_types = jax.make_jaxpr(function, return_shape=True)(weights, image_type)

    def call_on_image(buffer: Array, valid_size: Array) -> Any:
        interpreter = _Interpreter((height, width), (valid_size[0], valid_size[1]))
        outputs = interpreter.evaluate_jaxpr(jaxpr, [*jax.tree.leaves(weights), buffer[None]])
        return jax.tree.unflatten(jax.tree.structure(output_types), [x[0] for x in outputs])

    return jax.vmap(call_on_image)(batch, valid_sizes)


class _Interpreter:
    """Evaluates jaxprs whose shapes are expressions in `height` and `width`."""

    def __init__(self, buffer_size: tuple[int, int], valid_size: tuple[Array, Array]) -> None:
        self._get_buffer_length = functools.partial(_evaluate_dimension, buffer_size, min, max)
        self._get_valid_length = functools.partial(
            _evaluate_dimension, valid_size, jnp.minimum, jnp.maximum
        )
        self._rules: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_UNMASKED_PRIMITIVES, self._bind),
            **dict.fromkeys(_REDUCTION_IDENTITIES, self._reduce),
            "concatenate": self._concatenate,
            "conv_general_dilated": self._convolve,
            "cumsum": self._accumulate,
            "pad": self._pad,
            "reshape": self._reshape,
            "rev": self._reverse,
            "slice": self._slice,
            "split": self._split,
        }

    def evaluate_jaxpr(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Array]:
        """Returns the outputs of an open or closed `jaxpr`."""
        constants = getattr(jaxpr, "consts", ())
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*constants, *arguments], strict=True))

        def get_value(variable: Any) -> Any:
            if isinstance(variable, Literal):
                return variable.val
            return values[variable]

        for equation in jaxpr.eqns:
            outputs = self._get_rule(equation)(equation, *map(get_value, equation.invars))
            if not equation.primitive.multiple_results:
                outputs = [outputs]
            values.update(zip(equation.outvars, outputs, strict=True))
        return [get_value(variable) for variable in jaxpr.outvars]

    def _get_rule(self, equation: JaxprEqn) -> Callable[..., Any]:
        name = equation.primitive.name
        if name in _CALL_JAXPR_PARAMS:
            return self._call
        if name == "scan":
            return self._scan
        if name == "dim_as_value":
            return self._get_dimension_value
        if name in self._rules:
            return self._rules[name]
        if any(map(_list_symbolic_axes, [*equation.invars, *equation.outvars])):
            raise NotImplementedError(f"`{name}` has no rule for padded operands.")
        return self._bind

    def _bind(self, equation: JaxprEqn, *operands: PyTree) -> Any:
        """Applies the primitive to whole buffers."""
        params = dict(equation.params)
        for name in params.keys() & {"shape", "new_sizes", "slice_sizes"}:
            params[name] = tuple(map(self._get_buffer_length, params[name]))
        return equation.primitive.bind(*operands, **params)

    def _mask(self, equation: JaxprEqn, x: Array, axes: Sequence[int], fill_value: Any) -> Array:
        """Fills `x`, the first operand of `equation`, beyond its valid length along `axes`."""
        variable = equation.invars[0]
        for axis in _list_symbolic_axes(variable):
            if axis in axes:
                valid_length = self._get_valid_length(_get_shape(variable)[axis])
                is_valid = lax.broadcasted_iota(valid_length.dtype, x.shape, axis) < valid_length
                x = lax.select(is_valid, x, jnp.full_like(x, fill_value))
        return x

    def _get_dimension_value(self, equation: JaxprEqn) -> Array:
        output_type: Any = equation.outvars[0].aval
        return jnp.asarray(self._get_valid_length(equation.params["dim"]), output_type.dtype)

    def _call(self, equation: JaxprEqn, *operands: PyTree) -> list[Array]:
        jaxpr = equation.params[_CALL_JAXPR_PARAMS[equation.primitive.name]]
        return self.evaluate_jaxpr(jaxpr, operands)

    def _scan(self, equation: JaxprEqn, *operands: PyTree) -> list[Array]:
        body = equation.params["jaxpr"]
        # The operands are constants, the carry and the inputs. Only the last have an extra axis.
        carry_count = _count_equal_ranks(equation.outvars, body.out_avals)
        carry_stop = _count_equal_ranks(equation.invars, body.in_avals)
        carry_start = carry_stop - carry_count

        def run_body(carry: list[Array], inputs: Sequence[Array]) -> tuple[list[Array], Any]:
            outputs = self.evaluate_jaxpr(body, [*operands[:carry_start], *carry, *inputs])
            return outputs[:carry_count], outputs[carry_count:]

        carry, outputs = lax.scan(
            run_body,
            list(operands[carry_start:carry_stop]),
            operands[carry_stop:],
            length=equation.params["length"],
            reverse=equation.params["reverse"],
        )
        return [*carry, *outputs]

    def _reduce(self, equation: JaxprEqn, x: Array) -> Array:
        identity = _REDUCTION_IDENTITIES[equation.primitive.name]
        return self._bind(equation, self._mask(equation, x, equation.params["axes"], identity))

    def _accumulate(self, equation: JaxprEqn, x: Array) -> Array:
        return self._bind(equation, self._mask(equation, x, [equation.params["axis"]], 0))

    def _convolve(self, equation: JaxprEqn, x: Array, kernel: Array) -> Array:
        """Masks and convolves `x`, for the NHWC convolutions of `ops.plain`."""
        params = equation.params
        padding = params["padding"]
        is_transposed = params["lhs_dilation"] != (1, 1)
        if is_transposed or kernel.shape[:2] != (1, 1) or padding != ((0, 0), (0, 0)):
            x = self._mask(equation, x, (1, 2), 0)

        def convolve(backend: Backend, x: Array, kernel: Array) -> Array:
            if is_transposed or not backend.cpu_rewrites:
                return self._bind(equation, x, kernel)
            stride, _ = params["window_strides"]
            is_depthwise = params["feature_group_count"] > 1
            return conv2d(x, kernel, stride=stride, padding=padding, depthwise=is_depthwise)

        return dispatch(convolve, x, kernel)

    def _pad(self, equation: JaxprEqn, x: Array, fill_value: Array) -> Array:
        config = equation.params["padding_config"]
        if any(map(is_symbolic_dim, jax.tree.leaves(config))):
            raise NotImplementedError("The amount of padding depends on the image size.")
        axes = [axis for axis, (_, after, _) in enumerate(config) if after > 0]
        return self._bind(equation, self._mask(equation, x, axes, fill_value), fill_value)

    def _reshape(self, equation: JaxprEqn, x: Array) -> Array:
        if _list_outer_sizes(equation.invars[0]) != _list_outer_sizes(equation.outvars[0]):
            raise NotImplementedError("The reshape interleaves padding with valid elements.")
        return self._bind(equation, x)

    def _split(self, equation: JaxprEqn, x: Array) -> list[Array]:
        if equation.params["axis"] in _list_symbolic_axes(equation.invars[0]):
            raise NotImplementedError("The split is along a padded axis.")
        return self._bind(equation, x)

    def _slice(self, equation: JaxprEqn, x: Array) -> Array:
        if any(stride != 1 for stride in equation.params["strides"] or ()):
            raise NotImplementedError("The slice has strides.")
        starts = equation.params["start_indices"]
        starts = [jnp.asarray(self._get_valid_length(start), jnp.int32) for start in starts]
        return lax.dynamic_slice(x, starts, self._get_output_buffer_shape(equation))

    def _concatenate(self, equation: JaxprEqn, *operands: Array) -> Array:
        axis = equation.params["dimension"]
        if axis not in _list_symbolic_axes(equation.outvars[0]):
            return self._bind(equation, *operands)
        output = jnp.zeros(self._get_output_buffer_shape(equation), operands[0].dtype)
        offset = 0
        for variable, operand in zip(equation.invars, operands, strict=True):
            output = lax.dynamic_update_slice_in_dim(output, operand, offset, axis)
            offset += self._get_valid_length(_get_shape(variable)[axis])
        return output

    def _reverse(self, equation: JaxprEqn, x: Array) -> Array:
        for axis in equation.params["dimensions"]:
            valid_length = self._get_valid_length(_get_shape(equation.invars[0])[axis])
            indices = valid_length - 1 - jnp.arange(x.shape[axis], dtype=jnp.int32)
            x = jnp.take(x, indices, axis, mode="clip")
        return x

    def _get_output_buffer_shape(self, equation: JaxprEqn) -> list[int]:
        return [self._get_buffer_length(length) for length in _get_shape(equation.outvars[0])]


def _evaluate_dimension(size: tuple[Any, Any], minimum: Any, maximum: Any, dimension: Any) -> Any:
    """Returns the value of `dimension` for the (height, width) `size`.

    JAX exposes a symbolic dimension only as text, in the syntax of `symbolic_shape`.
    """
    if not is_symbolic_dim(dimension):
        return int(dimension)
    names = {
        "height": size[0],
        "width": size[1],
        "floordiv": operator.floordiv,
        "mod": operator.mod,
        "min": minimum,
        "max": maximum,
    }
    return eval(str(dimension).replace("^", "**"), {"__builtins__": {}}, names)


def _get_shape(variable: Any) -> tuple[Any, ...]:
    return variable.aval.shape


def _list_symbolic_axes(variable: Any) -> list[int]:
    return [axis for axis, length in enumerate(_get_shape(variable)) if is_symbolic_dim(length)]


def _list_outer_sizes(variable: Any) -> list[Any]:
    """Returns, for each symbolic axis, the product of the lengths of the axes before it."""
    return [math.prod(_get_shape(variable)[:axis]) for axis in _list_symbolic_axes(variable)]


def _count_equal_ranks(variables: Sequence[Any], types: Sequence[Any]) -> int:
    pairs = zip(variables, types, strict=True)
    return sum(len(_get_shape(variable)) == array_type.ndim for variable, array_type in pairs)
