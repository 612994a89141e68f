"""Run directories of the released commits resume, and an edited `config.yaml` is detected."""

import json
import shutil
from pathlib import Path

import jax
import pytest

import jaxsr
from jaxsr.config import load_config
from jaxsr.runs import migrations
from jaxsr.training.optimizer import build_schedule
from tests.support.helpers import assert_same_weights
from tests.support.training_runs import list_saved_steps, read_metric_records

RELEASED_RUNS = Path(__file__).parents[1] / "fixtures" / "released_runs"

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def resume_run(photo_directory):
    def resume(workdir, **overrides):
        """Uses a small validation set, since the built-in photo would take most of the time."""
        overrides |= {"workdir": workdir, "data.val": photo_directory / "val"}
        return jaxsr.train(workdir / "config.yaml", overrides)

    return resume


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("commit", ["c18561d", "bf5566b", "247a528"])
def test_a_released_run_resumes_and_keeps_its_model(resume_run, commit, tmp_path, capsys):
    released_run = RELEASED_RUNS / commit
    workdir = shutil.copytree(released_run, tmp_path / "run")
    replace_text(workdir / "config.yaml", "\nsteps: 2", "\nsteps: 3")  # This edit is allowed.
    model = resume_run(workdir)
    assert "resumed at step 2" in capsys.readouterr().out
    assert [record["step"] for record in read_metric_records(workdir)] == [1, 2, 3]
    assert list_saved_steps(workdir) == [2, 3]
    assert json.loads((workdir / "jaxsr-run.json").read_text())["format_version"] == 3
    released_model = jaxsr.load(released_run)
    kept_model = jaxsr.load(workdir / "model-step-2.safetensors")
    assert_same_weights(kept_model, released_model)
    # One Adam step moves no weight by much more than the learning rate, 0.002.
    changes = jax.tree.map(lambda new, old: abs(new - old).max(), model, released_model)
    assert 0 < max(jax.tree.leaves(changes)) < 0.004


def test_a_migration_stores_the_settings_without_a_new_checkpoint(resume_run, tmp_path):
    workdir = shutil.copytree(RELEASED_RUNS / "c18561d", tmp_path / "run")
    resume_run(workdir)
    replace_text(workdir / "config.yaml", "flip: true", "flip: false")
    with pytest.raises(jaxsr.UserError, match=r"other settings: data.flip \(True -> False\)"):
        resume_run(workdir)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate: 0.002", "learning_rate: 0.2", r"learning_rate .*\(0.002 -> 0.2 at step 2"),
        ("weight: 1.0", "weight: 9.0", r"loss \(a total"),
        ("  l1:", "  l2:", "loss.l2"),
        ("  scale: 2", "  scale: 4", r"model.scale \(2 -> 4\)"),
    ],
)
def test_an_edit_before_the_migration_is_refused(resume_run, tmp_path, old, new, message):
    workdir = shutil.copytree(RELEASED_RUNS / "247a528", tmp_path / "run")
    replace_text(workdir / "config.yaml", old, new)
    with pytest.raises(jaxsr.UserError, match=f"other settings: .*{message}"):
        resume_run(workdir, steps=3)
    assert json.loads((workdir / "jaxsr-run.json").read_text())["format_version"] == 2


def test_a_loss_term_of_weight_zero_is_not_an_edit():
    workdir = RELEASED_RUNS / "247a528"
    config = load_config(workdir / "config.yaml", {"loss.gan": 0})
    assert migrations.list_config_edits(workdir, config, build_schedule(config)) == []
