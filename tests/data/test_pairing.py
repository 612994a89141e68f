import cProfile
import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsr import UserError
from jaxsr.data.pairing import find_targets, pair_by_name
from tests.support.helpers import crop_photo, save_with_pillow


def touch_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [directory / name for name in names]


def pair_names(directory, target_names, input_names):
    """Creates empty files, pairs them at scale 4, and returns the input name of each target."""
    touch_files(directory / "hr", target_names)
    touch_files(directory / "lr", input_names)
    targets = find_targets(directory / "hr", 4)
    paths = pair_by_name(targets, directory / "lr", 4, inputs=True)
    return [path.relative_to(directory / "lr").as_posix() for path in paths]


@pytest.mark.parametrize(
    ("target_names", "expected", "other_names"),
    [
        (["baby.png"], ["babyx4.png"], ["babyx2.png", "babyface.png"]),
        (["baby.bmp"], ["Baby_RCAN_x4.PNG"], []),
        (["baby.png"], ["X4/baby.png"], ["X2/baby.png"]),
        (["img_001.png"], ["img_001_SRF_4_LR.png"], ["img_001_SRF_4_HR.png"]),
        (["img_001_SRF_4_HR.png", "img_001_SRF_4_LR.png"], ["img_001_SRF_4_LR.png"], []),
        (["a/1.png", "b/1.png"], ["a/1.png", "b/1.png"], []),
        (
            ["img.png", "img_1.png", "img_10.png"],
            ["img_x4.png", "img_1_x4.png", "img_10x4.png"],
            [],
        ),
        (["box2.png"], ["box2.png"], []),
    ],
)
def test_common_naming_conventions_are_paired(tmp_path, target_names, expected, other_names):
    assert pair_names(tmp_path, target_names, expected + other_names) == expected


@given(
    st.sets(st.from_regex(r"[a-c]{1,2}(_?[01]{1,2})?", fullmatch=True), min_size=1, max_size=8),
    st.sampled_from(["", "x4", "_x4", "_RCAN_x4", "_SRF_4_LR", "-out", "_4x"]),
)
def test_names_with_a_common_prefix_are_not_confused(tmp_path_factory, names, suffix):
    target_names = sorted(f"{name}.png" for name in names)
    input_names = [name.replace(".png", f"{suffix}.png") for name in target_names]
    assert pair_names(tmp_path_factory.mktemp("pairs"), target_names, input_names) == input_names


@pytest.mark.parametrize(
    ("target_names", "input_names", "message"),
    [
        (["a.png", "b.png"], ["a.png"], "matches b.png"),
        (["a.png"], ["a_EDSR.png", "a_RCAN.png"], "Both"),
        (["a.png"], ["ax2.png"], "named as x2"),
        (["a.png", "a.bmp"], ["a.png"], "matches both"),
    ],
)
def test_missing_or_ambiguous_inputs_raise(tmp_path, target_names, input_names, message):
    with pytest.raises(UserError, match=message):
        pair_names(tmp_path, target_names, input_names)


def count_calls(function):
    """Counts Python and C function calls, a measure of work that the machine's load cannot vary."""
    profile = cProfile.Profile()
    profile.runcall(function)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("layout", ["{0}{1}", "{0}/{1}", "{0}/{1}/frames"])
def test_pairing_work_is_linear_when_directories_repeat_names(layout, tmp_path):
    call_counts = []
    for size in (4, 8):
        names = [f"{layout.format(*indices)}/im.png" for indices in np.ndindex(size, size)]
        targets = touch_files(tmp_path / f"{size}/hr", names)
        lr_directory = tmp_path / f"{size}/lr/X4"
        expected = touch_files(lr_directory, names)
        find_inputs = functools.partial(pair_by_name, targets, lr_directory, 4, inputs=True)
        assert find_inputs() == expected
        call_counts.append(count_calls(find_inputs))
    assert call_counts[1] < 5 * call_counts[0]


def test_a_dataset_pairs_with_itself_when_directories_repeat_names(tmp_path):
    targets = touch_files(tmp_path, ["a/1.png", "b/1.png"])
    assert pair_by_name(targets, tmp_path, 4, inputs=False) == targets


@pytest.mark.parametrize(
    ("targets", "variants"),
    [
        (["city-2.png", "city_hr.png", "city_night.png", "city_slr.png"], []),
        (["a_HR.png", "a_box2.png"], ["a_LR4.png", "a_LRx2.png", "ax3.png", "a_RCAN_x4.png"]),
        (["a_GT.png", "b.png"], ["a_noisy.png", "a-blur.png"]),
        (["a_SRF_4_HR.png", "b_HR.png"], ["a_SRF_2_HR.png", "a_SRF_4_A+.png"]),
    ],
)
def test_only_tagged_variants_of_a_target_are_skipped(targets, variants, tmp_path):
    touch_files(tmp_path, targets + variants)
    assert [path.name for path in find_targets(tmp_path, 4)] == targets


def test_files_with_an_unknown_suffix_are_skipped_if_they_show_the_target(tmp_path, capsys):
    expected = []
    for directory, seed in [("a", 3), ("b", 4)]:
        hr = crop_photo(98, 134, seed)
        expected.append(save_with_pillow(tmp_path / directory / "city_hr.png", hr))
        save_with_pillow(tmp_path / directory / "city.png", hr[::2, ::2])
        save_with_pillow(tmp_path / directory / "city_low.png", hr[:96:4, :132:4])
        save_with_pillow(tmp_path / directory / "city_hazy.png", hr // 3 + 160)
    expected.append(save_with_pillow(tmp_path / "b/city_night.png", crop_photo(98, 134, seed=9)))
    assert find_targets(tmp_path, 4) == expected
    assert "Skipped 6 image(s)" in capsys.readouterr().err


def test_inputs_beside_their_targets_may_have_any_suffix(tmp_path):
    target, input_path = touch_files(tmp_path, ["a_gt.png", "a_rain.png"])
    assert find_targets(tmp_path, 1, paired_source=tmp_path) == [target]
    assert pair_by_name([target], tmp_path, 1, inputs=True) == [input_path]
