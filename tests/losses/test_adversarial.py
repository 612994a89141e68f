"""The GAN losses against the equations of their papers."""

import numpy as np
import pytest
from scipy.special import expit

from jaxsr import UserError, losses


def compute_nll(probabilities):
    """Returns the mean negative log-likelihood."""
    return -np.log(probabilities).mean()


def test_each_kind_matches_its_equation(rng):
    real, fake = rng.normal(0, 2, (2, 3, 5, 7, 1)).astype(np.float32)
    real_probability = expit(real - fake.mean())
    fake_probability = expit(fake - real.mean())
    generator_losses = {
        "ordinary": compute_nll(expit(fake)),
        "relativistic": (compute_nll(fake_probability) + compute_nll(1 - real_probability)) / 2,
        "hinge": -fake.mean(),
        "least_squares": ((fake - 1) ** 2).mean(),
    }
    discriminator_losses = {
        "ordinary": compute_nll(expit(real)) + compute_nll(1 - expit(fake)),
        "relativistic": (compute_nll(real_probability) + compute_nll(1 - fake_probability)) / 2,
        "hinge": (1 - real).clip(0).mean() + (1 + fake).clip(0).mean(),
        "least_squares": ((real - 1) ** 2 + fake**2).mean(),
    }
    for kind, expected in generator_losses.items():
        np.testing.assert_allclose(losses.gan_generator(real, fake, kind), expected, rtol=1e-5)
    for kind, expected in discriminator_losses.items():
        np.testing.assert_allclose(losses.gan_discriminator(real, fake, kind), expected, rtol=1e-5)


def test_large_logits_give_finite_losses():
    real = np.float32([1e4])
    fake = np.float32([-1e4])
    assert losses.gan_generator(real, fake) == 1e4
    assert losses.gan_discriminator(real, fake) == 0


@pytest.mark.parametrize("loss", [losses.gan_generator, losses.gan_discriminator])
def test_unknown_kind_raises(loss):
    with pytest.raises(UserError, match="Did you mean 'relativistic'"):
        loss(np.ones(2), np.ones(2), "relativist")
