"""Loads the pretrained networks of the perceptual loss and of LPIPS."""

from flax import nnx

from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr.models import LPIPS, VGG
from jaxsr.weights.checkpoint import read_tensors
from jaxsr.weights.downloads import Source, locate
from jaxsr.weights.formats.base import Settings, StateDictView
from jaxsr.weights.formats.lpips import HEAD_KEYS, LPIPSFormat
from jaxsr.weights.formats.vgg import VGG16Format, VGG19Format, VGGFormat
from jaxsr.weights.torch.converter import StateDict
from jaxsr.weights.variables import load_state_dict

# torchvision's ImageNet weights, which the published recipes and LPIPS use.
VGG_URLS = {name: f"hf://timm/{name}.tv_in1k/model.safetensors" for name in ("vgg16", "vgg19")}
LPIPS_HEADS_URL = (
    "https://github.com/richzhang/PerceptualSimilarity/raw/master/lpips/weights/v0.1/vgg.pth"
    "#sha256=a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"
)


def load_vgg(network: Source = "vgg19") -> VGG:
    """Loads the convolutions of a pretrained VGG.

    Args:
        network: "vgg19" or "vgg16", which are downloaded once from the Hugging Face hub (550 MB
            each), or a file or URL in the layout of torchvision or timm.

    Returns:
        The network, for `jaxsr.losses.vgg`.
    """
    torch_format, config, tensors = _read_vgg(network)
    model = nnx.eval_shape(lambda: VGG(**config, rngs=nnx.Rngs(0)))
    with prefix_errors(network):
        return load_state_dict(model, torch_format.convert_from_torch(tensors, model))


def load_lpips(vgg: Source = "vgg16", heads: Source | None = None) -> LPIPS:
    """Loads the pretrained network of LPIPS 0.1.

    Args:
        vgg: a VGG16, as for `load_vgg`.
        heads: a copy of the authors' `vgg.pth`. By default it is downloaded from their repository.

    Returns:
        The network, for `jaxsr.metrics.lpips` and `jaxsr.losses.lpips`.
    """
    heads = heads or LPIPS_HEADS_URL
    head_tensors = read_tensors(locate(heads))
    if head_tensors.keys() != HEAD_KEYS:
        raise UserError(f"{heads} does not hold the five linear heads of LPIPS.")
    _, vgg_config, vgg_tensors = _read_vgg(vgg)
    if vgg_config["depth"] != 16:
        raise UserError(f"LPIPS was calibrated on VGG16, but {vgg} is a VGG{vgg_config['depth']}.")
    model = nnx.eval_shape(lambda: LPIPS(vgg_config["channels"], rngs=nnx.Rngs(0)))
    with prefix_errors(f"{heads} on {vgg}"):
        arrays = LPIPSFormat().convert_from_torch({**vgg_tensors, **head_tensors}, model)
    return load_state_dict(model, arrays)


def _read_vgg(source: Source) -> tuple[VGGFormat, Settings, StateDict]:
    """Returns the format, the constructor arguments and the convolutions' tensors of a VGG file."""
    tensors = read_tensors(locate(VGG_URLS.get(str(source).lower(), source)))
    for torch_format in (VGG16Format(), VGG19Format()):
        if torch_format.matches_keys(tensors):
            with prefix_errors(source):
                config = torch_format.infer_config(StateDictView(torch_format, tensors))
            return torch_format, config, torch_format.preprocess_state_dict(tensors)
    raise UserError(
        f"{source} is not a VGG16 or VGG19, without batch norm, as torchvision or timm save them."
    )
