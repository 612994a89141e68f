"""EDSR against a NumPy implementation of its paper."""

import numpy as np
import pytest
from flax import nnx

from jaxsr import UserError
from jaxsr.models import EDSR
from tests.support import reference
from tests.support.helpers import assert_close, build_random_model
from tests.support.reference import apply_conv_layer


@pytest.mark.parametrize(
    ("scale", "size"), [(2, (13, 17)), (3, (1, 1)), (4, (15, 12)), (8, (2, 5))]
)
def test_output_matches_reference(scale, size, rng):
    model = build_random_model("EDSR", scale=scale, channels=32, blocks=2, residual_scale=0.3)
    lr = rng.random((2, *size, 3), np.float32)
    mean = np.array([0.4488, 0.4371, 0.4040])
    head_output = apply_conv_layer(model.head, (lr - mean) * 255)
    x = head_output
    for index in range(2):
        block = model.body[index]
        x = x + 0.3 * apply_conv_layer(block.conv2, apply_conv_layer(block.conv1, x).clip(0))
    x = head_output + apply_conv_layer(model.after_body, x)
    stage_factor = 3 if scale == 3 else 2
    for stage in model.tail.stages:
        x = reference.pixel_shuffle(apply_conv_layer(stage.conv, x), stage_factor)
    assert_close(model(lr), apply_conv_layer(model.tail.output, x) / 255 + mean, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"scale": 5}, "one of"), ({"blocks": 0}, "blocks"), ({"channels": "wide"}, "channels")],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(UserError, match=message):
        nnx.eval_shape(lambda: EDSR(**arguments, rngs=nnx.Rngs(0)))
