from jaxsr._utils.files import RUN_MARKER
from jaxsr.media import find_images
from tests.support.helpers import crop_photo, save_with_pillow


def test_hidden_files_run_directories_and_link_cycles_are_skipped(tmp_path):
    expected_names = ["A.PNG", "b.JpG", "sub/é 1.bmp"]
    for name in [*expected_names, ".thumbnails/c.png", "run/pictures/d.png"]:
        save_with_pillow(tmp_path / name, crop_photo(4, 5))
    for name in ["Thumbs.db", ".DS_Store", "._A.PNG", "notes.txt", f"run/{RUN_MARKER}"]:
        (tmp_path / name).write_bytes(b"not an image")
    (tmp_path / "sub" / "cycle").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in expected_names]
