"""The `jaxsr` logger, through which the library reports all progress and warnings.

By default it prints bare messages: information to stdout, and warnings to stderr. Applications
configure it like any other, as in `logging.getLogger("jaxsr").setLevel(logging.WARNING)`.
"""

import logging
import sys

from tqdm import tqdm


class _ConsoleHandler(logging.Handler):
    """Writes to the current standard streams, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout
        if record.levelno >= logging.WARNING:
            stream = sys.stderr
        try:
            tqdm.write(self.format(record), file=stream)
            stream.flush()
        except (OSError, ValueError):  # A closed terminal must not end a training run.
            self.handleError(record)


def get_logger(name: str) -> logging.Logger:
    """Returns the logger of the module `name`, a descendant of the configured `jaxsr` logger."""
    return logging.getLogger(name)


def _configure_package_logger() -> None:
    """Sets the default level and handler, unless the application has already set its own."""
    logger = logging.getLogger("jaxsr")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.propagate = False  # Colab's root handler would print each message again.


_configure_package_logger()
