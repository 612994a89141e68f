"""Prefetches training batches, and transfers them to the devices."""

from typing import Any

import grain
import jax
from jax.sharding import NamedSharding

from jaxsr.data.patches import PatchBatches
from jaxsr.distributed.collectives import synchronize_errors
from jaxsr.training.step import Batch

READ_OPTIONS = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)
"""How many threads read batches, and how many batches they read ahead."""

_MAX_BATCH_COUNT = 2**62


class BatchStream:
    """Reads this process's rows of each batch in background threads, and puts them on its devices.

    With several processes, a read error is deferred to `raise_deferred_error`, because the others
    would block in the step's all-reduce if this one left the loop. Until then the stream repeats
    its last batch, so the state from those steps must be discarded.

    Args:
        batches: the batches of the whole run.
        start_index: the index of the first batch to read.
        sharding: divides the rows of a batch among all devices.
    """

    def __init__(self, batches: PatchBatches, start_index: int, sharding: NamedSharding) -> None:
        local_rows = _list_local_rows(sharding, batches.batch_size)

        def load_batch(index: int) -> Batch:
            local_batch = batches.read_rows(index, local_rows)
            return jax.make_array_from_process_local_data(sharding, local_batch)

        dataset = grain.MapDataset.range(start_index, _MAX_BATCH_COUNT).map(load_batch)
        self._iterator = iter(dataset.to_iter_dataset(READ_OPTIONS))
        self._last_batch: Any = None
        self._deferred_error: Exception | None = None

    def read_batch(self) -> Batch:
        """Waits for the next batch. Every process must call it."""
        if self._last_batch is None:  # There is no batch to repeat yet.
            with synchronize_errors():
                self._last_batch = next(self._iterator)
        elif self._deferred_error is None:
            try:
                self._last_batch = next(self._iterator)
            except Exception as error:
                if jax.process_count() == 1:
                    raise
                self._deferred_error = error
        return self._last_batch

    def raise_deferred_error(self) -> None:
        """Raises the read error of any process in every process. Every process must call it."""
        with synchronize_errors():
            if self._deferred_error is not None:
                raise self._deferred_error

    def close(self) -> None:
        """Stops the background threads."""
        self._iterator.close()


def _list_local_rows(sharding: NamedSharding, batch_size: int) -> list[int]:
    """Returns the indices of the rows of a batch that lie on this process's devices."""
    device_indices: Any = sharding.addressable_devices_indices_map((batch_size,))
    rows: list[int] = []
    for (row_slice,) in device_indices.values():
        rows.extend(range(batch_size)[row_slice])
    return sorted(rows)
