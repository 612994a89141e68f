"""Registries, which map the names in configs and model files to classes and functions."""

import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jaxsr._utils.errors import UserError, suggest_name

Entry = TypeVar("Entry", bound=Callable[..., Any])

IMPORTED_FILES: list[Path] = []
"""The files that `import_file` has executed."""


class Registry(dict[str, Any]):
    """A mapping from names to classes or functions. Lookups ignore case, hyphens and underscores.

    Args:
        category: what error messages call an entry, such as "model" or "loss".
    """

    def __init__(self, category: str) -> None:
        super().__init__()
        self.category = category

    def register(self, entry: Entry, name: str | None = None) -> Entry:
        """Adds a class or function. It can be used as a decorator.

        Args:
            entry: the class or function.
            name: its name in configs and model files. The default is `entry.__name__`.

        Returns:
            `entry`, unchanged.

        Raises:
            UserError: if another module has registered this name.
        """
        name = name or entry.__name__
        existing_entry = self.find(name) or entry
        # A module may register a name again, as when a notebook cell is rerun.
        if existing_entry.__module__ != entry.__module__:
            raise UserError(f"The {self.category} name '{name}' is taken; choose another.")
        self[name] = entry
        return entry

    def find(self, name: str) -> Any:
        """Returns the entry that matches `name`, or None."""
        for registered_name, entry in self.items():
            if _normalize_name(registered_name) == _normalize_name(name):
                return entry
        return None

    def __missing__(self, name: str) -> Any:
        entry = self.find(name)
        if entry is None:
            raise UserError(
                f"Unknown {self.category} '{name}'. {suggest_name(name, self)} "
                "If it is your own, import the file that registers it (--import FILE)."
            )
        return entry


def import_file(path: Path) -> None:
    """Executes a user's Python file, so that configs can name what it registers."""
    module_name = f"jaxsr_import_{path.stem}"  # The bare stem could shadow a library.
    spec = importlib.util.spec_from_file_location(module_name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file at {path}.")
    sys.path.append(str(path.resolve().parent))  # Like a script, it can import sibling modules.
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    spec.loader.exec_module(module)
    IMPORTED_FILES.append(path)


def _normalize_name(name: str) -> str:
    return re.sub("[-_]", "", name.lower())
