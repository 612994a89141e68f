"""Reads the header fields that libvips does not report: PNG frame counts and TIFF page roles."""

from pathlib import Path
from typing import NamedTuple

from PIL.PngImagePlugin import ChunkStream

_PNG_SIGNATURE_BYTES = 8
_PNG_CHECKSUM_BYTES = 4
_TIFF_JPEG_COMPRESSIONS = (6, 7)  # Their decoder converts YCbCr to RGB.


class TiffPage(NamedTuple):
    """The main image of a TIFF file.

    Attributes:
        page_index: its index in the file.
        unused_channel_count: the number of trailing channels that are neither color nor alpha.
    """

    page_index: int
    unused_channel_count: int


def check_single_frame(frame_count: int) -> None:
    """Raises a `ValueError` for an animation or a document with several pages."""
    if frame_count > 1:
        raise ValueError(f"it has {frame_count} frames or pages. Save each as a file of its own.")


def count_png_frames(path: Path) -> int:
    """Returns the frame count of a PNG file: 1, unless it is animated.

    It does not parse the metadata chunks, because Pillow rejects a file in which one is invalid.
    """
    with path.open("rb") as file:
        file.seek(_PNG_SIGNATURE_BYTES)
        while True:
            chunk_type, data_offset, data_length = ChunkStream(file).read()
            if chunk_type == b"IDAT":  # The animation control chunk precedes the image data.
                return 1
            if chunk_type == b"acTL":
                return int.from_bytes(file.read(4))
            file.seek(data_offset + data_length + _PNG_CHECKSUM_BYTES)


def find_main_tiff_page(path: Path) -> TiffPage:
    """Returns the only page of a TIFF file that is not a thumbnail.

    Raises:
        ValueError: there is no such page, there are several, or it has raw YCbCr samples.
    """
    import tifffile  # Slow to import, and most files are not TIFFs.

    with tifffile.TiffFile(path) as file:
        all_pages = [page.aspage() for page in file.pages]
        pages = [page for page in all_pages if not page.is_reduced]
    if not pages:
        raise ValueError("it shows only a preview, as camera raw files do. Export it first.")
    check_single_frame(len(pages))
    (page,) = pages
    is_ycbcr = page.photometric == tifffile.PHOTOMETRIC.YCBCR
    if is_ycbcr and page.compression not in _TIFF_JPEG_COMPRESSIONS:
        raise ValueError("it holds YCbCr samples. Save it as RGB.")
    unused_channel_count = len(page.extrasamples)
    if page.extrasamples and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED:
        unused_channel_count -= 1  # The first extra channel is alpha.
    return TiffPage(page.index, unused_channel_count)
