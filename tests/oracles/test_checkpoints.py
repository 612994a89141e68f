"""jaxsr loads the files that PyTorch code saves, and PyTorch code loads jaxsr's exports."""

import json
import re

import numpy as np
import pytest

import jaxsr
from jaxsr.weights import CONV2D, export_torch, read_tensors, upstream_module, verify
from jaxsr.weights.formats import edsr
from tests.support.helpers import assert_close, build_random_model, load_with_pillow
from tests.support.upstream_networks import BUILDERS, apply_torch_nhwc, build_random_module
from tests.weights.upstream_settings import get_upstream_settings


def assert_same_output(model, module, rng, size=(8, 12)):
    lr = rng.random((2, *size, model.image_channels), np.float32)
    expected = apply_torch_nhwc(module, lr)
    assert expected.std() > 0.01
    np.testing.assert_allclose(model(lr), expected, rtol=0, atol=1e-4)


def format_options(settings):
    return [
        f"--layout={value}" if name == "layout" else f"--set={name}={json.dumps(value)}"
        for name, value in settings.items()
    ]


@pytest.fixture
def load(torch, tmp_path):
    def save_and_load(saved, **options):
        torch.save(saved, tmp_path / "saved.pth")
        return jaxsr.load(tmp_path / "saved.pth", **options)

    return save_and_load


@pytest.mark.parametrize(("seed", "builder_name"), list(enumerate(BUILDERS, 2)))
def test_random_sizes_load_and_export_strictly(torch, load, tmp_path, rng, builder_name, seed):
    module = build_random_module(builder_name, seed)
    model = load(module if seed % 2 else module.state_dict(), **get_upstream_settings(builder_name))
    assert_same_output(
        model, module, rng, (8, 12) if builder_name == "basicsr_rrdbnet" else (7, 10)
    )
    if builder_name == "spandrel_rcan":  # Without mean shifts, which the original always has.
        return
    layout = "old-esrgan" if builder_name == "spandrel_rrdbnet" else "original"
    export_torch(
        model, tmp_path / "out.pth", None if builder_name.startswith("basicsr") else layout
    )
    saved = torch.load(tmp_path / "out.pth", weights_only=True)
    expected = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    module.load_state_dict(saved.get("params", saved), strict=True)
    torch.testing.assert_close(dict(module.state_dict()), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "layout", "arguments"),
    [
        ("RRDBNet", None, {"scale": 2, "channels": 4, "blocks": 1}),
        ("RRDBNet", "esrgan", {"scale": 8, "channels": 4, "blocks": 2}),
        ("RCAN", "original", {"scale": 3, "channels": 16, "groups": 2, "blocks": 1}),
        ("SRVGGNetCompact", None, {"scale": 3, "channels": 4, "blocks": 2}),
        ("NAFNet", None, {"channels": 4, "encoders": (1,), "middle": 2, "decoders": (2,)}),
    ],
)
def test_spandrel_detects_an_export(tmp_path, rng, name, layout, arguments):
    import spandrel

    model = build_random_model(name, **arguments)
    export_torch(model, tmp_path / "out.pth", layout)
    module = spandrel.ModelLoader().load_from_file(tmp_path / "out.pth").model
    assert_same_output(model, module, rng, (7, 10))


def test_trained_mean_shifts_are_folded_exactly(torch, load, rng):
    module = build_random_module("torchsr_edsr", 4)
    for param in (*module.sub_mean.parameters(), *module.add_mean.parameters()):
        param.data += 0.1 * torch.randn_like(param)
    model = load(module.state_dict(), **get_upstream_settings("torchsr_edsr"))
    assert_same_output(model, module, rng)


def test_super_image_rcan_applies_mean_shifts_to_unit_range_inputs(load, rng):
    module = build_random_module("torchsr_rcan", 4)
    model = load(module.state_dict(), layout="super-image", residual_scale=1, activation="relu")
    lr = rng.random((1, 7, 10, 3), np.float32)
    assert_close(
        model(lr), 255 * apply_torch_nhwc(module, lr / 255), 1e-4
    )  # Its values are in the hundreds.


def test_error_names_the_unsupported_network(load):
    from basicsr.archs import discriminator_arch, srresnet_arch, swinir_arch
    from spandrel.architectures import ESRGAN, RCAN
    from torchsr.models import vdsr

    unsupported_modules = {
        "SwinIR": swinir_arch.SwinIR(8, embed_dim=6, depths=[1], num_heads=[1], window_size=4),
        "ESRGAN+": ESRGAN.ESRGAN(num_filters=4, num_blocks=1, plus=True),
        "unshuffles": RCAN.RCAN(scale=2, n_resgroups=1, n_resblocks=1, unshuffle_mod=True),
        "MSRResNet": srresnet_arch.MSRResNet(num_feat=4, num_block=1),
        "torchSR's VDSR": vdsr(2),
        "U-Net discriminator": discriminator_arch.UNetDiscriminatorSN(3, 4),
        "VGG-style discriminator": discriminator_arch.VGGStyleDiscriminator(3, 4),
    }
    for name, module in unsupported_modules.items():
        with pytest.raises(jaxsr.UserError, match=re.escape(name)):
            load({"params": module.state_dict()})


