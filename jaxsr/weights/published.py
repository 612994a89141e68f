"""The models that `jaxsr.load` resolves by name."""

from pathlib import Path
from typing import Any, NamedTuple

BUNDLED_MODELS = {
    name: Path(__file__).with_name("shipped") / f"{name}.safetensors"
    for name in ("mini-photo", "mini-clean")
}
"""The x4 models in the package: for photos, and for images that were never compressed."""


class Download(NamedTuple):
    """A remote file.

    Attributes:
        url: where to download it from.
        sha256: its hash, or the prefix of it that is published, which may be empty.
    """

    url: str
    sha256: str = ""


_REAL_ESRGAN = "https://github.com/xinntao/Real-ESRGAN/releases/download"
_EDSR = "https://cv.snu.ac.kr/research/EDSR/models"
_TORCHSR = "https://github.com/Coloquinte/torchSR/releases/download/v1.0.3"
_DROPBOX = "https://www.dropbox.com/s"

PUBLISHED_MODELS = {
    "realesrgan-x4plus": Download(
        f"{_REAL_ESRGAN}/v0.1.0/RealESRGAN_x4plus.pth",
        "4fa0d38905f75ac06eb49a7951b426670021be3018265fd191d2125df9d682f1",
    ),
    "realesrgan-x2plus": Download(
        f"{_REAL_ESRGAN}/v0.2.1/RealESRGAN_x2plus.pth",
        "49fafd45f8fd7aa8d31ab2a22d14d91b536c34494a5cfe31eb5d89c2fa266abb",
    ),
    "realesrgan-x4plus-anime-6b": Download(
        f"{_REAL_ESRGAN}/v0.2.2.4/RealESRGAN_x4plus_anime_6B.pth",
        "f872d837d3c90ed2e05227bed711af5671a6fd1c9f7d7e91c911a61f155e99da",
    ),
    "realesr-animevideov3": Download(
        f"{_REAL_ESRGAN}/v0.2.5.0/realesr-animevideov3.pth",
        "b8a8376811077954d82ca3fcf476f1ac3da3e8a68a4f4d71363008000a18b75d",
    ),
    "realesr-general-x4v3": Download(
        f"{_REAL_ESRGAN}/v0.2.5.0/realesr-general-x4v3.pth",
        "8dc7edb9ac80ccdc30c3a5dca6616509367f05fbc184ad95b731f05bece96292",
    ),
    "realesr-general-wdn-x4v3": Download(
        f"{_REAL_ESRGAN}/v0.2.5.0/realesr-general-wdn-x4v3.pth",
        "1641f8c4464b9f097c9fdda5589273713f67cf59f3d909e0bd688f0cee269dca",
    ),
    "realesrnet-x4plus": Download(f"{_REAL_ESRGAN}/v0.1.1/RealESRNet_x4plus.pth"),
    "realesrgan-x4plus-netd": Download(f"{_REAL_ESRGAN}/v0.2.2.3/RealESRGAN_x4plus_netD.pth"),
    "realesrgan-x2plus-netd": Download(f"{_REAL_ESRGAN}/v0.2.2.3/RealESRGAN_x2plus_netD.pth"),
    "esrgan-x4": Download(
        f"{_REAL_ESRGAN}/v0.1.1/ESRGAN_SRx4_DF2KOST_official-ff704c30.pth", "ff704c30"
    ),
    "edsr-baseline-x2": Download(f"{_EDSR}/edsr_baseline_x2-1bc95232.pt", "1bc95232"),
    "edsr-baseline-x3": Download(f"{_EDSR}/edsr_baseline_x3-abf2a44e.pt", "abf2a44e"),
    "edsr-baseline-x4": Download(f"{_EDSR}/edsr_baseline_x4-6b446fab.pt", "6b446fab"),
    "edsr-large-x2": Download(f"{_EDSR}/edsr_x2-0edfb8a3.pt", "0edfb8a3"),
    "edsr-large-x3": Download(f"{_EDSR}/edsr_x3-ea3ef2c6.pt", "ea3ef2c6"),
    "edsr-large-x4": Download(f"{_EDSR}/edsr_x4-4f62e9ef.pt", "4f62e9ef"),
    **{f"rcan-x{scale}": Download(f"{_TORCHSR}/rcan_x{scale}.pt") for scale in (2, 3, 4, 8)},
    "srcnn-x2": Download(f"{_DROPBOX}/rxluu1y8ptjm4rn/srcnn_x2.pth?dl=1"),
    "srcnn-x3": Download(f"{_DROPBOX}/zn4fdobm2kw0c58/srcnn_x3.pth?dl=1"),
    "srcnn-x4": Download(f"{_DROPBOX}/pd5b2ketm0oamhj/srcnn_x4.pth?dl=1"),
    "vdsr": Download(
        "https://github.com/twtygqyy/pytorch-vdsr/raw/master/model/model_epoch_50.pth",
        "eab4d79ae5a6e5acef4c55e46015aed225ade207679bcb6695b07af8fb18e876",
    ),
}
"""The URL and the hash of each published model, by name."""

_EDSR_PYTORCH_OPTIONS = {"layout": "original", "activation": "relu", "residual_scale": 1.0}
PUBLISHED_OPTIONS: dict[str, dict[str, Any]] = {
    **{f"edsr-baseline-x{scale}": _EDSR_PYTORCH_OPTIONS for scale in (2, 3, 4)},
    **{
        f"edsr-large-x{scale}": _EDSR_PYTORCH_OPTIONS | {"residual_scale": 0.1}
        for scale in (2, 3, 4)
    },
    **{f"rcan-x{scale}": _EDSR_PYTORCH_OPTIONS for scale in (2, 3, 4, 8)},
}
"""The arguments of `jaxsr.load` that are known for a name, and so need no search."""

WEAK_DENOISERS = {"realesr-general-x4v3": "realesr-general-wdn-x4v3"}
"""From a model with a denoise strength to the model that it equals at strength 0."""
