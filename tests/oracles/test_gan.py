"""The discriminators, the GAN losses and whole GAN steps against BasicSR and Real-ESRGAN."""

from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jaxsr import losses, weights
from jaxsr.training import TrainStep
from tests.support.helpers import assert_close, build_random_model, crop_photo
from tests.support.upstream_networks import apply_torch_nhwc, to_torch_nchw

LEARNING_RATE = 0.1
L1_WEIGHT = 0.01
GAN_WEIGHT = 0.5


def build_reference_discriminator(architecture, image_size, image_channels=3):
    """Returns BasicSR's "unet" or "vgg" discriminator, with random BatchNorm variables."""
    from basicsr.archs.discriminator_arch import UNetDiscriminatorSN, VGGStyleDiscriminator

    if architecture == "unet":
        return UNetDiscriminatorSN(image_channels, 4)
    module = VGGStyleDiscriminator(image_channels, 4, image_size)
    for name, tensor in module.state_dict().items():
        if name.startswith("bn") and tensor.ndim:
            tensor.uniform_(0.5, 1.5)
            if name.endswith(("bias", "mean")):
                tensor.sub_(1)
    return module


def convert_discriminator(module, directory):
    """Saves a PyTorch discriminator as BasicSR does, and loads the file with jaxsr."""
    import torch

    torch.save({"params": module.state_dict()}, directory / "net_d.pth")
    return weights.load_discriminator(directory / "net_d.pth")


@pytest.mark.parametrize(
    ("architecture", "shape"),
    [("unet", (2, 24, 40, 3)), ("vgg", (3, 128, 128, 3)), ("vgg", (2, 256, 256, 1))],
)
def test_discriminator_logits_and_statistics_match_basicsr(architecture, shape, rng, tmp_path):
    from safetensors.torch import load_file

    _, size, _, channels = shape
    reference = build_reference_discriminator(architecture, size, channels)
    discriminator = convert_discriminator(reference, tmp_path)
    images = rng.random(shape, np.float32)
    compute_logits = nnx.jit(lambda network, images: network(images))

    discriminator.train()
    reference.train()
    for _ in range(2):
        assert_close(
            compute_logits(discriminator, images), apply_torch_nhwc(reference, images), 1e-4
        )

    discriminator.eval()
    reference.eval()
    expected = apply_torch_nhwc(reference, images)
    # PyTorch's running variance is unbiased and Flax's is not. Training never reads it.
    tolerance = 1e-2 if architecture == "vgg" else 1e-4
    assert_close(compute_logits(discriminator, images), expected, tolerance)
    assert_close(compute_logits(convert_discriminator(reference, tmp_path), images), expected, 1e-4)

    weights.save_discriminator(discriminator, tmp_path / "exported")
    exported = build_reference_discriminator(architecture, size, channels).eval()
    exported.load_state_dict(load_file(tmp_path / "exported"))
    assert_close(apply_torch_nhwc(exported, images), compute_logits(discriminator, images), 1e-4)


@pytest.mark.parametrize(
    ("loss_type", "basicsr_type"),
    [("ordinary", "vanilla"), ("hinge", "hinge"), ("least_squares", "lsgan")],
)
def test_gan_losses_match_basicsr(loss_type, basicsr_type, torch, rng):
    from basicsr.losses.gan_loss import GANLoss

    logits = rng.normal(0, 2, (2, 3, 5, 7, 1)).astype(np.float32)
    real_logits, fake_logits = torch.tensor(logits)
    reference_loss = GANLoss(basicsr_type)
    generator_loss = reference_loss(fake_logits, True)
    assert_close(losses.gan_generator(*logits, loss_type), generator_loss.item(), 1e-5)
    discriminator_loss = reference_loss(real_logits, True, is_disc=True)
    discriminator_loss += reference_loss(fake_logits, False, is_disc=True)
    assert_close(losses.gan_discriminator(*logits, loss_type), discriminator_loss.item(), 1e-5)


