"""Data sources, the cache of decoded images, and training patches."""

import lazy_loader

# The names are in __init__.pyi. Evaluation does not need Grain, which is slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
