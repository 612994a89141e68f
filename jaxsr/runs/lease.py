"""Mutual exclusion in an object store, which has no locks."""

import contextlib
import threading
import time
import uuid
from typing import Any

from jaxsr._utils.logging import get_logger

logger = get_logger(__name__)


class Lease:
    """A file that its holder keeps rewriting, and that another process watches for changes.

    Args:
        file_system: an fsspec file system.
        path: the lease file.
        timeout: the seconds without a renewal after which the holder is considered dead.
    """

    def __init__(self, file_system: Any, path: str, timeout: float) -> None:
        self._file_system = file_system
        self._path = path
        self._timeout = timeout
        self._owner_id = uuid.uuid4().hex
        self._released = threading.Event()

    def acquire(self) -> bool:
        """Takes the lease and renews it in a thread. Returns False if a live process holds it."""
        previous_content = self._read()
        if previous_content:
            logger.info(f"Waiting {self._timeout:g} s, in case another process is training there")
            time.sleep(self._timeout)
            if self._read() not in (previous_content, b""):
                return False
        self._renew()
        time.sleep(self._timeout / 20)  # Of two concurrent writers, the later one wins.
        if not self.is_held():
            return False
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)
        self._renewal_thread.start()
        return True

    def release(self) -> None:
        """Stops the renewals, and removes the lease file if this process still holds it."""
        self._released.set()
        self._renewal_thread.join()
        with contextlib.suppress(Exception):  # A lease that cannot be removed expires.
            if self.is_held():
                self._file_system.rm_file(self._path)

    def is_held(self) -> bool:
        """Returns whether the lease file still names this process as its holder."""
        return self._read().startswith(self._owner_id.encode())

    def _renew_until_released(self) -> None:
        while not self._released.wait(self._timeout / 4):
            with contextlib.suppress(Exception):  # The next upload reports a lasting outage.
                if self.is_held():
                    self._renew()

    def _renew(self) -> None:
        self._file_system.pipe_file(self._path, f"{self._owner_id} {time.time()}".encode())

    def _read(self) -> bytes:
        try:
            return self._file_system.cat_file(self._path)
        except FileNotFoundError:
            return b""
