"""Training one pre-upsampling network on several scales."""

import numpy as np
import optax

from jaxsr import degrade
from jaxsr.ops import resize
from jaxsr.ops.host_resize import downscale_image
from jaxsr.training import TrainStep
from tests.support.helpers import build_random_model, crop_photo


def test_each_input_is_a_crop_of_the_image_resized_at_one_scale():
    image = crop_photo(96, 96)
    model = build_random_model("VDSR", channels=4, layers=3)
    step = TrainStep(
        model, optax.sgd(1), degradation=degrade.MixedBicubic(), augment=lambda _, pair: pair
    )
    inputs, _ = step.prepare_pair(np.stack([image[12:-13, 12:-13]] * 16), 0)
    matches = []
    for scale in (2, 3, 4):
        resized_image = resize(np.float32(downscale_image(image, scale) / 255), (96, 96))
        expected = resized_image[28:-29, 28:-29]
        matches.append([np.allclose(lr, expected, atol=1e-5) for lr in inputs])
    assert (np.sum(matches, axis=0) == 1).all()  # Each input has exactly one scale.
    assert np.any(matches, axis=1).all()  # Each scale occurs.
    assert step.model(step.init()).scale == 4
