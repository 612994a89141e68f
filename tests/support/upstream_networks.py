"""PyTorch networks of random sizes, built by BasicSR, spandrel and torchSR.

The sizes are drawn in a fixed order, on which the files in `tests/fixtures/torch` depend.
"""

import numpy as np

BUILDERS = {}
"""Functions from a NumPy generator to a module, by the name of the package and network."""


def _register_builder(function):
    BUILDERS[function.__name__.removeprefix("_build_")] = function
    return function


def _sample_int(rng, minimum, maximum):
    return int(rng.integers(minimum, maximum + 1))


def _sample_choice(rng, choices):
    return int(rng.choice(choices))


@_register_builder
def _build_basicsr_edsr(rng):
    from basicsr.archs.edsr_arch import EDSR

    return EDSR(
        num_in_ch=3,
        num_out_ch=3,
        num_feat=_sample_int(rng, 3, 9),
        num_block=_sample_int(rng, 1, 3),
        upscale=_sample_choice(rng, [2, 3, 4, 8]),
    )


@_register_builder
def _build_torchsr_edsr(rng):
    from torchsr.models.edsr import EDSR

    block_count = _sample_int(rng, 1, 3)
    channels = _sample_int(rng, 3, 9)
    scale = _sample_choice(rng, [2, 3, 4, 8])
    return EDSR(block_count, channels, scale, res_scale=1.0)


@_register_builder
def _build_basicsr_rcan(rng):
    from basicsr.archs.rcan_arch import RCAN

    return RCAN(
        num_in_ch=3,
        num_out_ch=3,
        num_feat=_sample_int(rng, 5, 9),
        num_group=_sample_int(rng, 1, 3),
        num_block=_sample_int(rng, 1, 3),
        squeeze_factor=_sample_int(rng, 2, 4),
        upscale=_sample_choice(rng, [2, 3, 4, 8]),
    )


@_register_builder
def _build_torchsr_rcan(rng):
    from torchsr.models.rcan import RCAN

    group_count = _sample_int(rng, 1, 3)
    block_count = _sample_int(rng, 1, 3)
    channels = _sample_int(rng, 5, 9)
    reduction = _sample_int(rng, 2, 4)
    scale = _sample_choice(rng, [2, 3, 4, 8])
    return RCAN(group_count, block_count, channels, reduction, scale)


@_register_builder
def _build_spandrel_rcan(rng):
    from spandrel.architectures.RCAN import RCAN

    return RCAN(
        n_resgroups=_sample_int(rng, 1, 2),
        n_resblocks=_sample_int(rng, 1, 3),
        n_feats=_sample_int(rng, 5, 9),
        scale=_sample_choice(rng, [2, 3, 4]),
        n_colors=_sample_choice(rng, [1, 3]),
        norm=False,
        reduction=4,
    )


@_register_builder
def _build_basicsr_rrdbnet(rng):
    from basicsr.archs.rrdbnet_arch import RRDBNet

    image_channels = _sample_choice(rng, [1, 3])
    return RRDBNet(
        num_in_ch=image_channels,
        num_out_ch=image_channels,
        scale=_sample_choice(rng, [1, 2, 4]),
        num_feat=_sample_int(rng, 3, 6),
        num_block=_sample_int(rng, 1, 2),
        num_grow_ch=_sample_int(rng, 2, 4),
    )


@_register_builder
def _build_spandrel_rrdbnet(rng):
    from spandrel.architectures.ESRGAN import ESRGAN

    return ESRGAN(
        num_filters=_sample_int(rng, 3, 6),
        num_blocks=_sample_int(rng, 1, 2),
        scale=_sample_choice(rng, [1, 2, 4, 8]),
    )


@_register_builder
def _build_basicsr_compact(rng):
    from basicsr.archs.srvgg_arch import SRVGGNetCompact

    image_channels = _sample_choice(rng, [1, 3])
    return SRVGGNetCompact(
        num_in_ch=image_channels,
        num_out_ch=image_channels,
        num_feat=_sample_int(rng, 3, 9),
        num_conv=_sample_int(rng, 1, 4),
        upscale=_sample_int(rng, 1, 4),
    )


@_register_builder
def _build_spandrel_nafnet(rng):
    from spandrel.architectures.NAFNet import NAFNet

    level_count = _sample_int(rng, 1, 2)
    return NAFNet(
        enc_blk_nums=[_sample_int(rng, 1, 2) for _ in range(level_count)],
        dec_blk_nums=[_sample_int(rng, 1, 2) for _ in range(level_count)],
        width=_sample_int(rng, 3, 5),
        middle_blk_num=_sample_int(rng, 1, 2),
    )


def build_random_module(builder_name, seed):
    """Builds a module with random sizes and weights, so that every layer affects the output."""
    import torch

    torch.manual_seed(seed)
    module = BUILDERS[builder_name](np.random.default_rng(seed)).eval()
    for name, param in module.named_parameters():
        if "_mean." in name:  # The mean shifts are constants.
            continue
        stddev = 0.3
        if name.endswith("weight") and param.ndim == 4:
            stddev = 0.9 / param[0].numel() ** 0.5
        torch.nn.init.normal_(param, std=stddev)
    return module


def to_torch_nchw(images):
    """Copies an (N, H, W, C) array to a contiguous (N, C, H, W) tensor."""
    import torch

    return torch.tensor(images).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)


def apply_torch_nhwc(function, images):
    """Applies a PyTorch function of (N, C, H, W) tensors to an (N, H, W, C) array."""
    import torch

    with torch.no_grad():
        return function(to_torch_nchw(images)).movedim(1, -1).numpy()
