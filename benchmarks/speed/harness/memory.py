"""Measures the memory of the current process."""

import resource
import sys
from pathlib import Path


def get_peak_resident_bytes() -> int:
    """Returns the peak resident set size of this process."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` is inherited from the parent process.
    status = Path("/proc/self/status").read_text()
    kibibytes = status.split("VmHWM:")[1].split()[0]
    return int(kibibytes) * 1024
