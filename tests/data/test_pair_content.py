import cv2
import numpy as np
import pytest

from jaxsr import UserError, data
from tests.support.helpers import crop_photo, save_with_pillow

SEEDS = range(12)


def downscale_by_two(image):
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def to_uint8(values):
    return np.rint(values).clip(0, 255).astype(np.uint8)


def compress_as_jpeg(image):
    _, content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 8])
    return cv2.imdecode(content, cv2.IMREAD_COLOR)


def open_pairs(inputs, targets, **options):
    return data.Reader(2, **options).open_pairs([(inputs, targets)])


DEGRADATIONS = {
    "noise": lambda lr, rng: to_uint8(lr + rng.normal(0, 50, lr.shape)),
    "blur": lambda lr, _: cv2.GaussianBlur(lr, (0, 0), 3),
    "motion": lambda lr, _: cv2.filter2D(lr, -1, np.eye(9) / 9),
    "jpeg": lambda lr, _: compress_as_jpeg(lr),
    "color": lambda lr, _: to_uint8(255 * (lr / 255) ** 2.2 * np.array([[[0.5, 1, 1.3]]])),
    "low light": lambda lr, rng: to_uint8(0.08 * lr + rng.normal(0, 4, lr.shape)),
    "shift": lambda lr, _: np.pad(lr, ((3, 0), (0, 2), (0, 0)), "edge")[:-3, 2:],
    "gray 12-bit": lambda lr, _: lr[..., 1] * np.uint16(16),
}


@pytest.fixture(scope="module")
def targets():
    return [crop_photo(98, 134, seed) for seed in SEEDS]


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_degraded_pairs_are_accepted(name, targets, rng):
    inputs = [DEGRADATIONS[name](downscale_by_two(hr), rng) for hr in targets]
    assert len(open_pairs(inputs, targets)) == len(targets)


def test_flat_targets_with_noisy_inputs_are_accepted(rng):
    targets = [to_uint8(rng.normal(value, 1, (98, 134, 3))) for value in (0, 90, 255)]
    inputs = [DEGRADATIONS["noise"](downscale_by_two(hr), rng) for hr in targets]
    assert len(open_pairs(inputs, targets)) == len(targets)


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_shifted_indices_are_rejected_under_any_degradation(name, targets, rng):
    inputs = [DEGRADATIONS[name](downscale_by_two(hr), rng) for hr in targets]
    with pytest.raises(UserError, match=r"input \d+ does not show image \d+"):
        open_pairs(inputs[1:], targets[:-1])


def test_shifted_names_are_rejected_on_every_start(targets, tmp_path):
    for index, hr in enumerate(targets[:4]):
        save_with_pillow(tmp_path / f"hr/{index}.png", hr)
        save_with_pillow(tmp_path / f"lr/{(index + 1) % 4}x2.png", downscale_by_two(hr))
    for _ in range(2):
        with pytest.raises(UserError, match=r"2x2.png does not show \S+2.png, but \S+1.png"):
            open_pairs(tmp_path / "lr", tmp_path / "hr")
    assert len(open_pairs(tmp_path / "lr", tmp_path / "hr", check_pairs=False)) == 4


def test_one_replaced_input_is_rejected_after_the_dataset_has_passed(targets, tmp_path):
    for index, hr in enumerate(targets[:5]):
        save_with_pillow(tmp_path / f"hr/{index}.png", hr)
        save_with_pillow(tmp_path / f"lr/{index}.png", downscale_by_two(hr))
    open_pairs(tmp_path / "lr", tmp_path / "hr")
    save_with_pillow(tmp_path / "lr/3.png", downscale_by_two(targets[9]))
    with pytest.raises(UserError, match=r"1 of 5 .*\n\S+3.png does not show"):
        open_pairs(tmp_path / "lr", tmp_path / "hr")


def test_video_frames_shifted_by_one_are_rejected():
    scene = crop_photo(98, 150)
    frames = [scene[:, left : left + 134] for left in range(0, 12, 2)]
    inputs = [downscale_by_two(frame) for frame in frames]
    assert len(open_pairs(inputs, frames)) == len(frames)
    with pytest.raises(UserError, match="input 0 does not show image 0, but image 1"):
        open_pairs(inputs[1:], frames[:-1])


def test_a_dropped_frame_near_the_end_of_a_clip_is_rejected():
    scene = crop_photo(98, 160, seed=ord("b"))
    frames = [scene[:, left : left + 134] for left in range(0, 26, 2)]
    inputs = [downscale_by_two(frame) for frame in frames[:8] + frames[9:]]
    with pytest.raises(UserError, match="3 of 12"):
        open_pairs(inputs, frames[:-1])


def test_one_shifted_clip_among_several_is_rejected(tmp_path):
    for clip, frame_offset in [("a", 0), ("b", 1), ("c", 0)]:
        scene = crop_photo(98, 150, seed=ord(clip))
        frames = [scene[:, left : left + 134] for left in range(0, 12, 2)]
        for index in range(5):
            lr = downscale_by_two(frames[index + frame_offset])
            save_with_pillow(tmp_path / f"hr/{clip}/{index}.png", frames[index])
            save_with_pillow(tmp_path / f"lr/{clip}/{index}.png", lr)
    with pytest.raises(UserError, match=r"4 of 15 .*\n\S+b/0.png does not show \S+0.png, but"):
        open_pairs(tmp_path / "lr", tmp_path / "hr")
