import numpy as np
import pytest

from jaxsr import UserError, data
from tests.support.helpers import crop_photo, save_with_pillow

NAMES = ["b/z.png", "b/é 写真.png", "a/1.png"]


@pytest.fixture
def paths(tmp_path):
    save_with_pillow(tmp_path / "a/unlisted.png", crop_photo(9, 7))
    return [
        save_with_pillow(tmp_path / name, crop_photo(9, 7, seed)) for seed, name in enumerate(NAMES)
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\n".join(NAMES), "utf-8"),
        ("\r\n".join(["# Photos", "", *(f" {name} " for name in NAMES), NAMES[0]]), "utf-8-sig"),
        ("\r\n".join(f'"{name}"' for name in NAMES).replace("/", "\\"), "utf-16"),
    ],
    ids=["plain", "comments and a duplicate", "Windows"],
)
def test_listed_images_are_opened_in_order(text, encoding, paths, tmp_path):
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    images = data.Reader(2).open_images(tmp_path / "list.txt")
    assert [image.source for image in images] == paths
    np.testing.assert_array_equal(images[1].read_pixels(), crop_photo(9, 7, seed=1))


def test_a_list_may_hold_absolute_paths_and_paths_from_the_working_directory(
    paths, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a/list.txt").write_text(f"{paths[2]}\nb\n")
    assert data.find_images("a/list.txt") == [paths[2], *paths[:2]]


def test_two_lists_pair_by_name(tmp_path):
    for directory, names, size in [("hr", "12", 8), ("lr", "21", 4)]:
        listed = [
            save_with_pillow(tmp_path / directory / f"{name}.png", crop_photo(size, size))
            for name in names
        ]
        (tmp_path / f"{directory}.txt").write_text("\n".join(map(str, listed)))
    pairs = data.Reader(2).open_pairs([(tmp_path / "lr.txt", tmp_path / "hr.txt")])
    assert [lr.source.stem + hr.source.stem for lr, hr in pairs] == ["11", "22"]


@pytest.mark.parametrize(
    ("text", "message"), [("a/1.png\n\na/2.png", "line 3, 'a/2.png'"), ("\n", "lists no images")]
)
def test_an_invalid_list_names_the_cause(text, message, paths, tmp_path):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        data.Reader(2).open_images(tmp_path / "list.txt")
