"""Builds the network that a PyTorch state dict belongs to."""

from typing import NamedTuple

from jaxsr.models import MODELS, Generator
from jaxsr.models.registry import build_abstract_model
from jaxsr.weights.formats.base import (
    Settings,
    StateDictView,
    TorchFormat,
    format_settings,
    parse_scale,
)
from jaxsr.weights.formats.registry import detect_formats
from jaxsr.weights.probing import NEUTRAL_SETTINGS, Probe
from jaxsr.weights.setting_search import (
    NORMALIZATION_SETTINGS,
    NoReconstructionError,
    SearchResult,
    search_settings,
)
from jaxsr.weights.torch.converter import StateDict
from jaxsr.weights.variables import load_state_dict

_SIZE_SETTINGS = ("channels", "groups", "blocks", "layers", "encoders", "middle", "decoders")
_OVERRIDE_HINT = "Change one with --set NAME=VALUE."


class ConfigCandidate(NamedTuple):
    """One interpretation of a state dict.

    Attributes:
        torch_format: the format that it may be in.
        inferred: the settings that its shapes determine.
        assumed: likely values for the implementation's other arguments.
    """

    torch_format: TorchFormat
    inferred: Settings
    assumed: Settings

    @property
    def settings(self) -> Settings:
        return {"name": self.torch_format.network, **self.inferred, **self.assumed}

    def get_unknown_settings(self, overrides: Settings) -> Settings:
        """Returns the default of each setting that neither the shapes nor `overrides` state."""
        defaults = {**self.assumed, **self.torch_format.hard_coded_settings}
        return {name: value for name, value in defaults.items() if name not in overrides}


def list_config_candidates(
    formats: list[TorchFormat], tensors: StateDict, file_name: str = ""
) -> list[ConfigCandidate]:
    """Lists the interpretations of the state dict `tensors` in `formats`, the most likely first."""
    candidates = []
    for torch_format in formats:
        state_dict = StateDictView(torch_format, tensors, file_name)
        inferred = torch_format.infer_config(state_dict)
        for assumed in torch_format.list_candidate_configs(state_dict, inferred):
            candidates.append(ConfigCandidate(torch_format, inferred, assumed))
    return candidates


def build_model_from_state_dict(
    tensors: StateDict,
    overrides: Settings,
    layout: str | None,
    file_name: str,
    requested_scale: int | None,
) -> tuple[Generator, list[str]]:
    """Detects the format of a state dict, and builds its network.

    Args:
        tensors: the state dict.
        overrides: settings that are known, and so are neither searched for nor assumed.
        layout: the implementation that saved the tensors, if known.
        file_name: the name of their file, which may state a scale.
        requested_scale: the scale, for a network whose weights run at any.

    Returns:
        The network, and lines that tell the user what it is and what was inferred or assumed.
    """
    formats = detect_formats(tensors, layout, network=overrides.get("name"))
    candidates = list_config_candidates(formats, tensors, file_name)
    candidate = candidates[0]
    torch_format = candidate.torch_format
    if requested_scale and MODELS[torch_format.network].any_scale:
        overrides = overrides | {"scale": requested_scale}
    abstract_model = build_abstract_model(candidate.settings | overrides)
    arrays = torch_format.convert_from_torch(tensors, abstract_model)

    assumed_settings = candidate.get_unknown_settings(overrides)
    settings = candidate.settings | assumed_settings | overrides
    notes = []
    search_result = _search_unknown_settings(candidates, overrides, arrays)
    if search_result is not None:
        settings |= search_result.settings
        for name in search_result.settings:
            del assumed_settings[name]
        values = format_settings(search_result.settings)
        notes.append(f"Inferred {values}. {search_result.evidence} {_OVERRIDE_HINT}")
    model = load_state_dict(build_abstract_model(settings), arrays)

    if assumed_settings:
        notes.append(_describe_assumptions(assumed_settings))
    stated_scale = parse_scale(file_name)
    if model.any_scale and stated_scale not in (None, model.scale):
        notes.append(f"Its name says x{stated_scale}, so it may not be trained for x{model.scale}.")
    summary = _summarize_model(settings, model.scale, _find_layout_name(candidates, settings))
    return model, [summary, *notes]


def _search_unknown_settings(
    candidates: list[ConfigCandidate], overrides: Settings, arrays: StateDict
) -> SearchResult | None:
    """Runs the network to find its unknown settings. Returns None if they must be assumed."""
    first_candidate = candidates[0]
    unknown_settings = first_candidate.get_unknown_settings(overrides)
    searched_names = [name for name in unknown_settings if name in NEUTRAL_SETTINGS]
    if not (first_candidate.torch_format.searches_settings and searched_names):
        return None

    # The probe normalizes the input itself, so it also needs these where they are known.
    normalization = {name: overrides[name] for name in NORMALIZATION_SETTINGS if name in overrides}
    defaults: list[Settings] = []
    for candidate in candidates:
        candidate_settings = candidate.get_unknown_settings(overrides)
        default = {name: candidate_settings[name] for name in searched_names} | normalization
        if default not in defaults:
            defaults.append(default)
    if len(defaults) == 1 and set(searched_names) <= set(NORMALIZATION_SETTINGS):
        return None  # The layout and `sub_mean` leave nothing to compare.

    neutral_settings = {name: NEUTRAL_SETTINGS[name] for name in defaults[0]}
    model = build_abstract_model(first_candidate.settings | overrides | neutral_settings)
    load_state_dict(model, arrays)
    try:
        result = search_settings(Probe(model, set(searched_names)), defaults)
    except NoReconstructionError:
        if len(defaults) > 1:
            raise
        return None  # The PyTorch code has no argument left that could take another value.
    return SearchResult({name: result.settings[name] for name in searched_names}, result.evidence)


def _find_layout_name(candidates: list[ConfigCandidate], settings: Settings) -> str:
    """Returns the layout with the normalization of `settings`, among those with equal keys."""
    normalization = [settings.get(name) for name in NORMALIZATION_SETTINGS]
    for candidate in candidates:
        if [candidate.settings.get(name) for name in NORMALIZATION_SETTINGS] == normalization:
            return candidate.torch_format.layout
    return candidates[0].torch_format.layout


def _summarize_model(settings: Settings, scale: int, layout: str) -> str:
    summary = f"{settings['name']} x{scale}"
    sizes = [f"{name} {settings[name]}" for name in _SIZE_SETTINGS if name in settings]
    if sizes:
        summary += f" ({', '.join(sizes)})"
    return f"{summary}, {layout} layout."


def _describe_assumptions(assumed_settings: Settings) -> str:
    values = format_settings(assumed_settings)
    values = values.replace("image_channels=3", "image_channels=3 (it refines Y; 1 is grayscale)")
    return f"Assumed {values}, unverified. {_OVERRIDE_HINT}"
