"""The manual's samples run. Those that need datasets or hours are only parsed and validated."""

import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsr
from jaxsr._utils.registry import import_file
from jaxsr.cli import main
from jaxsr.cli.train import parse_config_arguments
from jaxsr.config.loading import load_config, parse_yaml
from jaxsr.degrade import build_degradation
from jaxsr.models.registry import resolve_model_config
from tests.support.helpers import crop_photo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "colabs" / "README.md"]


def find_code_blocks(page, language_pattern):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(rf"```(?:{language_pattern})\n(.*?)```", text, re.DOTALL)


def find_commands():
    """Returns the arguments of every `jaxsr` command in the manual's shell blocks."""
    commands = []
    for page in PAGES:
        for block in find_code_blocks(page, "sh|console"):
            for line in re.findall(r"^jaxsr .*", block.replace("\\\n", ""), re.MULTILINE):
                commands.append(shlex.split(line, comments=True)[1:])
    return commands


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/models.md", "docs/extending.md", "docs/inference.md"]
)
def test_python_samples_run_in_order(page, tmp_path, monkeypatch):
    blocks = find_code_blocks(page, "python")
    assert blocks
    monkeypatch.chdir(tmp_path)
    Path("samples.py").write_text("\n".join(blocks), "utf-8")
    with jax.numpy_dtype_promotion("standard"):  # Optax's Adam mixes integers and floats.
        import_file(Path("samples.py"))


def test_degradation_samples_run():
    batch = crop_photo(32, 48)[None] / np.float32(255)
    namespace = {"jaxsr": jaxsr, "key": jax.random.key(0), "hr": batch, "batch": batch}
    for block in find_code_blocks("docs/degradations.md", "python"):
        exec(block, namespace)
    pipeline_lr, _ = namespace["pipeline"](namespace["key"], batch)
    assert namespace["lr"].shape == pipeline_lr.shape == (1, 8, 12, 3)
    assert namespace["blurred"].shape == batch.shape


@pytest.mark.parametrize("page", ["basicsr", "checkpoints", "data", "degradations", "losses"])
def test_config_samples_are_valid(page):
    samples = find_code_blocks(f"docs/{page}.md", "yaml")
    assert samples
    if page == "data":  # Its blocks list several alternatives, each starting with `data:`.
        samples = [sample for block in samples for sample in re.split(r"\n(?=data:)", block)]
    for sample in samples:
        config = load_config(parse_yaml(sample, page))
        resolve_model_config(**config.model.model_dump())
        assert build_degradation(config.degradation.model_dump(), 4).scale == 4


@pytest.mark.parametrize("argv", find_commands(), ids=" ".join)
def test_command_samples_parse(argv):
    command_name, *arguments = argv
    context = main.commands[command_name].make_context(command_name, arguments)
    if command_name == "train":
        config_name, overrides = parse_config_arguments(context.params["arguments"])
        if config_name.endswith(".yaml"):  # A file that the reader would write.
            config_name = "default"
        assert load_config(config_name, overrides)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8"))
    for relative_path, anchor in links:
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        if anchor:
            assert anchor in list_anchors(target)
