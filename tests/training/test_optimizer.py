"""The learning rate schedule and the optimizer that a config describes."""

import numpy as np
import pytest

from jaxsr.config import load_config
from jaxsr.training.optimizer import build_optimizer, build_schedule


@pytest.mark.parametrize(
    ("schedule_settings", "expected_rates"),
    [
        ({"warmup_steps": 3}, [1, 2, 3, 4, 4, 4, 4, 4]),
        ({"halve_at": [2, 5]}, [4, 4, 2, 2, 2, 1, 1, 1]),
        ({"cosine_cycles": 2, "final_learning_rate": 2}, [4, 3 + 0.5**0.5, 3, 3 - 0.5**0.5] * 2),
    ],
)
def test_the_schedule_gives_the_expected_learning_rates(schedule_settings, expected_rates):
    config = load_config({"steps": 8, "optimizer.learning_rate": 4, "schedule": schedule_settings})
    schedule = build_schedule(config)
    np.testing.assert_allclose([schedule(step) for step in range(8)], expected_rates, rtol=1e-6)


def test_muon_updates_each_kernel_with_its_orthogonalized_gradient(rng):
    config = load_config({"optimizer": {"name": "muon", "learning_rate": 0.5}})
    gradients = {"kernel": rng.normal(size=(2, 3, 3, 5, 7)), "bias": rng.normal(size=(2, 7))}
    gradients["kernel"] *= np.geomspace(1, 20, 7)
    optimizer = build_optimizer(config)
    updates, _ = optimizer.update(gradients, optimizer.init(gradients), gradients)
    np.testing.assert_array_equal(np.sign(updates["bias"]), -np.sign(gradients["bias"]))
    update_scale = 0.5 * 0.2 * 45**0.5  # The learning rate, the target RMS and the row count.
    for gradient, update in zip(gradients["kernel"], np.asarray(updates["kernel"]), strict=True):
        u, _, vt = np.linalg.svd(gradient.reshape(45, 7), full_matrices=False)
        singular_values = -u.T @ update.reshape(45, 7) @ vt.T / update_scale
        # Five Newton-Schulz iterations bring the singular values only close to 1.
        np.testing.assert_allclose(singular_values, np.eye(7), atol=0.35)
