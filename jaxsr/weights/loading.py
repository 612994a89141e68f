"""`jaxsr.load`: loads a network from any source."""

from pathlib import Path
from typing import Any, NamedTuple

from flax import nnx
from jax.typing import DTypeLike

from jaxsr._utils.errors import UserError, escape_text, prefix_errors
from jaxsr._utils.logging import get_logger
from jaxsr.models import MODELS, Generator
from jaxsr.models.generator import set_compute_dtype
from jaxsr.models.registry import build, build_abstract_model, clone_with_scale
from jaxsr.weights.checkpoint import Checkpoint, read_checkpoint
from jaxsr.weights.downloads import RUN_MODEL_FILE, Source, find_published_name, locate
from jaxsr.weights.formats.base import Settings
from jaxsr.weights.importing import build_model_from_state_dict
from jaxsr.weights.interpolation import interpolate
from jaxsr.weights.model_file import parse_model_config, restore_model
from jaxsr.weights.published import PUBLISHED_OPTIONS, WEAK_DENOISERS
from jaxsr.weights.torch.converter import StateDict
from jaxsr.weights.variables import find_changed_constants

logger = get_logger(__name__)

_DEFAULT_DENOISE = 0.5


class LoadResult(NamedTuple):
    """The result of `load_with_notes`.

    Attributes:
        model: the network, in `eval()` mode.
        state_dict: its PyTorch state dict, if it came from exactly one.
        notes: lines for the user about what was detected, inferred and assumed.
    """

    model: Generator
    state_dict: StateDict | None
    notes: list[str]


def load(
    source: Source, /, *, dtype: DTypeLike | None = None, quiet: bool = False, **options: Any
) -> Generator:
    """Loads a network. PyTorch is not needed, and no code in a file is executed.

    >>> load("bicubic", scale=3).scale
    3

    Args:
        source: a jaxsr, PyTorch or safetensors file, a run directory, a bundled or published name
            such as "realesrgan-x4plus", a URL, "hf://owner/repo/file" or "bicubic".
        dtype: the compute dtype, such as `jnp.bfloat16`.
        quiet: whether to suppress the notes on what was detected in a PyTorch file and assumed.
        options: those of `load_with_notes`, such as `scale=3` or `residual_scale=0.1`.

    Returns:
        The network, in `eval()` mode. It maps (N, H, W, C) to (N, H * scale, W * scale, C).
    """
    if is_bicubic(source) and (Path(source).is_file() or Path(source, RUN_MODEL_FILE).is_file()):
        source = Path(source)  # A local model takes precedence, as it does over other names.
    result = load_with_notes(source, **options)
    if not quiet:
        log_notes(source, result.notes)
    if dtype is not None:
        set_compute_dtype(result.model, dtype)
    return result.model


def load_with_notes(
    source: Source,
    /,
    *,
    model: nnx.Module | None = None,
    entry: str | None = None,
    layout: str | None = None,
    denoise: float | None = None,
    blend: tuple[Source, float] | None = None,
    requested_scale: int | None = None,
    **settings: Any,
) -> LoadResult:
    """Loads a network like `load`, but returns its notes instead of logging them.

    Args:
        source: as for `load`.
        model: for a model file of an unregistered network, an instance to load a copy of.
        entry: the key of one of the file's state dicts, such as "params". By default, the EMA.
        layout: the implementation that saved the file, where several have the same keys.
        denoise: for "realesr-general-x4v3", from 0, which keeps noise, to 1. By default 0.5.
        blend: another source, and the weight from 0 to 1 with which it is interpolated in.
        requested_scale: the scale, for a network whose weights run at any. Others ignore it.
        settings: arguments of the network, which replace those that are assumed or stored.

    Returns:
        The network, its PyTorch state dict if there is one, and the notes.
    """
    if is_bicubic(source):
        _check_no_weight_options(
            model=model, layout=layout, entry=entry, blend=blend, denoise=denoise
        )
        return LoadResult(_build_bicubic(requested_scale, settings), None, [])

    published_name = find_published_name(source) or ""
    _check_denoise(denoise, published_name)
    overrides = PUBLISHED_OPTIONS.get(published_name, {}) | settings
    published_layout = overrides.pop("layout", None)
    result = _load_file(
        locate(source), model, entry, layout or published_layout, requested_scale, overrides
    )
    if published_name in WEAK_DENOISERS:
        result = _apply_denoise_strength(result, WEAK_DENOISERS[published_name], denoise, settings)
    if blend is not None:
        result = _apply_blend(result, blend, requested_scale, settings)
    result.model.eval()
    return result


