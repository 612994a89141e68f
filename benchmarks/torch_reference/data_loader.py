"""Times BasicSR's paired data loader, for `benchmarks.speed.data_loader`."""

import sys
import time

from basicsr.data.paired_image_dataset import PairedImageDataset
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.speed.harness.memory import get_peak_resident_bytes


def main(
    hr_directory: str, lr_directory: str, batch_size: int, worker_count: int, seconds: float
) -> None:
    """Loads batches for `seconds`, and prints the patches per second and the peak bytes."""
    options = {
        "dataroot_gt": hr_directory,
        "dataroot_lq": lr_directory,
        "io_backend": {"type": "disk"},
        "phase": "train",
        "scale": 4,
        "gt_size": 192,
        "use_hflip": True,
        "use_rot": True,
    }
    dataset = PairedImageDataset(options)
    sampler = RandomSampler(dataset, replacement=True, num_samples=10**6)
    loader = DataLoader(dataset, batch_size, sampler=sampler, num_workers=worker_count)
    timestamps = []
    for batch_count, _ in enumerate(loader, start=1):
        if batch_count % worker_count == 0:  # The workers finish their batches simultaneously.
            timestamps.append(time.perf_counter())
            if timestamps[-1] - timestamps[0] > seconds:
                break
    patch_count = batch_size * worker_count * (len(timestamps) - 1)
    print(patch_count / (timestamps[-1] - timestamps[0]), get_peak_resident_bytes())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5]))
