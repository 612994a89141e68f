"""The registry of the losses that a config can name."""

from jaxsr._utils.registry import Entry, Registry

LOSSES = Registry("loss")
"""The registered losses, by name."""


def register(entry: Entry, name: str | None = None) -> Entry:
    """Registers a loss, so that a config can name it. Use it as a decorator.

    Args:
        entry: a function of `(sr, hr, ...)` that returns a mean over the images of the batch. A
            config's values for its other arguments are validated against their annotations.
        name: the name to register. The default is that of the function.

    Returns:
        `entry`, unchanged.
    """
    return LOSSES.register(entry, name)
