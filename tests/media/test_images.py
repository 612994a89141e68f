"""Tests `read_image` and `write_image` against OpenCV, Pillow and tifffile."""

import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from jaxsr import UserError
from jaxsr.media import DecodedImage, read_image, write_image
from tests.support.helpers import crop_photo, load_with_pillow, save_with_pillow

SUFFIXES = ["png", "jpg", "webp", "tif", "bmp"]
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SECOND_FRAME_OPTIONS = {"save_all": True, "append_images": [Image.new("RGB", (7, 5))]}
OPENCV_CHANNEL_ORDERS = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_png_and_tiff_preserve_dtype_and_channels(tmp_path, rng, dtype, channel_count):
    # Values below 256 reveal a decoder that reduces 16 bits to 8.
    pixels = rng.integers(200, size=(5, 7, channel_count), dtype=dtype)
    for name in ("a.png", "a.tif"):
        write_image(tmp_path / name, DecodedImage(pixels))
        np.testing.assert_array_equal(read_image(tmp_path / name).pixels, pixels, strict=True)
    np.testing.assert_array_equal(np.atleast_3d(tifffile.imread(tmp_path / "a.tif")), pixels)
    actual = np.atleast_3d(cv2.imread(tmp_path / "a.png", cv2.IMREAD_UNCHANGED))
    expected = pixels[..., OPENCV_CHANNEL_ORDERS[channel_count]]
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB"])
def test_decoding_matches_pillow_despite_a_wrong_extension(tmp_path, suffix, mode):
    if mode == "P" and suffix == "jpg":  # JPEG has no palette mode.
        mode = "RGB"
    Image.fromarray(crop_photo(9, 11)).convert(mode).save(tmp_path / f"a.{suffix}")
    path = (tmp_path / f"a.{suffix}").rename(tmp_path / "[wrong] name.PNG")
    image = read_image(path)
    with Image.open(path) as reference:
        np.testing.assert_array_equal(image.rgb, reference.convert("RGB"))
    assert image.is_grayscale == (mode in ("1", "L") and suffix != "webp")


def test_16_bit_grayscale_is_scaled_to_8_bit_rgb(tmp_path):
    gray = crop_photo(5, 7)[..., 0]
    path = save_with_pillow(tmp_path / "a.png", gray.astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(path).rgb, np.dstack([gray] * 3))


