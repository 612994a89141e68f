"""Identifies well-known networks that `jaxsr.load` does not support, for error messages."""

from collections.abc import Iterable

# Substrings that all occur among a network's keys; `^` is the start of a key. The first match wins.
_KEY_SIGNATURES = {
    "a U-Net discriminator": ("conv0.weight", "conv8.weight", "conv9.bias"),
    "a VGG-style discriminator": ("conv0_0.weight", "linear2.weight"),
    "ESRGAN+, whose dense blocks differ from ESRGAN's": ("RDB1.conv1x1.",),
    "RCAN-BAM, whose attention differs from RCAN's": ("body.0.body.0.body.3.ca.",),
    "a variant of RCAN that unshuffles its input": ("head.1.weight", ".conv_du."),
    "torchSR's VDSR, which interpolates its input differently": ("sub_mean.", "^body.0.weight"),
    "BasicSR's MSRResNet": ("^body.0.conv1.weight", "conv_hr.weight"),
    "HAT": (".overlap_attn.",),
    "Swin2SR": ("residual_group.blocks.0.attn.logit_scale",),
    "SwinIR": ("residual_group.blocks.0.attn.",),
    "DAT": ("layers.0.blocks.0.attn.dwconv",),
    "SPAN": ("block_1.c1_r.",),
    "Restormer": ("encoder_level1.0.attn.temperature",),
    "DRUNet or SCUNet": ("m_head.", "m_down1."),
    "Real-CUGAN": ("unet1.conv1.",),
    "GFPGAN": ("stylegan_decoder.",),
    "RDN": ("SFENet1.",),
    "NAFSSR, for stereo pairs": ("body.0.blk.beta",),
    "the linear heads of the LPIPS metric": ("^lin0.model.",),
    "a classifier such as VGG": ("^features.0.weight", "^features.10.weight"),
}


def identify_unsupported_network(keys: Iterable[str], mapped_keys: Iterable[str]) -> str | None:
    """Describes the network that a state dict belongs to, unless a format supports it.

    Args:
        keys: all keys of the state dict.
        mapped_keys: those that the best matching format maps. A signature that is among them
            belongs to that format's own network.

    Returns:
        A noun phrase, or None if no signature applies.
    """
    keys_text = _join_keys(keys)
    mapped_keys_text = _join_keys(mapped_keys)
    for description, signature in _KEY_SIGNATURES.items():
        is_present = all(substring in keys_text for substring in signature)
        is_mapped = all(substring in mapped_keys_text for substring in signature)
        if is_present and not is_mapped:
            return description
    return None


def _join_keys(keys: Iterable[str]) -> str:
    return "".join(f"^{key}" for key in keys)
