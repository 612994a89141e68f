"""Compares a jaxsr network with a PyTorch module that has the same weights.

`renames` is a list of (pattern, replacement) pairs for `re.sub`. Applied in order, they turn
jaxsr's parameter names into the module's. jaxsr's own converter is not used.
"""

import re

import jax
import numpy as np
from flax import nnx

from tests.support.helpers import assert_close
from tests.support.upstream_networks import apply_torch_nhwc


def convert_to_state_dict(model, renames):
    """Returns the parameters of `model` as arrays, with PyTorch's names and layouts."""
    state_dict = {}
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        name_template = ".".join(map(str, path)).replace("blocks", "{}").replace("kernel", "weight")
        stacked_array = np.asarray(param[...])
        stack_shape = stacked_array.shape[: path.count("blocks")]
        for block_index in np.ndindex(stack_shape):
            name = name_template.format(*block_index)
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            array = stacked_array[block_index]
            if array.ndim == 4:
                array = array.transpose(3, 2, 0, 1)
            state_dict[name] = array
    return state_dict


def copy_weights(model, reference_module, renames):
    """Loads the parameters of `model` into `reference_module`."""
    import torch

    shapes = {name: tensor.shape for name, tensor in reference_module.state_dict().items()}
    arrays = convert_to_state_dict(model, renames)
    tensors = {name: torch.tensor(array.reshape(shapes[name])) for name, array in arrays.items()}
    reference_module.load_state_dict(tensors)


def assert_same_output(model, reference_module, renames, lr):
    """Asserts that both networks compute the same, non-constant output for `lr`."""
    copy_weights(model, reference_module, renames)
    expected = apply_torch_nhwc(reference_module, lr)
    assert expected.std() > 0.01
    np.testing.assert_allclose(model(lr), expected, rtol=0, atol=1e-4)


def assert_same_gradients(model, reference_module, renames, lr):
    """Asserts that every parameter has the same float64 gradient, for a random cotangent."""
    import torch

    copy_weights(model, reference_module.double(), renames)
    sr = reference_module(torch.tensor(lr).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    cotangent = np.random.default_rng(1).normal(size=sr.shape)
    sr.backward(torch.tensor(cotangent))
    expected = {name: param.grad.numpy() for name, param in reference_module.named_parameters()}

    gradient_model = jax.jit(jax.grad(lambda model: (model(lr) * cotangent).sum()))(model)
    gradients = convert_to_state_dict(gradient_model, renames)
    actual = {name: gradients[name].reshape(array.shape) for name, array in expected.items()}
    assert_close(actual, expected, 1e-6)
