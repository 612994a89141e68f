"""Loss values and gradients against BasicSR and the `lpips` package."""

from functools import partial

import jax
import numpy as np
import pytest
import safetensors

from jaxsr import losses, metrics, weights
from tests.support.helpers import assert_close, crop_photo
from tests.support.upstream_networks import to_torch_nchw

REAL_ESRGAN_LAYERS = {"conv1_2": 0.1, "conv2_2": 0.1, "conv3_4": 1, "conv4_4": 1, "conv5_4": 1}


@pytest.fixture
def image_pair(rng):
    """A batch `(sr, hr)`, where `sr` is `hr` with noise."""
    hr = np.stack([crop_photo(37, 50, seed) for seed in (1, 2)]) / np.float32(255)
    return hr + rng.normal(0, 0.05, hr.shape).astype(np.float32), hr


@pytest.fixture(scope="module")
def vgg16_path():
    hub = pytest.importorskip("huggingface_hub")
    return hub.hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")


@pytest.fixture
def vgg16_state_dict(vgg16_path):
    with safetensors.safe_open(vgg16_path, "torch") as file:
        return {key: file.get_tensor(key) for key in file.offset_keys() if "features" in key}


def assert_same_loss(loss, reference_loss, image_pair, **networks):
    """Asserts that two functions of `(sr, hr)` have the same value and gradient in `sr`."""
    sr, hr = map(to_torch_nchw, image_pair)
    expected = reference_loss(sr.requires_grad_(), hr)
    expected.backward()
    actual, gradient = jax.jit(jax.value_and_grad(loss))(*image_pair, **networks)
    assert_close(actual, expected.item(), 1e-5)
    # An L1 distance or a ReLU within rounding error of zero may flip a few gradients.
    error = gradient - sr.grad.permute(0, 2, 3, 1).numpy()
    assert np.median(np.abs(error)) < 1e-4 * sr.grad.abs().median().item()
    assert np.linalg.norm(error) < 1e-2 * sr.grad.norm().item()


def build_torchvision_vgg(depth):
    """Returns torchvision's VGG without its classifier, which takes seconds to initialize."""
    from torch import nn
    from torchvision.models import vgg

    config = vgg.cfgs[{16: "D", 19: "E"}[depth]]
    return nn.ModuleDict({"features": vgg.make_layers(config)})


def build_basicsr_perceptual_loss(monkeypatch, depth, state_dict, **options):
    from basicsr.archs import vgg_arch
    from basicsr.losses.basic_loss import PerceptualLoss

    network = build_torchvision_vgg(depth)
    network.load_state_dict(state_dict)
    monkeypatch.setattr(vgg_arch.vgg, f"vgg{depth}", lambda pretrained: network)
    loss = PerceptualLoss(vgg_type=f"vgg{depth}", **options)
    return lambda sr, hr: loss(sr, hr)[0]


def test_pixel_losses_match_basicsr(image_pair):
    from basicsr.losses.basic_loss import CharbonnierLoss, L1Loss, MSELoss, WeightedTVLoss

    assert_same_loss(losses.l1, L1Loss(), image_pair)
    assert_same_loss(losses.l2, MSELoss(), image_pair)
    assert_same_loss(partial(losses.charbonnier, epsilon=1e-6), CharbonnierLoss(), image_pair)
    assert_same_loss(losses.total_variation, lambda sr, _: WeightedTVLoss()(sr), image_pair)


def test_psnr_and_ssim_losses_match_basicsr(image_pair):
    from basicsr.metrics.psnr_ssim import calculate_psnr_pt, calculate_ssim_pt

    assert_same_loss(losses.psnr, lambda *pair: -calculate_psnr_pt(*pair, 0).mean(), image_pair)
    assert_same_loss(losses.ssim, lambda *pair: 1 - calculate_ssim_pt(*pair, 0).mean(), image_pair)


def test_random_vgg19_loss_matches_basicsr(image_pair, torch, monkeypatch, tmp_path):
    state_dict = build_torchvision_vgg(19).state_dict()
    for tensor in state_dict.values():
        if tensor.ndim == 4:
            tensor *= 2.5  # Otherwise the activations vanish with depth.
    torch.save(state_dict | {"classifier.0.bias": torch.ones(3)}, tmp_path / "vgg19.pth")
    reference_loss = build_basicsr_perceptual_loss(
        monkeypatch, 19, state_dict, layer_weights=REAL_ESRGAN_LAYERS
    )
    loss = partial(losses.vgg, layers=REAL_ESRGAN_LAYERS)
    network = weights.load_vgg(tmp_path / "vgg19.pth")
    assert_same_loss(loss, reference_loss, image_pair, network=network)


def test_trained_vgg16_loss_matches_basicsr(image_pair, monkeypatch, vgg16_state_dict, vgg16_path):
    layers = {"relu2_2": 0.5, "conv5_3": 1}
    reference_loss = build_basicsr_perceptual_loss(
        monkeypatch, 16, vgg16_state_dict, layer_weights=layers, criterion="l2"
    )
    loss = partial(losses.vgg, layers=layers, distance="l2")
    assert_same_loss(loss, reference_loss, image_pair, network=weights.load_vgg(vgg16_path))


def test_lpips_matches_lpips_package(
    image_pair, monkeypatch, vgg16_state_dict, vgg16_path, public_data
):
    from lpips import LPIPS, pretrained_networks

    vgg = build_torchvision_vgg(16)
    vgg.load_state_dict(vgg16_state_dict)
    monkeypatch.setattr(pretrained_networks.tv, "vgg16", lambda pretrained: vgg)
    reference_lpips = partial(LPIPS(net="vgg", pnet_rand=True, verbose=False), normalize=True)
    network = weights.load_lpips(vgg16_path, public_data / "checkpoints" / "lpips_vgg_heads.pth")
    assert_same_loss(
        losses.lpips, lambda sr, hr: reference_lpips(sr, hr).mean(), image_pair, network=network
    )
    expected_distances = reference_lpips(*map(to_torch_nchw, image_pair)).detach().flatten()
    assert_close(metrics.lpips(*image_pair, network), expected_distances.numpy(), 1e-5)
