"""The interface between a worker process and the library that it times."""

from abc import ABC, abstractmethod

import numpy as np

Outputs = dict[str, np.ndarray]

FIRST_LOSS = "first_loss"
SECOND_LOSS = "second_loss"


class Job(ABC):
    """One case in one library.

    A worker calls `compile`, `compute_outputs(0)`, `compute_outputs(1)` and optionally `autotune`.
    Then it times `run`.

    Attributes:
        description: the library's version and device.
        on_gpu: whether the job runs on a GPU.
    """

    description: str
    on_gpu: bool = False

    @abstractmethod
    def compile(self) -> None:
        """Does the preparation that can overlap with that of other workers."""

    @abstractmethod
    def compute_outputs(self, call_index: int) -> Outputs:
        """Makes call 0 or 1, on the inputs that all workers share."""

    @abstractmethod
    def run(self) -> None:
        """Makes a later call. It may return before the device has finished."""

    def autotune(self) -> None:  # noqa: B027 (Optional.)
        """Does the preparation that needs exclusive use of the device."""

    def synchronize(self) -> None:  # noqa: B027 (Optional.)
        """Waits until the device has finished all calls."""

    def get_device_peak_bytes(self) -> int | None:
        """Returns the peak memory of the accelerator, or None on a CPU."""
        return None


def make_loss_output(call_index: int, loss: object) -> Outputs:
    """Returns the scalar `loss` under the key for call 0 or 1."""
    key = (FIRST_LOSS, SECOND_LOSS)[call_index]
    return {key: np.asarray(loss, np.float32)}
