"""Finds the settings that a checkpoint's tensors do not reveal, or refuses to choose them."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxsr._utils.errors import UserError
from jaxsr.weights.formats.base import Settings, format_settings
from jaxsr.weights.probing import Probe

Scorer = Callable[[Settings], float]

NORMALIZATION_SETTINGS = ("pixel_range", "mean")

_RESIDUAL_SCALES = (
    *(0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4),
    *(0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.25, 1.5, 2.0),
)
_LEAKY_RELUS = ({"name": "leaky_relu", "slope": 0.1}, {"name": "leaky_relu", "slope": 0.2})
_ACTIVATIONS = ("relu", *_LEAKY_RELUS, "gelu", "silu")

# On detailed images, a non-default value must outscore the defaults by `Probe.margin_db`, and
# its own neighbors by this fraction of it.
_MIN_NEIGHBOR_MARGIN_FRACTION = 1 / 3
# Thresholds for smooth images, whose scores are higher and vary more.
_SMOOTH_MARGIN_DB = 0.3
_MIN_SMOOTH_SCORE_DB = 30.0
_MAX_SMOOTH_SCORE_DROP_DB = 1.5
# At scale 1 a clean input is its own target, so a `residual_scale` below the true one scores best.
_MAX_DENOISER_SCORE_DROP_DB = 2.5

# In an example for the user, it replaces a value that the search has rejected.
_PLACEHOLDER = "VALUE"


class SearchResult(NamedTuple):
    """The selected settings, and sentences for the user that state the evidence for them."""

    settings: Settings
    evidence: str


class NoReconstructionError(UserError):
    """No candidate makes the network reproduce an image, so the scores carry no information."""


def search_settings(probe: Probe, defaults: Sequence[Settings]) -> SearchResult:
    """Maximizes the probe's score over `residual_scale`, `activation` and the normalization.

    A network that inverts bicubic downscaling has its maximum on detailed images at its training
    settings. For any other network that maximum is biased, so it is scored on smooth images, which
    can confirm one of `defaults` but cannot identify another value.

    Args:
        probe: scores the candidates.
        defaults: the combinations that upstream code uses, the most common first. All have the
            same keys, and only those settings are searched.

    Returns:
        The settings, with the keys of `defaults`, and the evidence for them.

    Raises:
        UserError: the scores do not identify the settings. The message names those to pass.
    """
    detailed_score = partial(probe.compute_score, image_set="detailed")
    smooth_score = partial(probe.compute_score, image_set="smooth")
    selected = _select_candidate(detailed_score, defaults, probe.margin_db)
    if selected not in defaults and detailed_score(selected) > probe.compute_bicubic_score():
        probe.increase_patch_count()  # Only an unusual checkpoint needs the additional patches.
        selected = _select_candidate(detailed_score, defaults, probe.margin_db)
    gain = detailed_score(selected) - probe.compute_bicubic_score()
    if gain <= 0:
        return _confirm_default(smooth_score, defaults, probe.scale)
    # A lower `residual_scale` also raises the score of a GAN, but not on smooth images.
    if selected not in defaults and smooth_score(selected) < max(map(smooth_score, defaults)):
        return _confirm_default(smooth_score, defaults, probe.scale)
    _check_residual_scale(selected, detailed_score, defaults, probe.margin_db)
    _check_activation(selected, detailed_score, defaults, probe.margin_db)
    evidence = f"Its L1 error on a test photo is {gain:.1f} dB below bicubic's."
    ties = _describe_ties(selected, detailed_score, defaults, probe.margin_db)
    return SearchResult(selected, evidence + ties)


def _list_neighbors(
    settings: Settings, defaults: Sequence[Settings], vary_activation: bool = True
) -> list[Settings]:
    """Lists the candidates that are one search step away from `settings`."""
    changes: list[Settings] = []
    for default in defaults:
        changes.append({name: default[name] for name in NORMALIZATION_SETTINGS if name in default})
    vary_activation = vary_activation and "activation" in settings
    if vary_activation:
        changes += [{"activation": activation} for activation in _ACTIVATIONS]
    if "residual_scale" in settings:
        index = _RESIDUAL_SCALES.index(settings["residual_scale"])
        adjacent_values = _RESIDUAL_SCALES[max(index - 1, 0) : index + 2]
        changes += [{"residual_scale": value} for value in adjacent_values]
        if vary_activation:
            # A negative slope raises a branch's gain, which a lower `residual_scale` offsets.
            for activation in _LEAKY_RELUS:
                changes.append({"residual_scale": adjacent_values[0], "activation": activation})
    neighbors = {format_settings(settings | change): settings | change for change in changes}
    return [neighbor for neighbor in neighbors.values() if neighbor != settings]


def _maximize_score(
    score: Scorer, defaults: Sequence[Settings], vary_activation: bool = True
) -> Settings:
    """Returns the local maximum of `score` that hill climbing reaches from the best default."""
    current = max(defaults, key=score)
    while True:
        best = max([current, *_list_neighbors(current, defaults, vary_activation)], key=score)
        if best == current:
            return current
        current = best


def _select_candidate(score: Scorer, defaults: Sequence[Settings], margin_db: float) -> Settings:
    """Returns the best candidate, but prefers a default or its activation within `margin_db`."""
    best = _maximize_score(score, defaults)
    min_score = score(best) - margin_db
    for default in defaults:
        if score(default) >= min_score:
            return default
    fallback = _maximize_score(score, defaults, vary_activation=False)
    if fallback.get("activation") == best.get("activation"):
        return best
    # With a `residual_scale` between two searched values, the wrong activation can score best.
    fallback_score = score(fallback)
    if "residual_scale" in fallback:
        for factor in np.geomspace(0.8, 1.25, 10):
            fallback_score = max(fallback_score, score(_multiply_residual_scale(fallback, factor)))
    if fallback_score < min_score:
        return best
    min_score = score(fallback) - margin_db
    for default in defaults:
        if score(default) >= min_score:
            return default
    return fallback


def _multiply_residual_scale(settings: Settings, factor: float) -> Settings:
    return settings | {"residual_scale": round(float(settings["residual_scale"] * factor), 6)}


def _check_residual_scale(
    selected: Settings, score: Scorer, defaults: Sequence[Settings], margin_db: float
) -> None:
    """Raises a `UserError` unless the score peaks within about 5% of the selected value."""
    if "residual_scale" not in selected:
        return
    value = selected["residual_scale"]
    max_score = score(selected) - _MIN_NEIGHBOR_MARGIN_FRACTION * margin_db
    if any(default["residual_scale"] == value for default in defaults):
        max_score = score(selected) + margin_db
    for factor, relation in ((0.9, "below"), (1.1, "above")):
        if score(_multiply_residual_scale(selected, factor)) > max_score:
            reason = f"a residual_scale 10% {relation} {value} fits a test photo as well or better"
            example = selected | {"residual_scale": _PLACEHOLDER}
            raise UserError(_format_inference_error(reason, [example]))


def _check_activation(
    selected: Settings, score: Scorer, defaults: Sequence[Settings], margin_db: float
) -> None:
    """Raises a `UserError` if an activation that is no default ties with another activation."""
    activation = selected.get("activation")
    if any(default.get("activation") == activation for default in defaults):
        return
    max_score = score(selected) - _MIN_NEIGHBOR_MARGIN_FRACTION * margin_db
    ties = [
        neighbor
        for neighbor in _list_neighbors(selected, defaults)
        if neighbor["activation"] != activation and score(neighbor) > max_score
    ]
    if ties:
        reason = "several activations fit a test photo equally"
        raise UserError(_format_inference_error(reason, [selected, *ties]))


def _confirm_default(score: Scorer, defaults: Sequence[Settings], scale: int) -> SearchResult:
    """Selects the default that is at the maximum of `score` on smooth images; else raises."""
    best = _maximize_score(score, defaults)
    if score(best) < _MIN_SMOOTH_SCORE_DB:
        reason = "no candidate reproduces a test image, so it has other values or is untrained"
        untrained_heading = "Only if it is untrained, pass the defaults of the PyTorch code"
        raise NoReconstructionError(
            _format_inference_error(reason, defaults[:1], untrained_heading)
        )
    min_default_score = max(map(score, defaults)) - _SMOOTH_MARGIN_DB
    default = next(settings for settings in defaults if score(settings) >= min_default_score)
    if scale == 1:
        # A maximum at 0.1 also fits a true value of 0.2, so only the largest default is confirmed.
        default = max(_select_largest_residual_scale(defaults), key=score)
        min_score = score(best) - _MAX_DENOISER_SCORE_DROP_DB
    else:
        min_score = score(best) - _MAX_SMOOTH_SCORE_DROP_DB
        for neighbor in _list_neighbors(default, defaults, vary_activation=False):
            min_score = max(min_score, score(neighbor) - _SMOOTH_MARGIN_DB)
    if score(default) < min_score:
        raise UserError(_format_unconfirmed_default(default, best, defaults))
    evidence = "A test photo is inconclusive, so this was checked only coarsely, on smooth images."
    ties = _describe_ties(default, score, defaults, _SMOOTH_MARGIN_DB)
    return SearchResult(default, evidence + ties)


def _select_largest_residual_scale(candidates: Sequence[Settings]) -> list[Settings]:
    largest = max(settings.get("residual_scale", 0) for settings in candidates)
    return [settings for settings in candidates if settings.get("residual_scale", 0) == largest]


def _describe_ties(
    selected: Settings, score: Scorer, defaults: Sequence[Settings], margin_db: float
) -> str:
    """Returns a sentence that lists the changes that cost less than `margin_db`, if any do."""
    alternatives = []
    for neighbor in _list_neighbors(selected, defaults):
        changes = {name: value for name, value in neighbor.items() if value != selected[name]}
        if score(neighbor) >= score(selected) - margin_db:
            alternatives.append(format_settings(changes))
    if not alternatives:
        return ""
    return f" Not ruled out: {'; '.join(alternatives)}."


def _format_unconfirmed_default(
    rejected: Settings, best: Settings, defaults: Sequence[Settings]
) -> str:
    """Returns the error message for a `rejected` default, with a placeholder for its values."""
    example = dict(rejected)
    hints = []
    for name in rejected:
        if name != "residual_scale" and rejected[name] == best[name]:
            continue
        example[name] = _PLACEHOLDER
        usual_values = dict.fromkeys(format_settings({name: default[name]}) for default in defaults)
        hints.append(
            f"The best score is at {format_settings({name: best[name]})}, which can be far from "
            f"the true value. PyTorch code usually has {' or '.join(usual_values)}."
        )
    reason = "the test images neither confirm the usual values nor identify others"
    return "\n  ".join([_format_inference_error(reason, [example]), *hints])


def _format_inference_error(
    reason: str, examples: Sequence[Settings], heading: str = "For example"
) -> str:
    """Returns an error message with one line of `--set` options for each of `examples`."""
    lines = [
        f"Cannot infer {', '.join(examples[0])}: {reason}. Pass the values that it was trained "
        "with (in Python, as keyword arguments of jaxsr.load). They are in its training config or "
        f"model definition, where residual_scale is usually named res_scale. {heading}:"
    ]
    for example in examples:
        assignments = (format_settings({name: value}) for name, value in example.items())
        lines.append(" ".join(f"--set {shlex.quote(assignment)}" for assignment in assignments))
    return "\n  ".join(lines)
