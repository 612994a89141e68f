"""Resuming run directories of formats 1 and 2, whose checkpoints do not hold their settings.

Their only full record is `config.yaml`, which may have been edited. So the requested config is also
compared with the model file's header and with the log, and the model from before the migration is
kept, since those two do not show every setting.
"""

import json
import math
from pathlib import Path
from typing import Any

import optax
import safetensors

from jaxsr._utils.errors import UserError
from jaxsr.config.loading import load_config
from jaxsr.config.schema import Config, list_changed_settings
from jaxsr.runs.checkpoints import CheckpointStore
from jaxsr.runs.marker import RunMarker
from jaxsr.runs.metric_writer import read_metric_lines
from jaxsr.runs.settings import RUN_CONFIG_FILE, RunSettings, create_run_id
from jaxsr.weights import RUN_MODEL_FILE
from jaxsr.weights.checkpoint import SETTINGS_KEY

FIRST_FORMAT_WITH_SETTINGS = 3

_RELATIVE_TOLERANCE = 1e-3

MetricRecord = dict[str, Any]
"""One line of `metrics.jsonl`."""


def read_legacy_settings(run_directory: Path, marker: RunMarker) -> RunSettings:
    """Reads the settings of a run of format 1 or 2 from its `config.yaml` and its `marker`."""
    path = run_directory / RUN_CONFIG_FILE
    if not path.is_file():
        raise UserError(f"Cannot resume without {path}: this run's checkpoints hold no settings.")
    return RunSettings(marker.id or create_run_id(), load_config(path), marker.given)


def list_config_edits(run_directory: Path, config: Config, schedule: optax.Schedule) -> list[str]:
    """Lists the settings of `config` that contradict the run's model file or its metrics.

    Args:
        run_directory: a run of format 1 or 2 with at least one checkpoint.
        config: the config to resume with.
        schedule: the learning rate schedule of `config`.

    Returns:
        A string for each contradiction, such as "model.scale (2 -> 4)".
    """
    step = CheckpointStore(run_directory).get_newest_step()
    records = [json.loads(line) for line in read_metric_lines(run_directory, step)]
    edits = _list_model_edits(run_directory / RUN_MODEL_FILE, config)
    if records:
        edits += _list_learning_rate_edits(records, config, schedule)
        edits += _list_loss_edits(records[-1], config)
    return edits


def _list_model_edits(model_file: Path, config: Config) -> list[str]:
    try:
        with safetensors.safe_open(model_file, "numpy") as file:
            stored = json.loads(file.metadata()[SETTINGS_KEY])["model"]
    except (FileNotFoundError, KeyError, TypeError, ValueError, safetensors.SafetensorError):
        return []  # The run can resume without its model file.
    requested = config.model.model_dump(mode="json")
    comparable = {name: requested.get(name) for name in stored}
    return list_changed_settings({"model": stored}, {"model": comparable})


def _list_learning_rate_edits(
    records: list[MetricRecord], config: Config, schedule: optax.Schedule
) -> list[str]:
    compared_records = [records[-1]]
    if config.schedule.cosine_cycles:  # Only the first rate is independent of `steps`.
        compared_records.append(records[0])
    for record in compared_records:
        if "learning_rate" not in record:  # The optimizer was given from Python.
            return []
        update_count = record["step"] - 1 - record.get("skipped_steps", 0)
        requested = float(schedule(update_count))
        if math.isclose(record["learning_rate"], requested, rel_tol=_RELATIVE_TOLERANCE):
            return []
    return [
        "optimizer.learning_rate or schedule "
        f"({record['learning_rate']:.4g} -> {requested:.4g} at step {record['step']})"
    ]


def _list_loss_edits(record: MetricRecord, config: Config) -> list[str]:
    """Compares the logged total loss with the logged terms, weighted as in `config`."""
    if record.get("loss") is None:  # No step of this line was finite.
        return []
    weighted_terms = []
    for name, term in config.loss.items():
        if term.weight == 0:  # Such a term is neither computed nor logged.
            continue
        value = record.get(f"{name}_loss", record.get(name))
        if value is None:
            return [f"loss.{name} (not in the log)"]
        weighted_terms.append(term.weight * value)
    requested = sum(weighted_terms)
    tolerance = _RELATIVE_TOLERANCE * sum(map(abs, weighted_terms))
    if abs(requested - record["loss"]) <= tolerance:
        return []
    return [f"loss (a total of {record['loss']:.4g} -> {requested:.4g} at step {record['step']})"]
