"""The settings of upstream networks with random weights, which no search can infer."""

_BASICSR_NORMALIZATION = {"pixel_range": 255, "mean": [0.4488, 0.4371, 0.4040]}
_NORMALIZATIONS = {
    "basicsr_edsr": _BASICSR_NORMALIZATION,
    "basicsr_rcan": _BASICSR_NORMALIZATION,
    "torchsr_edsr": {"layout": "original"},
    "torchsr_rcan": {"layout": "original"},
    "spandrel_rcan": {"pixel_range": 1, "mean": [0, 0, 0]},
}


def get_upstream_settings(builder_name):
    """Returns the arguments of `jaxsr.load` for a network of `tests.support.upstream_networks`."""
    if builder_name not in _NORMALIZATIONS:
        return {}
    return {"residual_scale": 1, "activation": "relu", **_NORMALIZATIONS[builder_name]}
