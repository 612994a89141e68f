"""Evaluating models as super-resolution papers do, and formatting the results."""

import lazy_loader

# The names are in __init__.pyi. Loading them on first use keeps `jaxsr --help` instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
