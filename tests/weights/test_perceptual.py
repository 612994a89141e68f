"""Reading VGG and LPIPS files. tests/losses checks what the loaded networks compute."""

import hashlib

import numpy as np
import pytest

from jaxsr import UserError
from jaxsr.weights import load_lpips, load_vgg, perceptual
from tests.support.perceptual_weights import create_lpips_head_tensors, create_vgg_tensors


def test_wrong_files_raise(save_tensors, tmp_path):
    vgg16 = save_tensors(create_vgg_tensors(16), "vgg16.pth")
    vgg19 = save_tensors(create_vgg_tensors(19), "vgg19.pth")
    heads = save_tensors(create_lpips_head_tensors(), "heads.pth")
    wrong_shape = save_tensors(create_vgg_tensors(19) | {"features.5.bias": np.ones(3)})
    with pytest.raises(UserError, match="no model at"):
        load_vgg(tmp_path / "missing.pth")
    with pytest.raises(UserError, match="not a VGG16 or VGG19"):
        load_vgg(heads)
    with pytest.raises(UserError, match="five linear heads"):
        load_lpips(vgg16, vgg16)
    with pytest.raises(UserError, match="is a VGG19"):
        load_lpips(vgg19, heads)
    with pytest.raises(UserError, match=r"Wrong shape: features\.5\.bias"):
        load_vgg(wrong_shape)


def test_pinned_hash_is_that_of_the_published_heads(public_data):
    content = (public_data / "checkpoints" / "lpips_vgg_heads.pth").read_bytes()
    assert perceptual.LPIPS_HEADS_URL.endswith(f"#sha256={hashlib.sha256(content).hexdigest()}")
