"""The PyTorch reference code against the upstream code that it replaces."""

import numpy as np
import pytest

from tests.support.helpers import crop_photo
from tests.support.upstream_networks import apply_torch_nhwc

pytestmark = pytest.mark.usefixtures("torch")


@pytest.mark.parametrize("separable", [False, True])
def test_unsharp_mask_matches_basicsr(separable):
    from basicsr.utils import USMSharp

    from benchmarks.torch_reference.degradation import UnsharpMask

    images = crop_photo(41, 57)[None] / np.float32(255)
    actual = apply_torch_nhwc(UnsharpMask(separable), images)
    np.testing.assert_allclose(actual, apply_torch_nhwc(USMSharp(), images), atol=1e-3)


def test_degradation_strength_matches_real_esrgan():
    from benchmarks.torch_reference.degradation import Degradation, sample_blur_kernels
    from tests.support.real_esrgan import UpstreamDegradation

    hr = crop_photo(128, 128)[None] / np.float32(255)
    upstream = UpstreamDegradation(sharpen=False)
    degradation = Degradation(32, 4, separable=True)

    def degrade_patches(patches):
        lr, _ = degradation(patches, sample_blur_kernels(1))
        return lr

    expected = np.array([upstream(hr) for _ in range(40)])
    actual = np.array([apply_torch_nhwc(degrade_patches, hr) for _ in range(40)])
    assert actual.shape == expected.shape
    clean_lr = hr.reshape(1, 32, 4, 32, 4, 3).mean((2, 4))
    expected_error = np.abs(expected - clean_lr).mean()
    assert np.abs(actual - clean_lr).mean() == pytest.approx(expected_error, rel=0.3)
