"""Network interpolation (Wang et al., "ESRGAN", ECCVW 2018, section 3.4)."""

from typing import cast

import jax.numpy as jnp
from flax import nnx

from jaxsr._utils.errors import UserError
from jaxsr.models import Model
from jaxsr.models.registry import get_model_config
from jaxsr.weights.variables import ModuleT, get_arrays, get_shapes, load_state_dict


def interpolate(first: ModuleT, second: ModuleT, amount: float) -> ModuleT:
    """Blends the weights of two networks linearly.

    The result is useful only if one network was fine-tuned from the other, or both from a third.

    >>> from jaxsr.models import MiniSR
    >>> a, b = (MiniSR(channels=4, blocks=1, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    >>> blend = interpolate(a, b, 0.5)
    >>> bool(jnp.allclose(2 * blend.head.bias[...], a.head.bias[...] + b.head.bias[...]))
    True

    Args:
        first: a network.
        second: a network with the same settings.
        amount: the weight of `second`, from 0 to 1.

    Returns:
        A new network with the weights `(1 - amount) * first + amount * second`.
    """
    if not 0 <= amount <= 1:
        raise UserError(f"The `amount` of a blend must be between 0 and 1, not {amount}.")
    _check_same_architecture(first, second)
    arrays = get_arrays(first)
    second_arrays = get_arrays(second)
    for path, array in arrays.items():
        if jnp.issubdtype(array.dtype, jnp.floating):
            blended = (1 - amount) * array + amount * second_arrays[path]
            arrays[path] = blended.astype(array.dtype)
    return load_state_dict(nnx.clone(first), arrays)


def _check_same_architecture(first: nnx.Module, second: nnx.Module) -> None:
    prefix = "Only networks with the same architecture can be blended. These differ in"
    first_config = get_model_config(cast(Model, first))
    second_config = get_model_config(cast(Model, second))
    for name, value in first_config.items():
        if value != second_config.get(name):
            raise UserError(f"{prefix} {name}: {value} against {second_config.get(name)}.")
    if get_shapes(first) != get_shapes(second):
        raise UserError(f"{prefix} their shapes.")
