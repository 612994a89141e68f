"""The VGG loss and LPIPS against NumPy implementations, in Python and in `jaxsr eval`."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from jaxsr import UserError, losses, metrics, weights
from tests.support.helpers import crop_photo, save_with_pillow
from tests.support.perceptual_weights import (
    CONV_INDICES_BY_DEPTH,
    create_lpips_head_tensors,
    create_vgg_tensors,
    write_tensors,
)


def compute_vgg_features(images, depth):
    """Returns the output of every convolution for uint8 `images`, as one list per stage."""
    tensors = create_vgg_tensors(depth)
    x = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    stages = []
    for conv_indices in CONV_INDICES_BY_DEPTH[depth]:
        if stages:
            x = sliding_window_view(x, (2, 2), (1, 2))[:, ::2, ::2].max((-2, -1))
        conv_outputs = []
        for index in conv_indices:
            padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
            windows = sliding_window_view(padded, (3, 3), (1, 2))
            x = np.einsum("nhwiyx,oiyx->nhwo", windows, tensors[f"features.{index}.weight"])
            x = x + tensors[f"features.{index}.bias"]
            conv_outputs.append(x)
            x = x.clip(0)
        stages.append(conv_outputs)
    return stages


def compute_normalized_features(images):
    """Returns the last activations of each stage of VGG16, with unit norm over the channels."""
    activations = [stage[-1].clip(0) for stage in compute_vgg_features(images, 16)]
    return [x / (np.linalg.norm(x, axis=-1, keepdims=True) + 1e-10) for x in activations]


def compute_reference_lpips(sr, hr):
    sr_stages = compute_normalized_features(sr)
    hr_stages = compute_normalized_features(hr)
    heads = create_lpips_head_tensors().values()
    total = 0
    for sr_features, hr_features, head in zip(sr_stages, hr_stages, heads, strict=True):
        total += ((sr_features - hr_features) ** 2 @ head.ravel()).mean((1, 2))
    return total


@pytest.fixture(scope="module")
def weight_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("networks")
    return {
        "vgg16": write_tensors(directory / "vgg16", create_vgg_tensors(16)),
        "vgg19": write_tensors(directory / "vgg19", create_vgg_tensors(19)),
        "heads": write_tensors(directory / "heads", create_lpips_head_tensors()),
    }


@pytest.fixture(scope="module")
def sr():
    return np.stack([crop_photo(19, 34, seed) for seed in (1, 3)])


@pytest.fixture(scope="module")
def hr():
    return np.stack([crop_photo(19, 34, seed) for seed in (2, 4)])


def test_vgg_loss_matches_reference(weight_paths, sr, hr):
    network = weights.load_vgg(weight_paths["vgg19"])
    sr_stages = compute_vgg_features(sr, 19)
    hr_stages = compute_vgg_features(hr, 19)
    conv5_4_error = sr_stages[4][3] - hr_stages[4][3]
    assert jax.jit(losses.vgg)(sr, hr, network) == pytest.approx(abs(conv5_4_error).mean(), 1e-4)

    loss = jax.jit(partial(losses.vgg, layers={"conv1_2": 0.1, "relu3_1": 2}, distance="l2"))
    conv1_2_error = sr_stages[0][1] - hr_stages[0][1]
    relu3_1_error = sr_stages[2][0].clip(0) - hr_stages[2][0].clip(0)
    expected = 0.1 * np.mean(conv1_2_error**2) + 2 * np.mean(relu3_1_error**2)
    assert loss(sr, hr, network) == pytest.approx(expected, 1e-4)


def test_lpips_matches_reference_for_rgb_and_grayscale(weight_paths, sr, hr):
    network = weights.load_lpips(weight_paths["vgg16"], weight_paths["heads"])
    expected = compute_reference_lpips(sr, hr)
    np.testing.assert_allclose(metrics.lpips(sr, hr, network), expected, 1e-4)
    assert jax.jit(losses.lpips)(sr, hr, network) == pytest.approx(expected.mean(), 1e-4)

    gray_sr = sr[0, ..., :1]
    gray_hr = hr[0, ..., :1]
    expected = compute_reference_lpips(gray_sr[None].repeat(3, -1), gray_hr[None].repeat(3, -1))
    assert metrics.lpips(gray_sr, gray_hr, network) == pytest.approx(expected[0], 1e-4)
    with pytest.raises(UserError, match="at least 16"):
        metrics.lpips(sr[:, :15], hr[:, :15], network)


def test_lpips_has_a_finite_gradient_where_all_features_are_zero(weight_paths, sr, hr, tmp_path):
    tensors = create_vgg_tensors(16) | {"features.2.bias": [-99, -99]}
    network = weights.load_lpips(write_tensors(tmp_path / "vgg16", tensors), weight_paths["heads"])
    gradient = jax.jit(jax.grad(losses.lpips))(np.float32(sr) / 255, hr, network)
    assert not np.any(gradient)


def test_eval_reports_lpips(cli, weight_paths, sr, hr, tmp_path):
    for index in range(len(sr)):
        save_with_pillow(tmp_path / "sr" / f"{index}.png", sr[index])
        save_with_pillow(tmp_path / "hr" / f"{index}.png", hr[index])
    argv = ["eval", "hr", "--sr", "sr", "--scale", 1]
    assert "lpips" not in cli(*argv, "--json").stdout
    argv += ["--lpips-vgg", weight_paths["vgg16"], "--lpips-heads", weight_paths["heads"]]
    report = json.loads(cli(*argv, "--json").stdout)
    expected = compute_reference_lpips(sr, hr)
    np.testing.assert_allclose([image["lpips"] for image in report["images"]], expected, 1e-4)
    assert report["lpips"] == pytest.approx(expected.mean(), 1e-4)
    assert f"{report['lpips']:.4f} LPIPS" in cli(*argv).stdout.splitlines()[-1]
