import gc
from dataclasses import dataclass

import jax
import numpy as np
import pytest

from jaxsr import degrade
from jaxsr.ops import from_float, to_float
from tests.support.helpers import crop_photo

KEY = jax.random.key(0)


@dataclass
class Gain:
    """A mutable, unhashable degradation."""

    gain: float
    scale = 1

    def __call__(self, key, hr):
        return hr * self.gain, hr


def count_executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.parametrize("degradation", [Gain(0.5), degrade.Pipeline(1, [])])
def test_executable_count_is_bounded_for_many_sizes(degradation):
    def degrade_widths(widths):
        for width in widths:
            degrade.degrade_image(degradation, KEY, np.zeros((3, width, 3), np.uint8))

    degrade_widths(range(1, 14))
    executable_count = count_executables()
    degrade_widths(range(14, 20))
    assert count_executables() <= executable_count


def test_repeated_size_is_traced_once():
    traced_shapes = []

    @dataclass(frozen=True)
    class Identity:
        scale = 1

        def __call__(self, key, hr):
            traced_shapes.append(hr.shape)
            return hr, hr

    for width in (5, 6, 5, 6):
        degrade.degrade_image(Identity(), KEY, crop_photo(3, width))
    assert traced_shapes == [(1, 3, 5, 3), (1, 3, 6, 3)]


def test_changed_attribute_takes_effect():
    degradation = Gain(1.0)
    image = crop_photo(5, 7)
    np.testing.assert_array_equal(degrade.degrade_image(degradation, KEY, image), image)
    degradation.gain = 0.0
    assert not degrade.degrade_image(degradation, KEY, image).any()


@pytest.mark.optimized
def test_result_equals_eager_call_bit_for_bit():
    degradation = degrade.MixedBicubic((2,))  # Many of its outputs are rounding ties.
    image = crop_photo(301, 333)  # More values than one conversion chunk.
    lr, _ = degradation(KEY, to_float(image[None]))
    expected = from_float(lr, np.uint8)[0]
    np.testing.assert_array_equal(degrade.degrade_image(degradation, KEY, image), expected)
