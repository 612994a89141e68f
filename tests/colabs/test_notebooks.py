"""The notebooks run from top to bottom at tiny sizes, and their install cell works."""

import importlib.metadata
import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "colabs").glob("*.ipynb"))


def read_code_cells(path):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_displays_images(path, tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient", reason="tests/colabs/requirements.txt is needed")
    if "pytorch" in path.stem and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    import nbformat

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXSR_COLAB_SMALL", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbclient.execute(nbformat.read(path, as_version=4), timeout=600)
    for cell in notebook.cells:
        displays_images = re.search(r"(show_images|plt\.show)\(", cell.source)
        if cell.cell_type == "code" and displays_images and "def show_images" not in cell.source:
            assert any("image/png" in output.get("data", {}) for output in cell.outputs)


def test_notebooks_share_install_cell_and_store_no_outputs():
    assert len(NOTEBOOKS) == 5
    assert len({"".join(read_code_cells(path)[0]["source"]) for path in NOTEBOOKS}) == 1
    assert not any(cell["outputs"] for path in NOTEBOOKS for cell in read_code_cells(path))


class FakeRuntime:
    """Installed packages and a mock of pip, for the install cell that all notebooks share."""

    def __init__(self):
        self.versions = {"jax": "old", "numpy": "old", "Unused_Package": "old"}
        self.upgrades = {}
        self.requirements = []
        self.namespace = {}

    def list_distributions(self):
        return [SimpleNamespace(name=name, version=value) for name, value in self.versions.items()]

    def run_pip(self, command, **_):
        self.requirements.append(command[-1])
        self.versions |= self.upgrades | {"jax-superres": "new"}
        return subprocess.CompletedProcess(command, 0)

    def run_install_cell(self, repository=None):
        lines = list(read_code_cells(NOTEBOOKS[0])[0]["source"])
        if repository is not None:
            lines[0] = f"REPOSITORY = {repository!r}\n"
        exec("".join(lines), self.namespace)


@pytest.fixture
def runtime(monkeypatch, tmp_path):
    fake = FakeRuntime()
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")
    packages_by_module = {"numpy": ["numpy"], "unused_package": ["Unused_Package"]}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(importlib.metadata, "distributions", fake.list_distributions)
    monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: packages_by_module)
    monkeypatch.setattr(subprocess, "run", fake.run_pip)
    return fake


@pytest.mark.parametrize(
    ("installed_jax_version", "plugin", "extras"),
    [
        ("old", "jax_cuda12_plugin", [""]),
        ("new", "jax_cuda12_plugin", ["", "[cuda12]"]),
        ("new", "libtpu", ["", "[tpu]"]),
        ("new", "pandas", [""]),
    ],
)
def test_plugin_is_installed_only_if_jax_changed(runtime, installed_jax_version, plugin, extras):
    runtime.versions[plugin] = "old"
    runtime.upgrades = {"jax": installed_jax_version, "Unused_Package": "new"}
    runtime.run_install_cell("file:///clone")
    assert runtime.requirements == [f"jax-superres{extra} @ git+file:///clone" for extra in extras]


def test_upgrading_imported_package_raises_until_restart(runtime):
    runtime.upgrades = {"numpy": "new", "Unused_Package": "new"}
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"versions of numpy are still imported\. Restart"):
            runtime.run_install_cell("file:///clone")
    runtime.namespace.clear()  # A restart.
    runtime.run_install_cell("file:///clone")
    assert len(runtime.requirements) == 1


@pytest.mark.parametrize("directory", [".", "..", "jaxsr"])
def test_nearby_checkout_is_installed_by_default(runtime, directory):
    checkout = Path(directory).resolve()
    checkout.mkdir(exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", checkout)
    runtime.run_install_cell()
    assert runtime.requirements == [f"jax-superres @ {checkout.as_uri()}"]


def test_adjacent_wheel_is_installed_by_default(runtime):
    wheel = Path("jax_superres-1-py3-none-any.whl").resolve()
    wheel.touch()
    runtime.run_install_cell()
    assert runtime.requirements == [f"jax-superres @ {wheel.as_uri()}"]


def test_colab_requests_upload_by_default(runtime, monkeypatch):
    archive = Path("checkout (1).zip").resolve()

    def upload_archive():
        archive.touch()
        return {archive.name: b""}

    colab = SimpleNamespace(files=SimpleNamespace(upload=upload_archive))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    runtime.run_install_cell()
    assert runtime.requirements == [f"jax-superres @ {archive.as_uri()}"]


@pytest.mark.parametrize("repository", [None, "missing.zip"])
def test_missing_source_raises_and_installs_nothing(runtime, repository):
    Path("pyproject.toml").write_text('name = "another-project"')
    with pytest.raises(ValueError, match="REPOSITORY"):
        runtime.run_install_cell(repository)
    assert not runtime.requirements


def test_failed_install_reports_pip_output(runtime, monkeypatch):
    failure = subprocess.CompletedProcess([], 1, stderr="No space left on device")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: failure)
    with pytest.raises(RuntimeError, match="No space left on device"):
        runtime.run_install_cell("file:///clone")
