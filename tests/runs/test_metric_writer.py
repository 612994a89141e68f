"""Logging to Weights & Biases, in its offline mode."""

import json

import jaxsr
from tests.support.training_runs import read_metric_records

OFFLINE_ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_CONSOLE": "off",
}


def test_a_resumed_run_continues_its_wandb_run(tiny, tmp_path, one_device, monkeypatch):
    import wandb

    for name, value in OFFLINE_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    workdir = tmp_path / "run"
    try:
        for steps in (1, 2):
            jaxsr.train("default", tiny | {"workdir": workdir, "steps": steps, "wandb": "team/sr"})
    finally:
        wandb.teardown()

    run_id = json.loads((workdir / "jaxsr-run.json").read_text())["id"]
    log_paths = workdir.glob(f"wandb/offline-*/run-{run_id}.wandb")
    log_bytes = b"".join(path.read_bytes() for path in log_paths)
    for record in read_metric_records(workdir):
        assert repr(record["loss"]).encode() in log_bytes
    assert list(workdir.glob("wandb/offline-*/files/media/images/comparison*"))
