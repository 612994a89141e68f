"""A user's network that trains also saves, loads and runs."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxsr
from jaxsr.layers import Stack
from jaxsr.training import TrainStep
from tests.support import generated_models
from tests.support.helpers import assert_close, crop_photo, save_with_pillow

LR = np.random.default_rng(0).random((4, 5, 7, 3), np.float32)
UPSCALE_SCRIPT = """
import sys, pathlib, numpy as np, jaxsr, tests.support.generated_models
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    image = np.load(path.with_name("image.npy"))
    np.save(path.with_suffix(".npy"), jaxsr.upscale(jaxsr.load(path), image))
"""


def create_step(model, device_count=1, learning_rate=0.1, **options):
    devices = jax.devices()[:device_count]
    options["augment"] = lambda key, pair: pair
    return TrainStep(model, optax.sgd(learning_rate), ema=0, devices=devices, **options)


def test_generated_networks_train_and_load_in_a_new_process(tmp_path):
    used_types = {
        cls for seed in generated_models.SEEDS for cls in generated_models.choose_layer_types(seed)
    }
    assert used_types == set(generated_models.LAYER_TYPES)
    np.save(tmp_path / "image.npy", LR[0])
    expected = {}
    for seed in generated_models.SEEDS:
        step = create_step(generated_models.Generated(seed, rngs=nnx.Rngs(seed + 1)))
        state, _ = step(step.init(), (LR, LR[::-1]))
        trained = step.model(state)
        path = tmp_path / f"{seed}.safetensors"
        jaxsr.save(trained, path)
        loaded = jaxsr.load(path)
        assert create_step(loaded).init()
        expected[seed] = nnx.jit(lambda model: model(LR[:1]))(trained)[0]
    root = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-c", UPSCALE_SCRIPT, tmp_path], check=True, cwd=root, timeout=120
    )
    for seed in generated_models.SEEDS:
        assert_close(np.load(tmp_path / f"{seed}.npy"), expected[seed], 1e-5)


@jaxsr.models.register
class Tinted(jaxsr.models.Generator):
    def __init__(self, offset: float = 0.25, *, rngs: nnx.Rngs):
        super().__init__(scale=1)
        self.gain = nnx.Param(jnp.ones(()))
        self.offset = jnp.asarray(offset)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def forward(self, lr):
        return self.dropout(self.gain[...] * lr) + self.offset


def test_constants_follow_overridden_settings_and_older_files_load(tmp_path):
    path = tmp_path / "model.safetensors"
    jaxsr.save(Tinted(rngs=nnx.Rngs(0)), path)
    assert_close(jaxsr.load(path, offset=0.5)(LR), LR + 0.5, 1e-6)
    with safe_open(path, "numpy") as file:
        header = {"format_version": 1, "model": json.loads(file.metadata()["jaxsr"])["model"]}
    save_file({"gain": load_file(path)["gain"]}, path, {"jaxsr": json.dumps(header)})
    assert_close(jaxsr.load(path)(LR), LR + 0.25, 1e-6)


class MaskRecorder(nnx.Module):
    def __init__(self, rngs):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.mask = nnx.BatchStat(jnp.zeros(LR.shape))

    def __call__(self, x):
        self.mask[...] = self.dropout(jnp.ones_like(x))
        return x * self.mask[...]


class DropoutNetwork(nnx.Module):
    scale = 1

    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))
        self.body = Stack(MaskRecorder, 2, rngs=nnx.Rngs(0))

    def __call__(self, lr):
        return self.gain[...] * self.body(lr)


def test_dropout_masks_differ_by_step_block_and_device():
    step = create_step(DropoutNetwork(), device_count=2, learning_rate=0.0)
    state = step.init()
    masks = []
    for _ in range(2):
        state, _ = step(state, (LR, LR))
        masks.append(np.asarray(step.model(state).body.blocks.mask[...]))
    sample_masks = np.reshape(masks, (2 * 2 * len(LR), -1))
    assert len(np.unique(sample_masks, axis=0)) == len(sample_masks)
    assert 0.4 < np.mean(sample_masks == 0) < 0.6
    np.testing.assert_array_equal(step.model(state)(LR), LR)


def test_a_run_with_dropout_resumes_exactly_and_its_model_runs(tiny, tmp_path, one_device):
    overrides = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    overrides |= {"model": {"name": "Tinted"}, "degradation": {"name": "Denoising"}}
    config = {"extends": "default", "model": None}
    uninterrupted = jaxsr.train(
        config, overrides | {"workdir": tmp_path / "uninterrupted", "steps": 3}
    )
    for steps in (1, 3):
        jaxsr.train(config, overrides | {"workdir": tmp_path / "resumed", "steps": steps})
    resumed = jaxsr.load(tmp_path / "resumed")
    assert resumed.gain[...] == uninterrupted.gain[...] != 1
    assert resumed.dropout.rngs.count[...] == 3
    image = LR[0] / 2
    assert_close(jaxsr.upscale(resumed, image), resumed.gain[...] * image + 0.25, 1e-6)


class WindowedGenerator(jaxsr.models.Generator):
    size_multiple = 4

    def __init__(self):
        super().__init__(scale=2)
        self.network = generated_models.Windowed()

    def forward(self, lr):
        return self.network(lr)


def test_a_call_pads_to_the_declared_multiple_and_keeps_further_outputs():
    sr, aux = WindowedGenerator()(LR)
    assert_close(sr, generated_models.compute_windowed_reference(LR), 1e-6)
    assert aux.keys() == {"mean"}


def test_a_module_with_a_size_multiple_and_two_outputs_trains_and_upscales():
    model = generated_models.Windowed()
    expected = generated_models.compute_windowed_reference(LR)
    step = create_step(model)
    _, metrics = step(step.init(), (LR, np.zeros(expected.shape, np.float32)))
    assert metrics["l1"] == pytest.approx(np.abs(expected).mean(), rel=1e-5)
    assert_close(jaxsr.upscale(model, LR[0]), expected[0], 1e-6)
    assert jaxsr.models.count_flops(model, 5, 7) == 0


def test_evaluation_pads_to_the_declared_multiple(tmp_path):
    save_with_pillow(tmp_path / "image.png", crop_photo(30, 38))
    assert np.isfinite(jaxsr.evaluate(tmp_path, WindowedGenerator()).psnr)


def test_an_undeclared_size_multiple_raises_with_its_value():
    model = generated_models.Windowed()
    model.size_multiple = 1
    with pytest.raises(jaxsr.UserError, match="size_multiple = 4"):
        jaxsr.upscale(model, LR[0])


def test_a_non_image_output_raises_with_its_type():
    class Named(generated_models.Windowed):
        def __call__(self, lr):
            return {"sr": super().__call__(lr)[0]}

    with pytest.raises(jaxsr.UserError, match="Named returned a dict"):
        jaxsr.upscale(Named(), LR[0])


class Gain(jaxsr.models.Generator):
    def __init__(self):
        super().__init__(scale=1)
        self.gain = nnx.Param(jnp.ones(()))
        self.offsets = [0.0]

    def forward(self, lr):
        return self.gain[...] * lr + self.offsets[0]


def test_an_edit_to_a_list_attribute_takes_effect():
    model = Gain()
    for offset in (0.0, -0.25):
        model.offsets[0] = offset
        assert_close(model(LR), LR + offset, 1e-6)
        assert_close(jaxsr.upscale(model, LR[0]), (LR[0] + offset).clip(0), 1e-6)


@jaxsr.losses.register
def sum_of_squares(sr, hr):
    return jnp.square(sr - hr).sum()


def test_a_summed_loss_is_not_scaled_by_automatic_micro_batches(rng):
    lr, hr = rng.random((2, 4, 61, 59, 3), np.float32)  # A CPU would divide this batch in two.
    step = create_step(Gain(), loss={"sum_of_squares": 1})
    _, metrics = step(step.init(), (lr, hr))
    np.testing.assert_allclose(metrics["loss"], np.square(lr - hr).sum(), rtol=1e-4)
