"""Outputs and gradients against BasicSR and spandrel."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxsr.models.registry import resolve_model_config
from jaxsr.models.residual_net import DIV2K_MEAN
from tests.oracles.parity import assert_same_gradients, assert_same_output
from tests.support.helpers import build_random_model

HEAD_AND_TAIL_RENAMES = [
    (r"^head", "conv_first"),
    (r"^after_body", "conv_after_body"),
    (r"^tail.stages.(\d).conv", lambda match: f"upsample.{2 * int(match[1])}"),
    (r"^tail.output", "conv_last"),
]
DENSE_BLOCK_RENAMES = [
    (r"layers.(\d).conv", lambda match: f"conv{int(match[1]) + 1}"),
    (r"(\d).output", r"\1.conv5"),
]


def build_reference_edsr(config):
    from basicsr.archs.edsr_arch import EDSR

    module = EDSR(3, 3, config.channels, config.blocks, config.scale, config.residual_scale)
    return module, HEAD_AND_TAIL_RENAMES


def build_reference_rcan(config):
    from basicsr.archs.rcan_arch import RCAN

    block_layer_names = {
        "conv1": "0",
        "conv2": "2",
        "attention.gate.squeeze": "3.attention.1",
        "attention.gate.excite": "3.attention.3",
    }
    renames = [
        (rf"\.body.(\d+).{name}", rf".residual_group.\1.rcab.{torch_name}")
        for name, torch_name in block_layer_names.items()
    ]
    module = RCAN(3, 3, config.channels, config.groups, config.blocks, upscale=config.scale)
    return module, HEAD_AND_TAIL_RENAMES + renames


def build_reference_rrdbnet(config):
    from basicsr.archs.rrdbnet_arch import RRDBNet

    if not config.unshuffle:
        return build_reference_esrgan(config)
    renames = [
        (r"\.body.(\d)", lambda match: f".rdb{int(match[1]) + 1}"),
        (r"^tail.stages.(\d).conv", lambda match: f"conv_up{int(match[1]) + 1}"),
        (r"^tail.refine.conv", "conv_hr"),
        (r"^after_body", "conv_body"),
    ]
    module = RRDBNet(3, 3, config.scale, config.channels, config.blocks, config.growth)
    return module, DENSE_BLOCK_RENAMES + renames + HEAD_AND_TAIL_RENAMES


def build_reference_esrgan(config):
    from spandrel.architectures.ESRGAN import ESRGAN

    stage_count = config.scale.bit_length() - 1
    renames = [
        (
            r"^body.(\d).body.(\d).(conv\d)",
            lambda match: f"model.1.sub.{match[1]}.RDB{int(match[2]) + 1}.{match[3]}.0",
        ),
        (r"^head", "model.0"),
        (r"^after_body", f"model.1.sub.{config.blocks}"),
        (r"^tail.stages.(\d).conv", lambda match: f"model.{3 * int(match[1]) + 3}"),
        (r"^tail.refine.conv", f"model.{3 * stage_count + 2}"),
        (r"^tail.output", f"model.{3 * stage_count + 4}"),
    ]
    module = ESRGAN(num_filters=config.channels, num_blocks=config.blocks, scale=config.scale)
    return module, DENSE_BLOCK_RENAMES + renames


def build_reference_compact(config):
    from basicsr.archs.srvgg_arch import SRVGGNetCompact

    renames = [
        (r"^head", "body.-1"),
        (r"(-?\d+).conv", lambda match: str(2 * int(match[1]) + 2)),
        (r"(-?\d+).activation", lambda match: str(2 * int(match[1]) + 3)),
        (r"^tail", f"body.{2 * config.blocks + 2}"),
        ("slope", "weight"),
    ]
    return SRVGGNetCompact(3, 3, config.channels, config.blocks, config.scale), renames


def build_reference_nafnet(config):
    from spandrel.architectures.NAFNet import NAFNet

    renames = [
        ("expand1", "conv1"),
        ("spatial", "conv2"),
        ("project1", "conv3"),
        ("expand2", "conv4"),
        ("project2", "conv5"),
        ("^head", "intro"),
        ("^tail", "ending"),
        ("^middle", "middle_blks"),
        ("attention.conv", "sca.1"),
        ("scale$", "weight"),
        (r"^(ups.\d)", r"\1.0"),
    ]
    module = NAFNet(
        width=config.channels,
        enc_blk_nums=config.encoders,
        middle_blk_num=config.middle,
        dec_blk_nums=config.decoders,
    )
    return module, renames


REFERENCE_BUILDERS = {
    "EDSR": build_reference_edsr,
    "RCAN": build_reference_rcan,
    "RRDBNet": build_reference_rrdbnet,
    "SRVGGNetCompact": build_reference_compact,
    "NAFNet": build_reference_nafnet,
}


def build_model_and_reference(name, arguments, dtype):
    """Returns a random jaxsr model, its PyTorch equivalent and the renames between them."""
    config = resolve_model_config(name, **arguments)
    model = build_random_model(config.pop("name"), dtype, **config)
    reference_module, renames = REFERENCE_BUILDERS[name](SimpleNamespace(**config))
    return model, reference_module, renames


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("EDSR", {"scale": scale}) for scale in (2, 3, 4, 8)),
        ("EDSR", {"preset": "large"}),
        ("RCAN", {}),
        ("RRDBNet", {"preset": "anime"}),
        ("RRDBNet", {"scale": 2, "blocks": 2, "channels": 8, "growth": 4}),
        ("RRDBNet", {"scale": 1, "blocks": 2, "channels": 8, "growth": 4}),
        ("RRDBNet", {"scale": 2, "blocks": 1, "channels": 8, "unshuffle": False}),
        ("RRDBNet", {"scale": 8, "blocks": 1, "channels": 8, "unshuffle": False}),
        ("SRVGGNetCompact", {}),
        ("NAFNet", {}),
    ],
)
@pytest.mark.optimized
def test_output_matches_pytorch(name, arguments, rng):
    model, reference_module, renames = build_model_and_reference(name, arguments, np.float32)
    size = (19, 26)
    if name == "RRDBNet" and model.size_multiple > 1:
        size = (20, 28)  # BasicSR's RRDBNet does not pad to its unshuffle factor.
    assert_same_output(model, reference_module, renames, rng.random((2, *size, 3), np.float32))


# At these sizes the blocks use Winograd convolutions and the linear tails are folded.
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("EDSR", {}),
        *(
            ("EDSR", {"scale": scale, "channels": 32, "blocks": 2, "residual_scale": 0.1})
            for scale in (2, 3, 8)
        ),
        ("RCAN", {"scale": 2, "groups": 2, "blocks": 3}),
        ("RRDBNet", {"blocks": 2, "channels": 32}),
        ("SRVGGNetCompact", {"scale": 3, "blocks": 3}),
        ("NAFNet", {"channels": 8, "encoders": [1, 2], "middle": 2, "decoders": [2, 1]}),
    ],
)
def test_gradients_match_pytorch(name, arguments, rng, float64, torch):
    model, reference_module, renames = build_model_and_reference(name, arguments, np.float64)
    # BasicSR rounds the mean to float32.
    reference_module.mean = torch.tensor(DIV2K_MEAN, dtype=torch.float64).view(1, 3, 1, 1)
    size = (13, 18) if arguments else (61, 70)  # At the larger size, the tail also uses Winograd.
    assert_same_gradients(model, reference_module, renames, rng.random((2, *size, 3)))
