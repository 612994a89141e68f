"""Imports the user-defined network and format of the tests, and unregisters them afterwards."""

import contextlib
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from jaxsr.models import MODELS
from jaxsr.weights.formats.registry import FORMATS

PLUGIN_PATH = Path(__file__).parents[1] / "fixtures" / "plugins" / "channel_attention.py"


@contextlib.contextmanager
def restore_registries():
    with mock.patch.dict(MODELS), mock.patch.dict(FORMATS):
        yield


@contextlib.contextmanager
def import_plugin():
    """Yields the global names of the plugin file, while its network and format are registered."""
    with restore_registries():
        yield SimpleNamespace(**runpy.run_path(str(PLUGIN_PATH)))
