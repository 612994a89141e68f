"""A format that is registered from outside the package, against a real PyTorch module."""

import numpy as np
import pytest

import jaxsr
from jaxsr.weights import IDENTITY, export_torch, verify
from tests.support.upstream_networks import apply_torch_nhwc
from tests.weights.plugin import import_plugin

CONFIG = {"scale": 3, "channels": 5, "blocks": 3, "mlp_layers": 2, "temperature": 1.0}


@pytest.fixture(scope="module")
def plugin():
    with import_plugin() as names:
        yield names


@pytest.fixture
def module(torch, plugin, tmp_path):
    """A PyTorch module with random weights, which is saved as `tmp_path / "in.pth"`."""
    module = plugin.build_torch_module(**CONFIG)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    torch.save({"params_ema": module.state_dict()}, tmp_path / "in.pth")
    return module


def test_load_and_export_match_pytorch(torch, plugin, module, tmp_path, rng):
    model = jaxsr.load(tmp_path / "in.pth")
    lr = rng.random((1, 21, 30, 3), np.float32)
    expected = apply_torch_nhwc(module, lr)
    assert expected.std() > 0.01
    np.testing.assert_allclose(model(lr), expected, rtol=0, atol=1e-4)

    export_torch(model, tmp_path / "out.pth")
    exported = torch.load(tmp_path / "out.pth", weights_only=True)
    torch.testing.assert_close(dict(exported), dict(module.state_dict()), rtol=0, atol=0)


def test_convert_verify_uses_the_reference_module(module, cli):
    output = cli("convert", "in.pth", "out.pth", "--verify").stdout
    assert output.count("They match") == 2
    assert "temperature=1.0" in output


def test_verify_names_the_diverging_linear_layer_or_block(module, tmp_path):
    model = jaxsr.load(tmp_path / "in.pth")
    module.mlp[2].bias.data += 1
    assert verify(model, module).diverges_at == "mlp.2"
    module.layers[1].bias_table.data *= 2
    assert verify(model, module).diverges_at == "layers.1.proj"


def test_verify_detects_a_missing_transpose(plugin, module, cli, monkeypatch):
    key_map = plugin.ChannelAttentionFormat.key_map
    monkeypatch.setitem(key_map, "body.blocks.{i}.output", ("layers.{i}.proj", IDENTITY))
    cli("convert", "in.pth", "out.safetensors", "--verify", error="diverge at layers.0.proj")
