"""The error type for invalid input, and helpers that build its messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

_MAX_QUOTED_LENGTH = 120


class UserError(ValueError):
    """Invalid input. The message says what to change; the command line prints no traceback."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Returns a sentence that offers the closest of `valid_names` to `name`, or else lists all."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if not names_by_lowercase:
        return "There are none."
    matches = difflib.get_close_matches(name.lower(), names_by_lowercase, n=1)
    if matches:
        return f"Did you mean '{names_by_lowercase[matches[0]]}'?"
    return f"Choose from: {', '.join(names_by_lowercase.values())}."


def escape_text(text: str) -> str:
    """Truncates untrusted `text` and escapes its control characters, for use in a message."""
    quoted = ascii(text[:_MAX_QUOTED_LENGTH])
    return quoted[1:-1]


@contextlib.contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Prepends `prefix`, such as a path, to the message of any `UserError` raised in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix}: {error}") from None
