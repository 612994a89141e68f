"""Host work on all cores, with bounded memory."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from jaxsr import memory

Item = TypeVar("Item")
Result = TypeVar("Result")

_MEMORY_FRACTION = 1 / 16  # Of the host's free memory, for each stage of a pipeline.


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    estimate_bytes: Callable[[Item], float],
) -> Iterator[Result]:
    """Applies `function` to `items` on one thread per core.

    Args:
        function: called on each item.
        items: read on the calling thread, at most one per core ahead of the results.
        estimate_bytes: returns the memory that an item needs until its result is yielded. Items
            that exceed the budget are processed one at a time.

    Yields:
        The result for each item, in order.
    """
    thread_count = get_core_count()
    max_bytes = _MEMORY_FRACTION * memory.get_available_host_memory()
    pending: collections.deque[tuple[Future[Result], float]] = collections.deque()

    def is_full(new_bytes: float) -> bool:
        pending_bytes = sum(item_bytes for _, item_bytes in pending)
        return len(pending) >= thread_count or pending_bytes + new_bytes > max_bytes

    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            item_bytes = estimate_bytes(item)
            finished: collections.deque[Future[Result]] = collections.deque()
            while pending and is_full(item_bytes):
                finished.append(pending.popleft()[0])
                finished[-1].exception()  # Waits; `result` raises the exception below.
            # Submitted first, so that it runs while the caller uses the finished results.
            pending.append((executor.submit(function, item), item_bytes))
            while finished:
                yield finished.popleft().result()
        while pending:
            yield pending.popleft()[0].result()


def get_core_count() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