def test_exif_orientation_rotates_the_pixels(tmp_path):
    path = save_with_pillow(tmp_path / "a.png", crop_photo(5, 7), exif=create_exif(orientation=6))
    np.testing.assert_array_equal(read_image(path).rgb, np.rot90(crop_photo(5, 7), -1))


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once_and_the_profile_is_preserved(tmp_path, suffix, orientation):
    input_path = tmp_path / f"input.{suffix}"
    output_path = tmp_path / f"output.{suffix}"
    exif = create_exif(orientation)
    save_with_pillow(input_path, crop_photo(16, 24), exif=exif, icc_profile=SRGB_PROFILE)
    image = read_image(input_path)
    with input_path.open("rb") as file, Image.open(file) as reference:
        np.testing.assert_array_equal(image.pixels, ImageOps.exif_transpose(reference))
    write_image(output_path, image)
    with Image.open(output_path) as output:
        assert output.info["icc_profile"] == SRGB_PROFILE
        mean_error = np.abs(np.int16(ImageOps.exif_transpose(output)) - image.pixels).mean()
    assert mean_error <= (3 if suffix == "jpg" else 0)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_is_converted_with_a_press_profile(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    white_cyan_magenta = np.uint8([[[0, 0, 0, 0], [255, 0, 0, 0], [0, 255, 0, 0]]])
    cmyk = white_cyan_magenta.repeat(8, axis=0).repeat(8, axis=1)
    Image.frombytes("CMYK", (24, 8), cmyk.tobytes()).save(path)
    # The colors on coated paper. Without a profile, cyan would be (0, 255, 255).
    expected = [[255, 255, 255], [0, 165, 230], [230, 0, 135]]
    np.testing.assert_allclose(read_image(path).pixels[4, 4::8], expected, atol=30)


@pytest.mark.parametrize("suffix", ["png", "webp", "tif", "gif"])
def test_file_with_several_frames_raises(tmp_path, suffix):
    path = save_with_pillow(tmp_path / f"a.{suffix}", crop_photo(5, 7), **SECOND_FRAME_OPTIONS)
    with pytest.raises(UserError, match=f"a.{suffix}: it has 2 frames"):
        read_image(path)


def test_embedded_previews_are_not_counted_as_frames(tmp_path):
    pixels = crop_photo(16, 24)
    mpo_path = save_with_pillow(tmp_path / "a.jpg", pixels, format="MPO", **SECOND_FRAME_OPTIONS)
    np.testing.assert_array_equal(read_image(mpo_path).pixels, load_with_pillow(mpo_path))
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(pixels)
        file.write(crop_photo(5, 6), subfiletype=1)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").pixels, pixels)


def test_float_samples_raise(tmp_path):
    path = save_with_pillow(tmp_path / "a.tif", np.ones((5, 7), np.float32))
    with pytest.raises(UserError, match="8 or 16 bits"):
        read_image(path)


def test_pixel_limit_is_checked_from_the_header(tmp_path):
    path = save_with_pillow(tmp_path / "a.png", crop_photo(5, 7))
    content = bytearray(path.read_bytes())
    # Replace the width, the height and the checksum of the IHDR chunk.
    content[16:24] = struct.pack(">II", 30_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UserError, match="30000x20000 is over the limit of 500 megapixels"):
        read_image(path)


@settings(max_examples=100)
@given(st.sampled_from(SUFFIXES), st.floats(0, 0.9))
def test_file_truncated_at_any_length_raises(tmp_path, suffix, fraction):
    path = save_with_pillow(tmp_path / f"a.{suffix}", crop_photo(40, 50))
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UserError, match=f"Cannot read .*a.{suffix}"):
        read_image(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated_file_is_reported_as_truncated(suffix, tmp_path):
    path = save_with_pillow(tmp_path / f"a.{suffix}", crop_photo(41, 58))
    content = path.read_bytes()
    for byte_count in (20, len(content) // 2, len(content) - 100):
        path.write_bytes(content[:byte_count])
        with pytest.raises(UserError, match=rf"a\.{suffix}: .*truncated"):
            read_image(path)


def test_corrupt_png_of_full_length_is_not_reported_as_truncated(tmp_path):
    path = save_with_pillow(tmp_path / "a.png", crop_photo(41, 58))
    content = path.read_bytes()
    path.write_bytes(content[:100] + bytes(500) + content[600:])
    with pytest.raises(UserError, match=r"a\.png: (?!.*truncated)"):
        read_image(path)


def test_opaque_image_can_be_written_to_a_format_without_alpha(tmp_path):
    rgb = crop_photo(5, 7)
    opaque_alpha = np.full((5, 7), 255, np.uint8)
    write_image(tmp_path / "a.bmp", DecodedImage(np.dstack([rgb, opaque_alpha]), SRGB_PROFILE))
    np.testing.assert_allclose(np.int16(load_with_pillow(tmp_path / "a.bmp")), rgb, atol=1)


def test_tiff_thumbnail_and_unspecified_channel_are_ignored(tmp_path):
    pixels = crop_photo(48, 64)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(pixels[::8, ::8], photometric="rgb", subfiletype=1)
        four_channels = np.dstack([pixels, np.zeros((48, 64), np.uint8)])
        file.write(four_channels, photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").pixels, pixels, strict=True)


def test_tiff_with_only_a_thumbnail_raises(tmp_path):
    tifffile.imwrite(tmp_path / "raw.tif", crop_photo(48, 64), subfiletype=1)
    with pytest.raises(UserError, match="only a preview"):
        read_image(tmp_path / "raw.tif")


def test_tiff_with_ycbcr_samples_raises(tmp_path):
    Image.fromarray(crop_photo(48, 64)).convert("YCbCr").save(tmp_path / "a.tif")
    with pytest.raises(UserError, match="holds YCbCr"):
        read_image(tmp_path / "a.tif")


@pytest.fixture
def jpeg_directory(tmp_path):
    """Holds a JPEG file, a copy with extra bytes before its scan, and a copy with missing bytes."""
    path = save_with_pillow(tmp_path / "original.jpg", crop_photo(200, 300), quality=95)
    content = path.read_bytes()
    (tmp_path / "extra_bytes.jpg").write_bytes(content.replace(b"\xff\xda", b"\0\0\xff\xda", 1))
    (tmp_path / "missing_bytes.jpg").write_bytes(content[:5000] + content[12000:])
    return tmp_path


def test_jpeg_with_extra_bytes_is_decoded(jpeg_directory):
    actual = read_image(jpeg_directory / "extra_bytes.jpg").pixels
    np.testing.assert_array_equal(actual, load_with_pillow(jpeg_directory / "original.jpg"))


def test_jpeg_with_missing_bytes_raises(jpeg_directory):
    with pytest.raises(UserError, match="Corrupt JPEG data"):
        read_image(jpeg_directory / "missing_bytes.jpg")


def test_concurrent_reads_do_not_share_errors(jpeg_directory):
    def is_readable(name):
        try:
            read_image(jpeg_directory / name)
        except UserError:
            return False
        return True

    with ThreadPoolExecutor(16) as pool:
        actual = list(pool.map(is_readable, ["extra_bytes.jpg", "missing_bytes.jpg"] * 30))
    assert actual == [True, False] * 30


def test_png_with_an_oversized_text_chunk_is_decoded(tmp_path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("xmp", "x" * 2_000_000, zip=True)
    path = save_with_pillow(tmp_path / "a.png", crop_photo(9, 11), pnginfo=metadata)
    assert read_image(path).rgb.shape == (9, 11, 3)


@pytest.mark.parametrize(
    ("stored_profile", "expected_profile"),
    [(SRGB_PROFILE + bytes(6), SRGB_PROFILE), (SRGB_PROFILE[:200], None)],
    ids=["padded", "truncated"],
)
def test_malformed_profile_is_trimmed_or_dropped(stored_profile, expected_profile, tmp_path):
    path = save_with_pillow(tmp_path / "a.jpg", crop_photo(9, 11), icc_profile=stored_profile)
    write_image(tmp_path / "b.png", read_image(path))
    with Image.open(tmp_path / "b.png") as output:
        assert output.info.get("icc_profile") == expected_profile
