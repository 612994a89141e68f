"""Resolves a name, a URL or a path to a local file, and downloads it into the cache if needed."""

import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pooch
import requests

from jaxsr._utils.errors import UserError, prefix_errors, suggest_name
from jaxsr._utils.files import get_cache_directory, hash_text
from jaxsr.weights.checkpoint import read_checkpoint
from jaxsr.weights.published import BUNDLED_MODELS, PUBLISHED_MODELS, Download

RUN_MODEL_FILE = "model.safetensors"
"""The name of the model file in a run directory."""

Source = str | os.PathLike[str]
"""A file, a run directory, the name of a bundled or published model, or a URL."""

_HUB_URL = re.compile(
    r"hf://(?P<repo_id>[\w.-]+/[\w.-]+)(?:@(?P<revision>[\w.-]+))?/(?P<filename>.+)"
)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_TIMEOUT_SECONDS = 30


class _DownloadError(Exception):
    """A transfer failed. The message is its cause."""


def locate(source: Source) -> Path:
    """Returns the local file for `source`, after downloading it if it is not in the cache.

    Args:
        source: a file, a run directory, a bundled or published name, an HTTP URL or
            "hf://owner/repo[@revision]/file". A URL may end in "#sha256=HASH".

    Returns:
        The path of an existing file.
    """
    text = os.fspath(source)
    if re.match(r"(https?|hf)://", text):
        url, _, sha256 = text.partition("#sha256=")
        return _fetch_url(Download(url, sha256.lower()))
    path = Path(text).expanduser()
    if path.is_dir():
        path /= RUN_MODEL_FILE
    if path.is_file():
        return path
    if text in BUNDLED_MODELS:
        return BUNDLED_MODELS[text]
    published_name = find_published_name(source)
    if published_name is not None:
        download = PUBLISHED_MODELS[published_name]
        return _fetch_url(download, _get_mirror_url(download.url))
    message = f"There is no model at {path}."
    if re.fullmatch(r"[\w-]+", text):
        message += " " + suggest_name(text, [*BUNDLED_MODELS, *PUBLISHED_MODELS])
    raise UserError(message)


def find_published_name(source: Source) -> str | None:
    """Returns the key of `PUBLISHED_MODELS` that `source` spells, ignoring case and underscores."""
    if not isinstance(source, str):
        return None
    name = source.lower().replace("_", "-")
    return name if name in PUBLISHED_MODELS else None


def _get_mirror_url(url: str) -> str | None:
    mirror = os.environ.get("JAXSR_MIRROR")
    if not mirror:
        return None
    return f"{mirror.rstrip('/')}/{_get_file_name(url)}"


def _fetch_url(download: Download, mirror_url: str | None = None) -> Path:
    """Returns the cached copy of `download`, which is fetched from `mirror_url` if that is set."""
    # A directory for each URL and hash preserves the file name, which may state a scale.
    directory_name = hash_text(f"{download.url}#{download.sha256}")[:12]
    cache_key = f"{directory_name}/{_get_file_name(download.url)}"
    full_sha256 = download.sha256 if _SHA256.fullmatch(download.sha256) else None
    url = mirror_url or download.url
    cache = pooch.create(
        get_cache_directory(None, "downloads"),
        base_url="",
        registry={cache_key: full_sha256},
        urls={cache_key: url},
    )
    downloader = partial(_download_and_verify, expected_sha256=download.sha256)
    try:
        with prefix_errors(url):
            return Path(cache.fetch(cache_key, downloader=downloader))
    except _DownloadError as error:
        raise UserError(
            f"Could not download {url} ({error}). Check the URL and the connection, "
            "or download the file another way and pass its path."
        ) from None


def _download_and_verify(url: str, temp_path: str, cache: Any, *, expected_sha256: str) -> None:
    """Downloads `url` for Pooch, which moves `temp_path` into the cache only if this returns."""
    if url.startswith("hf://"):
        hub_sha256 = _download_from_hub(url, Path(temp_path))
        expected_sha256 = expected_sha256 or hub_sha256
    else:
        _download_over_http(url, temp_path, cache)
    read_checkpoint(Path(temp_path))  # Without a hash, an error page would stay in the cache.
    actual_sha256 = pooch.file_hash(temp_path)
    if not actual_sha256.startswith(expected_sha256):
        raise UserError(
            f"The download was discarded: its SHA-256 is {actual_sha256}, not {expected_sha256}."
        )


def _download_over_http(url: str, temp_path: str, cache: Any) -> None:
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=_TIMEOUT_SECONDS)
    try:
        downloader(url, temp_path, cache)
    except requests.RequestException as error:
        if error.response is None:  # A connection error's message is a nested repr.
            raise _DownloadError(type(error).__name__) from error
        raise _DownloadError(error) from error


def _download_from_hub(url: str, temp_path: Path) -> str:
    """Downloads an `hf://` URL, and returns the SHA-256 that the hub lists, or an empty string."""
    import huggingface_hub

    match = _HUB_URL.fullmatch(url)
    if match is None:
        raise UserError("Write a Hugging Face file as hf://owner/repo/file.")
    location: dict[str, Any] = match.groupdict()
    location["filename"] = unquote(urlsplit(match["filename"]).path)
    location["endpoint"] = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
    with tempfile.TemporaryDirectory(dir=temp_path.parent) as directory:
        try:
            http_url = huggingface_hub.hf_hub_url(**location)
            metadata = huggingface_hub.get_hf_file_metadata(http_url, timeout=_TIMEOUT_SECONDS)
            downloaded_path = huggingface_hub.hf_hub_download(**location, local_dir=directory)
        except Exception as error:  # The errors of its HTTP and Xet clients share no base class.
            first_line = str(error).partition("\n")[0]
            raise _DownloadError(f"{type(error).__name__}: {first_line}") from error
        Path(downloaded_path).replace(temp_path)
    # The ETag of a large file is its SHA-256; that of a small file is a Git object id.
    etag = metadata.etag or ""
    return etag if _SHA256.fullmatch(etag) else ""


def _get_file_name(url: str) -> str:
    """Returns the last component of the path in `url`, reduced to a safe file name."""
    name = urlsplit(url).path.rpartition("/")[2]
    return re.sub(r"[^\w.-]", "_", name)[-100:].lstrip(".") or "model"
