import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from skimage.metrics import peak_signal_noise_ratio

import jaxsr
from jaxsr.ops.host_resize import downscale_image
from tests.support.helpers import crop_photo, save_with_pillow

HR = crop_photo(34, 38)


def enlarge_nearest(lr):
    return lr.repeat(2, 1).repeat(2, 2)


def compute_nearest_psnr(gain=1):
    sr = gain * enlarge_nearest(downscale_image(HR, 2)[None])[0]
    return peak_signal_noise_ratio(HR[2:-2, 2:-2], sr[2:-2, 2:-2])


@pytest.fixture
def hr_path(tmp_path):
    return save_with_pillow(tmp_path / "a.png", HR)


def test_a_list_of_files_is_scored(hr_path):
    other_path = save_with_pillow(hr_path.parent / "sub/a.png", crop_photo(34, 38, seed=1))
    model = jaxsr.models.Bicubic(2)
    report = jaxsr.evaluate([str(hr_path), other_path], model)
    expected = jaxsr.evaluate(hr_path.parent, model)
    assert list(report.images.values()) == list(expected.images.values())


def test_a_function_is_scored_with_its_current_closure(hr_path):
    gains = []

    def upscale(lr):
        return gains[-1] * enlarge_nearest(lr)

    for gain in (1, 0):
        gains.append(gain)
        actual = jaxsr.evaluate(hr_path, upscale, protocol="rgb").psnr
        assert actual == pytest.approx(compute_nearest_psnr(gain))


@pytest.mark.parametrize("factors", [(4,), [4]], ids=["hashable", "unhashable"])
def test_a_declared_size_multiple_is_padded(hr_path, factors):
    class CellModel(nnx.Module):
        scale = 2
        size_multiple = 4

        def __init__(self):
            self.factors = factors

        def __call__(self, x):
            cells = jaxsr.ops.pixel_unshuffle(x, self.factors[0])
            return enlarge_nearest(jaxsr.ops.pixel_shuffle(cells, self.factors[0]))

    actual = jaxsr.evaluate(hr_path, CellModel(), protocol="rgb").psnr
    assert actual == pytest.approx(compute_nearest_psnr())


def test_a_four_channel_network_is_scored_on_rgba(tmp_path):
    class RGBAModel(nnx.Module):
        scale = 2
        image_channels = 4

        def __call__(self, x):
            return enlarge_nearest(x * x[..., 3:])

    path = save_with_pillow(tmp_path / "a.png", np.dstack([HR, np.zeros_like(HR[..., 0])]))
    actual = jaxsr.evaluate(path, RGBAModel(), protocol="rgb").psnr
    assert actual == pytest.approx(compute_nearest_psnr(gain=0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hr": [HR]}, "holds a ndarray"),
        ({"hr": []}, "empty list"),
        ({"hr": ["Set5", "Set14"]}, "once for each dataset"),
        ({"lr": ["a.png"]}, "`lr` must be a path"),
        ({"model": [jaxsr.models.Bicubic(2)]}, "not a list"),
        ({"model": jaxsr.models.RCAN}, "Pass an instance"),
        ({"model": nnx.Module()}, "has no `scale`"),
        ({"model": np.asarray}, "under jax.jit"),
        ({"model": lambda lr: jax.image.resize(lr, (1, 7, 7, 3), "nearest")}, "integer factor"),
        ({"model": jnp.negative, "scale": 2}, "x1, not x2"),
    ],
)
def test_invalid_arguments_are_named(hr_path, arguments, message):
    with pytest.raises(jaxsr.UserError, match=message):
        jaxsr.evaluate(**{"hr": hr_path, "model": jaxsr.models.Bicubic(2)} | arguments)
