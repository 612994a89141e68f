"""These tests need TensorFlow and TFDS, which `.ci/run` installs after the other tests."""

import socket
import zipfile

import pytest

from jaxsr.ops.host_resize import downscale_image
from tests.support.helpers import crop_photo, save_with_pillow


@pytest.fixture
def tfds(monkeypatch):
    """Returns the TFDS module. The test fails on any network connection."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setattr(
        socket.socket, "connect", lambda _, address: pytest.fail(f"Connected to {address}")
    )
    pytest.importorskip("tensorflow", reason="TensorFlow is not installed")
    tfds = pytest.importorskip("tensorflow_datasets", reason="TFDS is not installed")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    return tfds


@pytest.fixture
def div2k(tfds, tmp_path, monkeypatch):
    """Replaces DIV2K's downloads with small local archives. Returns their targets by split."""
    targets_by_split = {
        "train": [crop_photo(48, 60 + 4 * seed, seed) for seed in (3, 4, 5)],
        "valid": [crop_photo(52, 44, seed=6)],
    }
    temp_path = tmp_path / "image.png"
    for split, targets in targets_by_split.items():
        with (
            zipfile.ZipFile(tmp_path / f"DIV2K_{split}_HR.zip", "w") as hr_archive,
            zipfile.ZipFile(tmp_path / f"DIV2K_{split}_LR_bicubic_X4.zip", "w") as lr_archive,
        ):
            for index, hr in enumerate(targets):
                save_with_pillow(temp_path, hr)
                hr_archive.write(temp_path, f"DIV2K_{split}_HR/{index:04}.png")
                save_with_pillow(temp_path, downscale_image(hr, 4))
                lr_archive.write(temp_path, f"DIV2K_{split}_LR_bicubic/X4/{index:04}x4.png")

    def extract_local_archives(manager, urls):
        return manager.extract({key: tmp_path / url.split("/")[-1] for key, url in urls.items()})

    manager_class = tfds.download.DownloadManager
    monkeypatch.setattr(manager_class, "download_and_extract", extract_local_archives)
    return targets_by_split
