"""Trains the variants, and stores one result file for each variant and seed."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.studies.ablations.measurements import evaluate_model, measure_checkerboard
from benchmarks.studies.ablations.variants import SCALE, VARIANTS
from jaxsr import UserError, data, degrade, models
from jaxsr._utils.files import write_atomically
from jaxsr.training import TrainStep

_BATCH_SIZE = 16
_LEARNING_RATE = 2e-3
_PATCH_SHAPE = data.PatchShape(size=64, scale=SCALE, margin=SCALE * degrade.Bicubic.margin)


@dataclass(frozen=True)
class Study:
    """The settings that all runs share.

    Attributes:
        train_directory: the training images.
        test_directories: the images of each test set, by its name.
        steps: the number of steps per run.
        workdir: the directory of the result files.
    """

    train_directory: Path
    test_directories: Mapping[str, Path]
    steps: int
    workdir: Path

    def initialize_workdir(self) -> None:
        """Records the settings in `workdir`.

        Raises:
            UserError: if `workdir` has results for other settings, or no image is large enough.
        """
        file_sizes = {}
        for name, directory in {"training": self.train_directory, **self.test_directories}.items():
            file_sizes[name] = [path.stat().st_size for path in data.find_images(directory)]
        settings = {"steps": self.steps, "image_bytes": file_sizes}
        settings_path = self.workdir / "settings.json"
        if settings_path.exists() and json.loads(settings_path.read_bytes()) != settings:
            raise UserError(
                f"{self.workdir} holds results for other images or steps. Pass another --workdir."
            )
        if not self._load_training_images():
            size = _PATCH_SHAPE.size
            raise UserError(f"No image in {self.train_directory} is at least {size}x{size}.")
        write_atomically(settings_path, json.dumps(settings).encode())

    def read_results(self, variant: str, seed_count: int) -> dict[int, dict[str, Any]]:
        """Returns the results for the current definition of `variant`, by seed."""
        results = {}
        for seed in range(seed_count):
            path = self._get_result_path(variant, seed)
            if not path.exists():
                continue
            result = json.loads(path.read_bytes())
            if result.get("model") == repr(VARIANTS[variant]):
                results[seed] = result
        return results

    def run_variant(self, variant: str, seeds: Sequence[int]) -> None:
        """Trains and evaluates `variant` with each seed, and writes the results."""
        schedule = optax.warmup_cosine_decay_schedule(
            0, _LEARNING_RATE, warmup_steps=self.steps // 15, decay_steps=self.steps
        )
        optimizer = optax.adam(schedule, b2=0.99)
        images = self._load_training_images()
        first_step = None  # All seeds use the first one's compiled step.
        for seed in seeds:
            start_time = time.perf_counter()
            model = models.build({**VARIANTS[variant], "scale": SCALE}, rngs=nnx.Rngs(seed))
            if jax.default_backend() != "cpu":  # At this size, kernel launches dominate the time.
                model.set_attributes(fold=False, raise_if_not_found=False)
            step = TrainStep(model, optimizer, ema=0, devices=jax.local_devices()[:1])
            first_step = first_step or step
            batches = data.patch_batches(images, _PATCH_SHAPE, _BATCH_SIZE, seed)
            result = self._train_and_evaluate(first_step, step.init(), batches)
            result |= {
                "model": repr(VARIANTS[variant]),
                "parameters": models.count_parameters(model),
                "device": jax.local_devices()[0].device_kind,
                "seconds": round(time.perf_counter() - start_time, 1),
            }
            path = self._get_result_path(variant, seed)
            write_atomically(path, json.dumps(result, indent=1).encode())
            print(f"{variant}, seed {seed}: done in {result['seconds']} s", flush=True)

    def _load_training_images(self) -> list[data.CachedImage]:
        images = data.cache_images(data.find_images(self.train_directory))
        return [image for image in images if _PATCH_SHAPE.fits_in(image)]

    def _train_and_evaluate(self, step: TrainStep, state: Any, batches: Any) -> dict[str, Any]:
        checkerboard = {}
        for index in range(self.steps):
            if index == 0:
                checkerboard["start"] = measure_checkerboard(step.model(state))
            elif index == self.steps // 10:
                checkerboard["early"] = measure_checkerboard(step.model(state))
            state, _ = step(state, batches[index])
        model = step.model(state)
        checkerboard["end"] = measure_checkerboard(model)
        if not math.isfinite(checkerboard["end"]):
            return {"diverged": True}
        scores = {name: evaluate_model(model, path) for name, path in self.test_directories.items()}
        return {"diverged": False, "scores": scores, "checkerboard": checkerboard}

    def _get_result_path(self, variant: str, seed: int) -> Path:
        return self.workdir / f"{variant}.{seed}.json"
