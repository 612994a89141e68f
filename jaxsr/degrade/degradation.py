"""The interface of a degradation, and the registry through which configs name one."""

import inspect
from collections.abc import Mapping
from typing import Any, Protocol

from jax import Array

from jaxsr._utils.errors import UserError
from jaxsr._utils.registry import Registry
from jaxsr._utils.schema import build_constructor_schema, validate_settings

DEGRADATIONS = Registry("degradation")
"""Every degradation that a config can name."""

register = DEGRADATIONS.register
"""A class decorator that lets configs name a `Degradation` of your own."""


class Degradation(Protocol):
    """A pure function that creates (input, target) pairs from a batch of high-quality images."""

    @property
    def scale(self) -> int:
        """The ratio of the target's size to the input's."""

    @property
    def margin(self) -> int:
        """The number of input pixels at each edge that depend on pixels outside the image.

        Training enlarges each patch by this margin and crops it after the degradation, so that
        the patch has no boundary artifacts.
        """

    def __call__(self, key: Array, hr: Array) -> tuple[Array, Array]:
        """Degrades a batch.

        Args:
            key: the PRNG key.
            hr: (N, H, W, C) images. `scale` divides H and W.

        Returns:
            The (N, H / scale, W / scale, C) inputs and the (N, H, W, C) targets, in [0, 1].
        """


def build_degradation(settings: Mapping[str, Any], scale: int | None) -> Degradation:
    """Constructs a registered degradation.

    Args:
        settings: the degradation's `name` and its constructor arguments.
        scale: passed to the constructor if that has a `scale` parameter. None keeps its default.

    Returns:
        The degradation.

    Raises:
        UserError: the name or an argument is invalid, or a required `scale` is None.
    """
    arguments = dict(settings)
    cls = DEGRADATIONS[arguments.pop("name")]
    schema = build_constructor_schema(cls, ("scale",))
    arguments = dict(validate_settings(schema, arguments, prefix="degradation."))
    scale_parameter = inspect.signature(cls).parameters.get("scale")
    if scale_parameter is None:
        return cls(**arguments)
    if scale is None and scale_parameter.default is scale_parameter.empty:
        raise UserError(f"{cls.__name__} has no default scale; give one.")
    if scale:
        arguments["scale"] = scale
    return cls(**arguments)


def compute_lr_size(hr: Array, scale: int) -> tuple[int, int]:
    """Returns (H / scale, W / scale) for the (..., H, W, C) targets `hr`.

    Raises:
        UserError: `scale` does not divide H or W.
    """
    height, width = hr.shape[-3:-1]
    if height % scale or width % scale:
        raise UserError(
            f"The scale {scale} does not divide {width}x{height} pixels; "
            "crop the images with jaxsr.ops.crop_to_multiple."
        )
    return height // scale, width // scale
