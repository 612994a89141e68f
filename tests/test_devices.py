"""The persistent compilation cache."""

import os
import shutil
from types import SimpleNamespace

import jax
import pytest

from jaxsr import devices


@pytest.fixture
def jax_settings(monkeypatch, tmp_path):
    """JAX's default cache settings, in a dictionary that receives the updates instead of JAX."""
    settings = {
        "jax_compilation_cache_dir": None,
        "jax_enable_compilation_cache": True,
        "jax_persistent_cache_min_compile_time_secs": 1,
    }
    monkeypatch.setenv("JAXSR_CACHE", str(tmp_path))
    monkeypatch.setattr(type(jax.config), "values", settings)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    return settings


def simulate_job(monkeypatch, platform, process_count):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: process_count)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(platform=platform)])


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("process_count", [1, 2])
def test_only_a_single_process_has_a_default_cache(
    jax_settings, monkeypatch, tmp_path, platform, process_count
):
    simulate_job(monkeypatch, platform, process_count)
    devices.enable_compilation_cache()
    expected = {1: str(tmp_path / "compiled"), 2: None}[process_count]
    assert jax_settings["jax_compilation_cache_dir"] == expected


@pytest.mark.parametrize(("platform", "expected"), [("gpu", True), ("cpu", False)])
def test_only_cpu_hosts_disable_a_configured_cache(jax_settings, monkeypatch, platform, expected):
    jax_settings["jax_compilation_cache_dir"] = "configured"
    simulate_job(monkeypatch, platform, 2)
    devices.enable_compilation_cache()
    assert jax_settings["jax_enable_compilation_cache"] == expected


def test_least_recently_read_entries_beyond_the_limit_are_evicted(jax_settings, tmp_path):
    names = ["b-cache", "autotune/old.textproto", "a-cache", "autotune/new.textproto", "c-cache"]
    paths = [tmp_path / "compiled" / name for name in names]
    for access_time, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.truncate(path, 600 * 2**20)  # A sparse file.
        os.utime(path, (access_time, 100 - access_time))
    devices.enable_compilation_cache()
    assert [path.exists() for path in paths] == [False, False, True, True, True]
    shutil.rmtree(tmp_path / "compiled")
