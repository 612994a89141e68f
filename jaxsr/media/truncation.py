"""Detects truncated image files, for which decoders report unrelated errors."""

import mmap
import re
import struct
from pathlib import Path

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK_OVERHEAD_BYTES = 12
_JPEG_START_OF_IMAGE = b"\xff\xd8"
_JPEG_START_OF_SCAN = b"\xff\xda"
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_RIFF_HEADER_BYTES = 8
_TIFF_SIGNATURE = re.compile(rb"II[*+]\0|MM\0[*+]")
# The `struct` formats of the first directory's offset and of its tag count, and a tag's bytes.
_TIFF_LAYOUT = ("4xI", "H", 12)
_BIGTIFF_LAYOUT = ("8xQ", "Q", 20)


def is_truncated(path: Path) -> bool:
    """Returns whether a PNG, JPEG, WebP, BMP or TIFF file is shorter than its structure states."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:8] == _PNG_SIGNATURE:
                return _is_png_truncated(data)
            if data[:2] == _JPEG_START_OF_IMAGE:
                return data.rfind(_JPEG_END_OF_IMAGE) <= data.rfind(_JPEG_START_OF_SCAN)
            if data[:4] == b"RIFF":
                return len(data) < _RIFF_HEADER_BYTES + int.from_bytes(data[4:8], "little")
            if data[:2] == b"BM" and not any(data[6:10]):
                return len(data) < int.from_bytes(data[2:6], "little")
            return bool(_TIFF_SIGNATURE.match(data[:4])) and _is_tiff_truncated(path, data)
    except (OSError, ValueError):  # It is missing, unreadable or empty.
        return False


def _is_png_truncated(data: mmap.mmap) -> bool:
    offset = len(_PNG_SIGNATURE)
    while offset + _PNG_CHUNK_OVERHEAD_BYTES <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            return False
        offset += _PNG_CHUNK_OVERHEAD_BYTES + length
    return data[-8:-4] != b"IEND"  # With that chunk, a length field is corrupt instead.


def _is_tiff_truncated(path: Path, data: mmap.mmap) -> bool:
    import tifffile  # Slow to import, and most files are not TIFFs.

    byte_order = "<" if data[:2] == b"II" else ">"
    is_bigtiff = b"+" in data[2:4]
    offset_format, count_format, tag_bytes = _BIGTIFF_LAYOUT if is_bigtiff else _TIFF_LAYOUT
    try:
        (directory_offset,) = struct.unpack_from(byte_order + offset_format, data)
        (tag_count,) = struct.unpack_from(byte_order + count_format, data, directory_offset)
        if directory_offset + tag_count * tag_bytes > len(data):
            return True
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            strips = zip(page.dataoffsets, page.databytecounts, strict=False)
            return any(offset + byte_count > len(data) for offset, byte_count in strips)
    except (struct.error, OverflowError):
        return True
    except IndexError:  # It has no page.
        return False
