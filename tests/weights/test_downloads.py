"""HTTP requests go to a loopback server that each test starts, and the hub client is mocked."""

import hashlib
import http.server
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import jax
import numpy as np
import pytest

import jaxsr
from jaxsr.weights import PUBLISHED_MODELS, load_lpips, load_vgg, perceptual, to_state_dict
from jaxsr.weights.torch.writer import serialize_state_dict
from tests.support.helpers import build_random_model
from tests.support.perceptual_weights import create_lpips_head_tensors, create_vgg_tensors

MODEL = build_random_model("SRVGGNetCompact", channels=2, blocks=1)


def serialize_model(model):
    return serialize_state_dict(to_state_dict(model), {}, "params")


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    state = SimpleNamespace(files={}, requests=[], missing_bytes=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            content = state.files.get(self.path, b"")
            self.send_response(200 if self.path in state.files else 404)
            self.send_header("Content-Length", len(content) + state.missing_bytes)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        state.url = f"http://127.0.0.1:{http_server.server_port}"
        for variable in ("JAXSR_MIRROR", "HF_ENDPOINT"):
            monkeypatch.setenv(variable, state.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("JAXSR_CACHE", str(tmp_path))
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        http_server.shutdown()


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Replaces the two functions of `huggingface_hub` that make requests. `files` is by URL."""
    state = SimpleNamespace(files={}, etag="a" * 40)

    def get_metadata(url, **_):
        if url not in state.files:
            raise OSError("404 Client Error")
        return SimpleNamespace(etag=state.etag)

    def download(*, local_dir, **location):
        path = Path(local_dir, location["filename"])
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(state.files[huggingface_hub.hf_hub_url(**location)])
        return str(path)

    for name, function in {
        "get_hf_file_metadata": get_metadata,
        "hf_hub_download": download,
    }.items():
        replacement = mock.create_autospec(getattr(huggingface_hub, name), side_effect=function)
        monkeypatch.setattr(huggingface_hub, name, replacement)
    return state


@pytest.fixture
def publish(server, monkeypatch):
    """Serves bytes as a published file, with their own hash in place of the real one."""

    def serve_file(name, content):
        download = PUBLISHED_MODELS[name]
        server.files["/" + download.url.rpartition("/")[2]] = content
        digest = compute_sha256(content)[: len(download.sha256)]
        monkeypatch.setitem(PUBLISHED_MODELS, name, download._replace(sha256=digest))

    return serve_file


def list_cached_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_published_model_is_downloaded_once_and_again_if_damaged(server, publish, tmp_path, capsys):
    publish("realesrgan-x4plus", serialize_model(MODEL))
    for name in ("realesrgan-x4plus", "RealESRGAN_x4plus"):
        np.testing.assert_array_equal(jaxsr.load(name).tail.bias[...], MODEL.tail.bias[...])
    assert server.requests == ["/RealESRGAN_x4plus.pth"]
    assert "100%" in capsys.readouterr().err
    list_cached_files(tmp_path)[0].write_bytes(b"damaged")
    assert jaxsr.load("realesrgan-x4plus").scale == 4
    assert len(server.requests) == 2


@pytest.mark.parametrize("name", ["realesrgan-x4plus", "edsr-baseline-x2"], ids=["hash", "prefix"])
def test_file_with_another_hash_is_discarded(server, tmp_path, name):
    server.files["/" + PUBLISHED_MODELS[name].url.rpartition("/")[2]] = serialize_model(MODEL)
    with pytest.raises(jaxsr.UserError, match="discarded: its SHA-256"):
        jaxsr.load(name)
    assert not list_cached_files(tmp_path)


def test_failures_leave_nothing_in_the_cache(server, publish, tmp_path):
    with pytest.raises(jaxsr.UserError, match=r"Could not download.*404"):
        jaxsr.load("rcan-x2")
    publish("rcan-x2", b"<html>Sign in</html>")
    with pytest.raises(jaxsr.UserError, match="HTML page"):
        jaxsr.load("rcan-x2")
    publish("rcan-x2", serialize_model(MODEL))
    server.missing_bytes = 9
    with pytest.raises(jaxsr.UserError, match="Could not download"):
        jaxsr.load("rcan-x2")
    assert not list_cached_files(tmp_path)


def test_url_is_checked_against_its_hash_fragment(server):
    content = serialize_model(MODEL)
    server.files["/sub/x.pth"] = content
    url = f"{server.url}/sub/x.pth#sha256="
    assert jaxsr.load(url + compute_sha256(content)).scale == 4
    for wrong_hash in ("0" * 64, "0" * 8):  # Although the file is now in the cache.
        with pytest.raises(jaxsr.UserError, match="discarded"):
            jaxsr.load(url + wrong_hash)


def test_hub_file_is_checked_against_its_etag_and_cached(server, hub, tmp_path):
    content = serialize_model(MODEL)
    url = f"{server.url}/me/sr/resolve/v2/sub/x.pth"
    hub.files[url] = content
    hub.etag = compute_sha256(b"other")
    with pytest.raises(jaxsr.UserError, match="discarded"):
        jaxsr.load("hf://me/sr@v2/sub/x.pth")
    assert not list_cached_files(tmp_path)
    hub.etag = compute_sha256(content)
    assert jaxsr.load("hf://me/sr@v2/sub/x.pth").scale == 4
    hub.files.clear()
    assert jaxsr.load("hf://me/sr@v2/sub/x.pth").scale == 4
    assert [path.name for path in list_cached_files(tmp_path)] == ["x.pth"]


def test_a_hub_file_name_may_be_copied_from_a_browser(server, hub):
    tensors = create_vgg_tensors(19)
    url = f"{server.url}/me/vgg/resolve/main/a%20b.pth"
    hub.files[url] = serialize_state_dict(tensors, {}, None)
    assert load_vgg("hf://me/vgg/a%20b.pth?download=true").depth == 19


def test_default_vgg_is_downloaded_from_the_hub(server, hub):
    with pytest.raises(jaxsr.UserError, match=r"Could not download.*404"):
        load_vgg()
    tensors = create_vgg_tensors(19)
    url = f"{server.url}/timm/vgg19.tv_in1k/resolve/main/model.safetensors"
    hub.files[url] = serialize_state_dict(tensors, {}, None)
    bias = load_vgg().stages[4][3].bias[...]
    np.testing.assert_array_equal(bias, np.float32(tensors["features.34.bias"]))


def test_lpips_heads_with_another_hash_are_discarded(server, save_tensors, monkeypatch):
    server.files["/vgg.pth"] = serialize_state_dict(create_lpips_head_tensors(), {}, None)
    hash_fragment = perceptual.LPIPS_HEADS_URL.partition("#")[2]
    monkeypatch.setattr(perceptual, "LPIPS_HEADS_URL", f"{server.url}/vgg.pth#{hash_fragment}")
    with pytest.raises(jaxsr.UserError, match="SHA-256"):
        load_lpips(save_tensors(create_vgg_tensors(16)))


@pytest.mark.parametrize(("denoise", "factor"), [(None, 2), (0, 3), (0.75, 1.5), (1, 1)])
def test_denoise_strength(publish, denoise, factor):
    publish("realesr-general-x4v3", serialize_model(MODEL))
    publish("realesr-general-wdn-x4v3", serialize_model(jax.tree.map(lambda x: 3 * x, MODEL)))
    model = jaxsr.load("realesr-general-x4v3", denoise=denoise)
    np.testing.assert_allclose(model.tail.bias[...], factor * MODEL.tail.bias[...], rtol=1e-6)


def test_published_name_supplies_the_settings(publish, fixture_directory):
    publish(
        "edsr-large-x2", (fixture_directory / "torchsr_edsr.pth").read_bytes()
    )  # Random weights.
    assert jaxsr.models.get_model_config(jaxsr.load("edsr-large-x2"))["residual_scale"] == 0.1


def test_invalid_arguments_raise_before_any_download(server):
    with pytest.raises(jaxsr.UserError, match="Did you mean 'realesrgan-x4plus'"):
        jaxsr.load("realesrgan-x4plu")
    with pytest.raises(jaxsr.UserError, match="is for realesr-general-x4v3"):
        jaxsr.load("realesrgan-x4plus", denoise=0.5)
    with pytest.raises(jaxsr.UserError, match="hf://owner/repo/file"):
        jaxsr.load("hf://me/sr")
    assert not server.requests
