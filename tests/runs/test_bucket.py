"""Run directories in a bucket, which fsspec's in-memory file system simulates."""

import re
import time
import uuid
from pathlib import Path

import fsspec
import pytest

import jaxsr
from jaxsr.config import load_config
from jaxsr.runs import bucket
from jaxsr.runs.bucket import Bucket
from tests.support.helpers import assert_same_weights

FILE_SYSTEM = fsspec.filesystem("memory")


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(bucket, "LEASE_TIMEOUT_SECONDS", 0.4)
    monkeypatch.setattr(bucket, "_FIRST_RETRY_DELAY_SECONDS", 0.001)
    return f"memory://{uuid.uuid4().hex}/run"


def list_names(url):
    return sorted(path.rsplit("/", 1)[1] for path in FILE_SYSTEM.ls(url, detail=False))


def test_a_run_resumes_from_the_bucket_alone(tiny, url, tmp_path, one_device, capsys):
    overrides = tiny | {"save_every": 1}
    jaxsr.train("default", overrides | {"workdir": url, "steps": 2})
    FILE_SYSTEM.pipe(f"{url}/checkpoints/3/.uploading", b"")  # An interrupted upload.
    FILE_SYSTEM.pipe(f"{url}/checkpoints/3/default/array", b"truncated")
    resumed_model = jaxsr.train("default", overrides | {"workdir": url, "steps": 5})
    stdout = capsys.readouterr().out
    assert f"Run directory: {url}, resumed at step 2" in stdout
    assert "damaged" not in stdout
    reference_model = jaxsr.train("default", overrides | {"workdir": tmp_path, "steps": 5})
    assert_same_weights(resumed_model, reference_model)
    assert set(list_names(url)) == {path.name for path in tmp_path.glob("[!.]*")}
    assert {path.split("/")[4] for path in FILE_SYSTEM.find(f"{url}/checkpoints")} >= {
        "3",
        "4",
        "5",
    }
    assert not FILE_SYSTEM.find(f"{url}/checkpoints/1")
    assert FILE_SYSTEM.cat(f"{url}/metrics.jsonl").count(b"\n") == 5
    assert (
        FILE_SYSTEM.cat(f"{url}/model.safetensors") == (tmp_path / "model.safetensors").read_bytes()
    )
    with pytest.raises(jaxsr.UserError, match="holds other files"):
        jaxsr.train("default", tiny | {"workdir": url.removesuffix("/run")})


def test_a_transient_upload_failure_loses_no_data(tiny, url, one_device, monkeypatch, capsys):
    original_write = Bucket._write
    failing_names = ["metrics.jsonl"] * 2

    def write_or_fail(self, name, content):
        if name in failing_names:
            raise ConnectionError(failing_names.pop())
        original_write(self, name, content)

    monkeypatch.setattr(Bucket, "_write", write_or_fail)
    monkeypatch.setattr("jaxsr.runs.run._UPLOAD_INTERVAL_SECONDS", 0)
    jaxsr.train("default", tiny | {"workdir": url, "steps": 4, "save_every": 1})
    assert capsys.readouterr().err.count("will be tried again") == 2
    assert FILE_SYSTEM.cat(f"{url}/metrics.jsonl").count(b"\n") == 4
    assert not FILE_SYSTEM.glob(f"{url}/checkpoints/*/.uploading")


def reject_uploads(monkeypatch, pattern):
    """Makes the bucket reject each write to a path that matches `pattern`."""
    pipe_file = type(FILE_SYSTEM).pipe_file

    def write_or_reject(self, path, *arguments, **options):
        if re.search(pattern, path):
            raise PermissionError("403 Forbidden")
        return pipe_file(self, path, *arguments, **options)

    monkeypatch.setattr(type(FILE_SYSTEM), "pipe_file", write_or_reject)


def train_with_rejected_uploads(overrides, pattern):
    """Returns the local copy that the error names."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        reject_uploads(monkeypatch, pattern)
        with pytest.raises(jaxsr.UserError, match=r"403 Forbidden.* kept in") as error_info:
            jaxsr.train("default", overrides)
    return Path(re.search(r"kept in (\S+)", str(error_info.value))[1])


@pytest.mark.parametrize("pattern", ["checkpoints/3/default", "model.safetensors"])
def test_a_rejected_upload_is_kept_and_sent_by_the_next_start(
    tiny, url, one_device, capsys, pattern
):
    overrides = tiny | {"workdir": url, "steps": 3, "save_every": 2}
    local_copy = train_with_rejected_uploads(overrides, pattern)
    delays = re.findall(r"tried again in (\S+) s", capsys.readouterr().err)
    assert list(map(float, delays)) == [0.001, 0.002, 0.004, 0.008, 0.016]
    trained_model = (local_copy / "model.safetensors").read_bytes()

    with pytest.raises(jaxsr.UserError, match=r"steps \(3 done -> 1\)"):  # It trains nothing.
        jaxsr.train("default", overrides | {"steps": 1})
    assert FILE_SYSTEM.cat(f"{url}/model.safetensors") == trained_model
    assert not local_copy.exists()
    jaxsr.train("default", overrides)
    assert "resumed at step 3" in capsys.readouterr().out


def test_a_local_copy_never_replaces_a_later_state(tiny, url, tmp_path, one_device, capsys):
    overrides = tiny | {"workdir": url}
    local_copy = train_with_rejected_uploads(overrides | {"steps": 1}, "checkpoints")
    local_model = (local_copy / "model.safetensors").read_bytes()
    with pytest.MonkeyPatch.context() as other_host:
        other_host.setenv("JAXSR_CACHE", str(tmp_path))
        jaxsr.train("default", overrides | {"steps": 2})
    remote_model = FILE_SYSTEM.cat(f"{url}/model.safetensors")
    capsys.readouterr()
    with Bucket(url).open():
        assert (local_copy / "model.safetensors").read_bytes() == remote_model
    assert FILE_SYSTEM.cat(f"{url}/model.safetensors") == remote_model
    archive = Path(re.search(r"kept in (\S+)", capsys.readouterr().err)[1])
    assert (archive / "model.safetensors").read_bytes() == local_model


def test_a_renewed_lease_excludes_other_processes_and_an_expired_one_does_not(
    url, tmp_path, monkeypatch
):
    first = Bucket(url)
    on_same_host = Bucket(url)
    monkeypatch.setenv("JAXSR_CACHE", str(tmp_path))
    second = Bucket(url)
    with first.open():
        with pytest.raises(jaxsr.UserError, match="Another process is training"), second.open():
            pass
        time.sleep(0.05)
        FILE_SYSTEM.pipe(f"{url}/.lease", b"another owner, which never renews it")
        with pytest.raises(jaxsr.UserError, match="taken over"):
            first.upload()
        with pytest.raises(jaxsr.UserError, match="Another process"), on_same_host.open():
            pass
    with second.open():
        assert list_names(url) == [".lease"]
    assert not FILE_SYSTEM.exists(f"{url}/.lease")


def test_a_url_workdir_stays_a_string_and_an_unknown_protocol_raises():
    assert load_config("default", {"workdir": "gs://b/run/"}).workdir == "gs://b/run"
    with pytest.raises(jaxsr.UserError, match="Cannot use nothing://b"):
        Bucket("nothing://b")
