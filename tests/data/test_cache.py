import gc
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from jaxsr import UserError, data
from jaxsr.data.cache import images as cache_module
from jaxsr.media import read_pixels
from tests.support.helpers import crop_photo, save_with_pillow

# Leases the entry of one image, reports it, and waits. It imports neither JAX nor libvips.
LEASING_PROCESS = """
import sys
from pathlib import Path
from jaxsr.data.cache.leases import Lease
lease = Lease(Path(sys.argv[1]), [Path(sys.argv[2])])
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_images(directory, count):
    return [
        save_with_pillow(directory / f"{seed}.png", crop_photo(41, 58, seed))
        for seed in range(count)
    ]


def list_entries(cache_root):
    return set(cache_root.rglob("*.npy"))


def test_each_file_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    decoded_paths = []

    def record_and_read(path):
        decoded_paths.append(path)
        return read_pixels(path)

    monkeypatch.setattr(cache_module, "read_pixels", record_and_read)
    path = save_with_pillow(tmp_path / "a.png", crop_photo(9, 7))
    for _ in range(2):
        np.testing.assert_array_equal(data.cache_images([path])[0].read_pixels(), crop_photo(9, 7))
    assert decoded_paths == [path]
    save_with_pillow(path, crop_photo(8, 11))
    (image,) = data.cache_images([path])
    np.testing.assert_array_equal(image.read_pixels(), crop_photo(8, 11))
    assert list(image.entry.parent.iterdir()) == [image.entry]


def test_a_truncated_entry_is_rebuilt(tmp_path):
    path = save_with_pillow(tmp_path / "a.png", crop_photo(9, 7))
    entry = data.cache_images([path])[0].entry
    entry.write_bytes(entry.read_bytes()[:-20])
    np.testing.assert_array_equal(data.cache_images([path])[0].read_pixels(), crop_photo(9, 7))


def test_one_error_lists_every_unreadable_file(tmp_path):
    content = save_with_pillow(tmp_path / "valid.jpg", crop_photo(64, 64)).read_bytes()
    (tmp_path / "truncated.jpg").write_bytes(content[: len(content) * 3 // 4])
    (tmp_path / "empty.png").touch()
    (tmp_path / "link.png").symlink_to(tmp_path / "missing.png")
    with pytest.raises(UserError, match=r"(?s)empty.png.*link.png.*truncated.jpg"):
        data.cache_images(data.find_images(tmp_path))


def test_paths_may_be_strings(tmp_path):
    path = tmp_path / "a.png"
    pixels = crop_photo(9, 7)
    data.write_image(str(path), data.DecodedImage(pixels))
    assert data.find_images(str(tmp_path)) == [path]
    np.testing.assert_array_equal(data.read_image(str(path)).pixels, pixels)
    np.testing.assert_array_equal(data.cache_images([str(path)])[0].read_pixels(), pixels)


def test_an_open_image_keeps_its_pixels_when_its_file_changes(cache_root, tmp_path):
    (path,) = write_images(tmp_path, 1)
    (old_image,) = data.cache_images([path])
    save_with_pillow(path, crop_photo(9, 7))
    (new_image,) = data.cache_images([path])
    np.testing.assert_array_equal(old_image.read_pixels(), crop_photo(41, 58))
    np.testing.assert_array_equal(new_image.read_pixels(), crop_photo(9, 7))


def test_a_lease_lasts_until_its_process_is_killed(cache_root, tmp_path):
    orphan_path, other_path = write_images(tmp_path, 2)
    entry = data.cache_images([orphan_path])[0].entry
    command = [sys.executable, "-c", LEASING_PROCESS, cache_root, entry]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        orphan_path.unlink()
        data.cache_images([other_path])
        assert entry.exists()
        process.kill()
    data.cache_images([other_path])
    assert not entry.exists()


def test_a_deleted_cache_is_rebuilt_only_from_unchanged_files(cache_root, tmp_path):
    paths = write_images(tmp_path, 3)
    unchanged, modified, deleted = data.cache_images(paths)
    shutil.rmtree(cache_root)
    save_with_pillow(paths[1], crop_photo(41, 58, seed=7))
    paths[2].unlink()
    for _ in range(2):  # From the file, then from the rebuilt entry.
        np.testing.assert_array_equal(unchanged.read_pixels(), crop_photo(41, 58))
    with pytest.raises(UserError, match=r"1.png.*has changed"):
        modified.read_pixels()
    with pytest.raises(UserError, match=r"2.png.*No such file"):
        deleted.read_pixels()


def test_entries_of_deleted_files_are_evicted(cache_root, tmp_path):
    paths = write_images(tmp_path / "hr", 4)
    entries = [image.entry for image in data.cache_images(paths)]
    for path in paths[:2]:
        path.unlink()
    data.cache_images(paths[3:])
    assert list_entries(cache_root) == set(entries[2:])
    assert len(list((cache_root / "decoded").iterdir())) == 2


def test_least_recently_used_entries_are_evicted_beyond_the_limit(
    cache_root, tmp_path, monkeypatch
):
    paths = write_images(tmp_path, 7)
    entries = [image.entry for image in data.cache_images(paths[:4])]
    for index, entry in enumerate(entries):
        os.utime(entry, (index, index))
    data.cache_images(paths[:1])
    monkeypatch.setenv("JAXSR_CACHE_LIMIT", str(int(2.5 * entries[0].stat().st_size)))
    open_entries = {image.entry for image in data.cache_images(paths[4:])}
    assert list_entries(cache_root) == {entries[0], entries[3]} | open_entries
    monkeypatch.setenv("JAXSR_CACHE_LIMIT", "invalid")
    with pytest.raises(UserError, match="JAXSR_CACHE_LIMIT=invalid"):
        data.cache_images(paths)


def test_entries_without_metadata_are_evicted_once_idle(cache_root, tmp_path):
    directory = cache_root / "decoded" / ("a" * 32)
    directory.mkdir(parents=True)
    for name in ("idle.npy", "recent.npy"):
        np.save(directory / name, crop_photo(9, 7))
    os.utime(directory / "idle.npy", (0, 0))
    data.cache_images(write_images(tmp_path, 1))
    assert list(directory.iterdir()) == [directory / "recent.npy"]


def test_a_file_replaced_with_the_same_size_and_mtime_is_decoded_again(cache_root, tmp_path):
    path = tmp_path / "a.bmp"
    for seed in range(2):
        os.utime(save_with_pillow(path, crop_photo(41, 58, seed)), (0, 0))
        np.testing.assert_array_equal(
            data.cache_images([path])[0].read_pixels(), crop_photo(41, 58, seed)
        )


def test_cached_images_can_be_sent_to_worker_processes(cache_root, tmp_path):
    (image,) = data.cache_images(write_images(tmp_path, 1))
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(image)).read_pixels(), crop_photo(41, 58)
    )


def test_clear_deletes_only_unused_images_and_programs(cli, cache_root, tmp_path):
    paths = write_images(tmp_path, 3)
    data.cache_images(paths)
    (open_image,) = data.cache_images(paths[:1])
    program = cache_root / "compiled" / "jit_step-cache"
    other_files = [cache_root / name for name in ("runs/a/0.npy", "downloads/a.pth")]
    other_files.append(cache_root / "decoded" / "user" / "0.npy")
    for path in [program, *other_files]:
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(200_000))
    assert "0.2 MB of compiled programs" in cli("cache").stdout
    assert "running jobs use" in cli("cache", "clear").stdout
    assert not program.exists()
    assert all(path.exists() for path in other_files)
    assert list_entries(cache_root) - set(other_files) == {open_image.entry}
    del open_image
    gc.collect()
    cli("cache", "clear", "--directory", cache_root)
    assert list_entries(cache_root) <= set(other_files)