def is_bicubic(source: Source) -> bool:
    """Returns whether `source` names bicubic interpolation, the model without weights."""
    return isinstance(source, str) and source.lower() == "bicubic"


def log_notes(source: Source, notes: list[str]) -> None:
    """Logs the notes of `load_with_notes` as one warning, under the file name of `source`."""
    if notes:
        logger.warning("%s: %s", Path(source).name, "\n  ".join(notes))


def _check_no_weight_options(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise UserError(f"--{name} does not apply to bicubic, which has no weights.")


def _build_bicubic(requested_scale: int | None, settings: Settings) -> Generator:
    config = settings | {"name": "Bicubic"}
    if requested_scale is not None:
        if config.get("scale", requested_scale) != requested_scale:
            raise UserError(f"--set scale={config['scale']} contradicts --scale {requested_scale}.")
        config["scale"] = requested_scale
    return build(config, rngs=nnx.Rngs(0))


def _check_denoise(denoise: float | None, published_name: str) -> None:
    if denoise is not None and not (published_name in WEAK_DENOISERS and 0 <= denoise <= 1):
        raise UserError(
            f"`denoise` must be between 0 and 1, and is for {', '.join(WEAK_DENOISERS)} loaded by "
            "name. Blend other models with --blend or jaxsr.weights.interpolate."
        )


def _load_file(
    path: Path,
    instance: nnx.Module | None,
    entry: str | None,
    layout: str | None,
    requested_scale: int | None,
    overrides: Settings,
) -> LoadResult:
    """Loads a model file or a PyTorch state dict, and prefixes errors with `path`."""
    with prefix_errors(path):
        checkpoint = read_checkpoint(path, entry)
        stored_config = {}
        if checkpoint.header is not None:
            stored_config = parse_model_config(checkpoint.header)
        if checkpoint.has_torch_keys:
            if instance is not None:
                raise UserError("model= is for files that jaxsr.save wrote; this one is detected.")
            state_dict = checkpoint.tensors
            model, notes = build_model_from_state_dict(
                state_dict, stored_config | overrides, layout, path.name, requested_scale
            )
        else:
            if layout or (instance is not None and overrides):
                raise UserError(
                    "A jaxsr file takes no layout, and no settings together with model=."
                )
            state_dict = None
            model = _restore_model_file(checkpoint, stored_config, instance, overrides)
            notes = []
    model = clone_with_scale(model, requested_scale)
    return LoadResult(model, state_dict, notes + checkpoint.notes)


def _restore_model_file(
    checkpoint: Checkpoint, stored_config: Settings, instance: Any, overrides: Settings
) -> Generator:
    """Restores a model file into a copy of `instance` or, without one, into a new network."""
    if instance is not None:
        return restore_model(nnx.clone(instance), checkpoint)
    name = stored_config["name"]
    if name.startswith("edited "):
        raise UserError(
            f"It holds an {escape_text(name)}, whose layers were changed after it was built. "
            "Build it, make the same changes, and call jaxsr.load(path, model=instance)."
        )
    if name not in MODELS:
        raise UserError(
            f"It holds a '{escape_text(name)}', which is not a registered network. Import the "
            "file that registers it (--import FILE), or call jaxsr.load(path, model=instance)."
        )
    config = stored_config | overrides
    model = build_abstract_model(config)
    return restore_model(model, checkpoint, find_changed_constants(stored_config, config))


def _apply_denoise_strength(
    result: LoadResult, weak_denoiser_name: str, denoise: float | None, settings: Settings
) -> LoadResult:
    """Interpolates from the weak denoiser, at `denoise=0`, to `result.model`, at `denoise=1`."""
    if denoise is None:
        denoise = _DEFAULT_DENOISE
    model = result.model
    if denoise < 1:
        weak_denoiser = load(weak_denoiser_name, quiet=True, **settings)
        model = interpolate(weak_denoiser, model, denoise)
    note = f"Denoise strength {denoise}. Change it with --denoise."
    return LoadResult(model, None, [*result.notes, note])


def _apply_blend(
    result: LoadResult, blend: tuple[Source, float], requested_scale: int | None, settings: Settings
) -> LoadResult:
    if not (isinstance(blend, tuple | list) and len(blend) == 2):
        raise UserError(f"`blend` must be a (source, amount) pair, not {blend!r}.")
    source, amount = blend
    other = load_with_notes(source, requested_scale=requested_scale, **settings)
    file_name = Path(source).name
    notes = [*result.notes, f"Blended with {amount} of {file_name}."]
    notes += [f"{file_name}: {note}" for note in other.notes]
    return LoadResult(interpolate(result.model, other.model, amount), None, notes)
