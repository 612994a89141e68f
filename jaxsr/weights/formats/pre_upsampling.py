"""What the formats of SRCNN and VDSR share."""

from jaxsr.weights.formats.base import Settings, StateDictView, TorchFormat, parse_scale

_DEFAULT_SCALE = 4


class PreUpsamplingFormat(TorchFormat):
    """A format of a network that runs on an interpolated image, so its shapes have no scale."""

    def list_candidate_configs(self, state_dict: StateDictView, config: Settings) -> list[Settings]:
        candidate = {"scale": parse_scale(state_dict.file_name) or _DEFAULT_SCALE}
        if config["y_only"]:
            # One channel is assumed to be the Y of a color image, not a grayscale image.
            candidate["image_channels"] = 3
        return [candidate]
