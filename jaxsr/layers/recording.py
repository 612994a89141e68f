"""Recording the features and attention masks inside a network."""

import jax
from flax import nnx
from jax import Array

_RECORDING_FLAG = "_recording"


def intermediates(module: nnx.Module, x: Array) -> dict[str, Array]:
    """Runs a network or a block, and returns the values that its layers record.

    Every `Stack` records `features`, the output of each block, and every `Attention` its `mask`.

    >>> from jaxsr.models import RCAN
    >>> model = RCAN(2, channels=16, groups=2, blocks=3, rngs=nnx.Rngs(0))
    >>> values = intermediates(model, jax.numpy.ones((1, 5, 7, 3)))
    >>> values["body.blocks.body.blocks.attention.mask"].shape  # Group, block, N, 1, 1, C.
    (2, 3, 1, 1, 1, 16)

    Args:
        module: the network or block, which is not modified.
        x: its input, (N, H, W, C).

    Returns:
        The values by their dotted paths. Each stack around a layer adds a leading axis, as it does
        to the weights.
    """
    values = {}
    for path, variable in nnx.to_flat_state(_run_with_recording(module, x)):
        values[".".join(map(str, path))] = variable[...]
    return values


def record(module: nnx.Module, name: str, value: Array) -> None:
    """Adds a value to the result of `intermediates`. Outside that function, it does nothing.

    Args:
        module: the layer that computed the value.
        name: the last component of the value's path.
        value: any array.
    """
    if is_recording(module):
        setattr(module, name, nnx.Intermediate(value))


def is_recording(module: nnx.Module) -> bool:
    """Returns whether `module` is being run by `intermediates`."""
    return hasattr(module, _RECORDING_FLAG)


@jax.jit
def _run_with_recording(module: nnx.Module, x: Array) -> nnx.State:
    module = nnx.clone(module)
    for _, layer in nnx.iter_modules(module):
        setattr(layer, _RECORDING_FLAG, True)
    module(x)
    return nnx.state(module, nnx.Intermediate)
