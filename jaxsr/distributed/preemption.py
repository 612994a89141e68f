"""Converts Ctrl-C, SIGHUP and SIGTERM, which is the preemption notice, into a request to stop."""

import contextlib
import ctypes
import itertools
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

_step_counter = itertools.count(1)


def restore_sigterm_in_single_process() -> None:
    """Removes the SIGTERM handler of JAX's distributed runtime, unless the job has other processes.

    That handler only records a preemption notice, which a single process never reads. The process
    count is known only once the backend has started, which takes seconds on a TPU. So the handler
    is removed first, and reinstalled through libc, since Python cannot refer to a C handler.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    set_native_handler = ctypes.CDLL(None).signal
    set_native_handler.argtypes = (ctypes.c_int, ctypes.c_void_p)
    set_native_handler.restype = ctypes.c_void_p
    jax_handler = set_native_handler(signal.SIGTERM, int(signal.SIG_DFL))
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    if jax.process_count() > 1:
        set_native_handler(signal.SIGTERM, jax_handler)


@contextlib.contextmanager
def defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Records stop signals instead of raising. A second Ctrl-C raises immediately.

    Yields:
        A function that returns whether to stop, which every process must call once per step. It
        returns True at the same step in all processes.
    """
    stop_requested = threading.Event()
    is_distributed = jax.process_count() > 1
    jax_handles_sigterm = is_distributed and jax.config.values["jax_enable_preemption_service"]
    signal_numbers = _list_deferred_signals(include_sigterm=not is_distributed)
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def request_stop(*_: object) -> None:
        stop_requested.set()
        # The other signals stay deferred: launchers and shells can send them twice.
        signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])
        if is_distributed:
            signal.raise_signal(signal.SIGTERM)

    for number in signal_numbers:
        signal.signal(number, request_stop)
    try:
        if jax_handles_sigterm:
            yield _has_reached_preemption_step
        else:
            yield stop_requested.is_set
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _list_deferred_signals(include_sigterm: bool) -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    signal_numbers = [signal.SIGINT]
    if include_sigterm:
        signal_numbers.append(signal.SIGTERM)
    # A closed terminal sends SIGHUP, which `nohup` sets to be ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal_numbers.append(signal.SIGHUP)
    return signal_numbers


def _has_reached_preemption_step() -> bool:
    """Returns whether this is the step at which all processes stop.

    JAX catches a SIGTERM in any process, and the processes agree on a future step in the
    background. The counter starts at 1 even in a resumed run, because that is the step they agree
    on after a SIGTERM during start-up.
    """
    return multihost_utils.reached_preemption_sync_point(next(_step_counter))
