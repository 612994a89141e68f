"""The schema of a training config, and loading configs from files, names and mappings."""

import lazy_loader

# The names are in __init__.pyi. `jaxsr --help` imports `defaults`, which must not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