def run_reference_step(recipe, generator, discriminator, lr, hr):
    """Runs the recipe's `optimize_parameters` on a stub of its model class. Returns its log."""
    import torch
    from basicsr.losses.basic_loss import L1Loss
    from basicsr.losses.gan_loss import GANLoss
    from basicsr.models.esrgan_model import ESRGANModel
    from basicsr.utils import USMSharp
    from realesrgan.models.realesrgan_model import RealESRGANModel

    trainer = SimpleNamespace(
        net_g=generator.double(),
        net_d=discriminator.double(),
        optimizer_g=torch.optim.SGD(generator.parameters(), LEARNING_RATE),
        optimizer_d=torch.optim.SGD(discriminator.parameters(), LEARNING_RATE),
        lq=to_torch_nchw(lr).double(),
        gt=to_torch_nchw(hr).double(),
        gt_usm=USMSharp()(to_torch_nchw(hr)).double(),
        opt={"l1_gt_usm": True, "percep_gt_usm": True, "gan_gt_usm": False},
        cri_pix=L1Loss(L1_WEIGHT),
        cri_perceptual=None,
        cri_gan=GANLoss("vanilla", loss_weight=GAN_WEIGHT),
        net_d_iters=1,
        net_d_init_iters=0,
        ema_decay=0,
        reduce_loss_dict=lambda log: {name: value.item() for name, value in log.items()},
    )
    model_class = {"esrgan": ESRGANModel, "real_esrgan": RealESRGANModel}[recipe]
    model_class.optimize_parameters(trainer, 1)
    return trainer.log_dict


def set_exact_singular_vectors(module):
    """Makes spectral normalization independent of the number of power iterations."""
    import torch

    state_dict = module.state_dict()
    for name, weight in state_dict.items():
        if name.endswith("_orig"):
            prefix = name.removesuffix("_orig")
            u, _, v = torch.linalg.svd(weight.flatten(1), full_matrices=False)
            state_dict[f"{prefix}_u"].copy_(u[:, 0])
            state_dict[f"{prefix}_v"].copy_(v[0])


def assert_same_update(initial, actual, expected):
    """Asserts that the pytrees `actual` and `expected` differ from `initial` by the same update."""

    def flatten_update(final):
        leaves = zip(jax.tree.leaves(initial), jax.tree.leaves(final), strict=True)
        return np.concatenate([np.ravel(np.asarray(after) - before) for before, after in leaves])

    assert_close(flatten_update(actual), flatten_update(expected), 1e-3)


@pytest.mark.parametrize(
    ("recipe", "architecture", "size", "loss"),
    [
        (
            "esrgan",
            "vgg",
            128,
            {"l1": L1_WEIGHT, "gan": {"weight": GAN_WEIGHT, "kind": "relativistic"}},
        ),
        (
            "real_esrgan",
            "unet",
            32,
            {"l1": {"weight": L1_WEIGHT, "sharpen": True}, "gan": GAN_WEIGHT},
        ),
    ],
)
def test_gan_step_matches_published_recipe(recipe, architecture, size, loss, torch, tmp_path):
    from basicsr.archs.edsr_arch import EDSR

    model = build_random_model("EDSR", scale=2, channels=4, blocks=1, pixel_range=1)
    initial_weights = weights.to_state_dict(model, "BasicSR")
    reference_generator = EDSR(3, 3, num_feat=4, num_block=1, upscale=2, img_range=1)
    reference_generator.load_state_dict(
        {name: torch.tensor(array) for name, array in initial_weights.items()}
    )
    reference_discriminator = build_reference_discriminator(architecture, size)
    set_exact_singular_vectors(reference_discriminator)
    discriminator = convert_discriminator(reference_discriminator, tmp_path)
    hr = np.stack([crop_photo(size, size, seed) for seed in range(4)]) / np.float32(255)
    lr = hr[:, ::2, ::2]

    step = TrainStep(
        model,
        optax.sgd(LEARNING_RATE),
        loss=loss,
        discriminator=discriminator,
        augment=lambda key, pair: pair,
        devices=jax.devices()[:2],
    )
    with jax.numpy_dtype_promotion("standard"):
        state, metrics = step(step.init(), (lr, hr))
    log = run_reference_step(recipe, reference_generator, reference_discriminator, lr, hr)

    expected_metrics = {
        "l1": log["l_g_pix"] / L1_WEIGHT,
        "gan": log["l_g_gan"] / GAN_WEIGHT,
        "discriminator": log["l_d_real"] + log["l_d_fake"],
        "real_logit": log["out_d_real"],
        "fake_logit": log["out_d_fake"],
    }
    assert_close({name: metrics[name] for name in expected_metrics}, expected_metrics, 1e-4)

    actual_weights = weights.to_state_dict(step.model(state, ema=False), "BasicSR")
    reference_weights = reference_generator.state_dict()
    expected_weights = {name: reference_weights[name].numpy() for name in initial_weights}
    assert_same_update(initial_weights, actual_weights, expected_weights)

    initial_params = nnx.state(discriminator, nnx.Param)
    expected_params = nnx.state(convert_discriminator(reference_discriminator, tmp_path), nnx.Param)
    assert_same_update(initial_params, state.discriminator.params, expected_params)