def test_verify_names_the_first_block_that_diverges(load):
    from torchsr.models.edsr import EDSR

    module = EDSR(3, 4, 2, 1.0).train()
    model = load(module.state_dict(), layout="original", residual_scale=1)
    assert verify(model, module).ok
    assert module.training
    module.tail[1].bias.data += 1
    assert verify(model, module).diverges_at == "tail.1"
    module.body[2].body[0].weight.data *= 2
    assert verify(model, module).diverges_at == "body.2.body.0"
    module.body[1].res_scale = 0.1
    result = verify(model, module)
    assert not result.ok
    assert "first diverge at body.1." in str(result)
    assert result.diverges_at == "body.1"


@pytest.mark.parametrize("builder_name", ["basicsr_edsr", "spandrel_nafnet", "torchsr_rcan"])
def test_convert_verify(torch, cli, builder_name):
    torch.save(build_random_module(builder_name, 2).state_dict(), "in.pth")
    options = format_options(get_upstream_settings(builder_name))
    assert "They match" in cli("convert", "in.pth", "a.safetensors", "--verify", *options).stdout
    assert "They match" in cli("convert", "a.safetensors", "b.pth", "--verify").stdout


@pytest.mark.parametrize("target", ["out.safetensors", "out.pth"])
def test_verify_detects_an_error_in_the_key_map(torch, cli, monkeypatch, target):
    torch.save(build_random_module("basicsr_edsr", 2).state_dict(), "in.pth")
    key_map = edsr.BasicSRFormat.key_map
    monkeypatch.setitem(key_map, "body.blocks.{i}.conv1", ("body.{i}.conv2", CONV2D))
    monkeypatch.setitem(key_map, "body.blocks.{i}.conv2", ("body.{i}.conv1", CONV2D))
    options = format_options(get_upstream_settings("basicsr_edsr"))
    cli("convert", "in.pth", target, "--verify", *options, error="do NOT match")


def test_verify_names_the_settings_that_it_cannot_confirm(torch, cli):
    torch.save(build_random_module("basicsr_edsr", 2).state_dict(), "in.pth")
    options = format_options(get_upstream_settings("basicsr_edsr") | {"residual_scale": 0.5})
    output = cli("convert", "in.pth", "a.safetensors", "--verify", *options).stdout
    assert re.search(r"Unverified.*residual_scale=0.5 pixel_range=255.*activation=relu", output)


def test_reference_modules_equal_upstream_code(torch, load, tmp_path, rng):
    from basicsr.archs import edsr_arch, rcan_arch
    from spandrel.architectures.RCAN import RCAN
    from torchsr.models.edsr import EDSR

    basicsr = get_upstream_settings("basicsr_edsr") | {"residual_scale": 0.3}
    original = get_upstream_settings("torchsr_edsr")
    four_channels = RCAN(scale=2, n_resgroups=2, n_resblocks=2, n_feats=16, n_colors=4, norm=False)
    leaky = EDSR(2, 4, 1, 0.3)
    leaky.tail = torch.nn.Sequential(leaky.tail[1])
    for block in leaky.body[:-1]:
        block.body[1] = torch.nn.LeakyReLU(0.2)
    cases = [
        (edsr_arch.EDSR(3, 3, 4, 2, 4, res_scale=0.3), basicsr),
        (rcan_arch.RCAN(3, 3, 4, 2, 2, 2, 3, res_scale=0.3), basicsr),
        (four_channels, get_upstream_settings("spandrel_rcan")),
        (leaky, original | {"residual_scale": 0.3, "activation": "leaky_relu"}),
    ]
    for module, settings in cases:
        model = load(module.state_dict(), **settings)
        reference = upstream_module(model, read_tensors(tmp_path / "saved.pth"))
        lr = rng.random((2, 7, 10, model.image_channels), np.float32)
        assert_close(apply_torch_nhwc(reference, lr), apply_torch_nhwc(module, lr), 1e-5)
        if model.scale == 1 or model.image_channels == 4:  # Other tests cover the usual networks.
            assert_close(model(lr), apply_torch_nhwc(module, lr), 1e-4)


def test_convert_verify_writes_nothing_on_a_mismatch(torch, cli, tmp_path):
    torch.save(build_random_module("spandrel_nafnet", 2).state_dict(), "in.pth")
    wrong_option = ("--set", "norm=instance")
    cli(
        "convert",
        "in.pth",
        "a.safetensors",
        "--verify",
        *wrong_option,
        error="at encoders.0.0.conv1",
    )
    assert not (tmp_path / "a.safetensors").exists()


@pytest.mark.parametrize("name", ["vdsr.pth", "srcnn_x2.pth"])
def test_convert_verify_on_real_files(public_data, cli, name):
    result = cli("convert", public_data / "checkpoints" / name, "a.safetensors", "--verify")
    assert "They match" in result.stdout


@pytest.mark.parametrize(
    "file_name", ["00003.png", "0014.jpg", "0030.jpg", "ADE_val_00000114.jpg", "OST_009.png"]
)
def test_real_esrgan_matches_spandrel_on_photos(public_data, file_name):
    import spandrel

    path = public_data / "checkpoints" / "realesr-animevideov3.pth"
    pixels = load_with_pillow(public_data / "real_world" / file_name)
    module = spandrel.ModelLoader().load_from_file(path).model
    expected = (
        apply_torch_nhwc(module, pixels[None] / np.float32(255))[0].clip(0, 1) * 255
    ).round()
    assert np.abs(jaxsr.upscale(jaxsr.load(path), pixels) - expected).max() <= 1
