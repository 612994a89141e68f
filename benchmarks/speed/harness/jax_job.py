"""jaxsr's jobs. They also write the weights and inputs that the other workers use."""

import json
import os
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from safetensors.numpy import save_file

import jaxsr
from benchmarks.speed.harness.cases import BenchmarkCase
from benchmarks.speed.harness.job import Job, Outputs, make_loss_output
from benchmarks.speed.harness.settings import SETTINGS, Setting
from benchmarks.torch_reference.loss_weights import GAN_WEIGHT, VGG_LAYER_WEIGHTS
from jaxsr import backend
from jaxsr.devices import describe_devices
from jaxsr.models import Generator
from jaxsr.models.generator import set_compute_dtype
from jaxsr.models.registry import get_model_config


def build_job(
    case: BenchmarkCase, setting_name: str, shared_directory: Path, write_inputs: bool
) -> Job:
    """Builds the job. With `write_inputs`, writes its weights and inputs to `shared_directory`."""
    setting = SETTINGS[setting_name]
    _configure_jax(setting)
    model = _build_model(case)
    loss_networks = {}
    if case.discriminator_channels:
        loss_networks = _build_loss_networks(case.discriminator_channels)
    if write_inputs:
        _write_weights(model, loss_networks, shared_directory)
    if setting.precision == "bfloat16":
        for network in (model, *loss_networks.values()):
            set_compute_dtype(network, setting.precision)

    inputs_path = shared_directory / "data.npz"
    job: _JaxJob
    if case.mode == "forward":
        job = _ForwardJob(case, model)
    else:
        parity_inputs_path = inputs_path if setting.precision == "highest" else None
        job = _TrainJob(case, model, loss_networks, parity_inputs_path)
    if write_inputs:
        np.savez(inputs_path, **job.compute_shared_inputs())
    return job


class _JaxJob(Job):
    def __init__(self, model: Generator) -> None:
        self._model = model
        self._device = jax.devices()[0]
        self._last_result: Any = None
        self.description = describe_devices([self._device])
        self.on_gpu = self._device.platform != "cpu"

    @abstractmethod
    def compute_shared_inputs(self) -> dict[str, Any]:
        """Returns the inputs of the first calls, as (calls, N, H, W, C) arrays by name."""

    def synchronize(self) -> None:
        jax.block_until_ready(self._last_result)

    def get_device_peak_bytes(self) -> int | None:
        memory_stats = self._device.memory_stats() or {}
        return memory_stats.get("peak_bytes_in_use")


class _ForwardJob(_JaxJob):
    def __init__(self, case: BenchmarkCase, model: Generator) -> None:
        super().__init__(model)
        self._lr = jax.device_put(np.random.default_rng(1).random((*case.shape, 3), np.float32))

    def compute_shared_inputs(self) -> dict[str, Any]:
        return {"lr": np.asarray(self._lr)[None]}

    def compile(self) -> None:
        self.run()
        self.synchronize()

    def compute_outputs(self, call_index: int) -> Outputs:
        if call_index > 0:  # `compile` made call 0.
            self.run()
        return {"output": np.asarray(self._last_result)}

    def run(self) -> None:
        self._last_result = self._model(self._lr)


class _TrainJob(_JaxJob):
    """Each step uploads uint8 patches, and degrades and augments them.

    With `parity_inputs_path`, the outputs include the model's output for the first `lr` there.
    """

    def __init__(
        self,
        case: BenchmarkCase,
        model: Generator,
        loss_networks: dict[str, nnx.Module],
        parity_inputs_path: Path | None,
    ) -> None:
        super().__init__(model)
        self._parity_inputs_path = parity_inputs_path
        self._parity_outputs: Outputs = {}
        options = _build_gan_options(model.scale, loss_networks) if loss_networks else {}
        optimizer = optax.adam(1e-4, b1=0.9, b2=0.99)
        self._step = jaxsr.training.TrainStep(model, optimizer, devices=[self._device], **options)
        self._state = self._step.flatten_state(self._step.init())
        batch_size, *lr_size = case.shape
        hr_size = [(size + 2 * self._step.degradation.margin) * model.scale for size in lr_size]
        rng = np.random.default_rng(1)
        self._patches = rng.integers(0, 256, (batch_size, *hr_size, 3), np.uint8)

    def compute_shared_inputs(self) -> dict[str, Any]:
        prepare_pair = jax.jit(self._step.prepare_pair)
        with backend.use_backend(self._step.backend):
            pairs = [jax.device_get(prepare_pair(self._patches, step)) for step in (0, 1)]
        lr, hr = zip(*pairs, strict=True)
        return {"lr": np.stack(lr), "hr": np.stack(hr)}

    def compile(self) -> None:
        patches = jax.device_put(self._patches, self._step.batch_sharding)
        self._step.compiled.lower(self._state, patches, self._step.frozen_weights).compile()
        if self._parity_inputs_path:
            lr = np.load(self._parity_inputs_path)["lr"][0]
            self._parity_outputs["output"] = np.asarray(self._model(lr))

    def compute_outputs(self, call_index: int) -> Outputs:
        self.run()
        self.synchronize()
        return make_loss_output(call_index, self._last_result["loss"]) | self._parity_outputs

    def run(self) -> None:
        self._state, self._last_result = self._step(self._state, self._patches)


def _configure_jax(setting: Setting) -> None:
    if setting.precision == "highest":
        jax.config.update("jax_default_matmul_precision", "highest")
    os.environ[backend.FUSED_CONV_VARIABLE] = str(int(setting.uses_fused_conv))
    device = jax.devices()[0]
    if setting.uses_fused_conv and not backend.select_backend([device]).fused_conv:
        raise RuntimeError(f"Fused convolutions need a Hopper GPU, not {device.device_kind}.")


def _build_model(case: BenchmarkCase) -> Generator:
    """Builds the model. All-zero weights are randomized, so that every branch has an effect."""
    rng = np.random.default_rng(0)

    def randomize_if_zero(weight: jax.Array) -> jax.Array:
        if np.asarray(weight).any():
            return weight
        return jax.device_put(rng.normal(0, 0.05, weight.shape).astype(np.float32))

    model = jaxsr.models.build({"name": case.network, **case.arguments}, rngs=nnx.Rngs(0))
    return jax.tree.map(randomize_if_zero, model)


def _build_loss_networks(channels: int) -> dict[str, nnx.Module]:
    discriminator = jaxsr.models.UNetDiscriminator(channels, rngs=nnx.Rngs(1))
    # With exact singular vectors, the number of power iterations per step does not matter.
    for _, layer in nnx.iter_modules(discriminator):
        if isinstance(layer, jaxsr.layers.SpectralConv):
            matrix = np.asarray(layer.kernel[...]).reshape(-1, len(layer.u[...]))
            _, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
            layer.u[...] = jax.device_put(eigenvectors[:, -1])
    return {"discriminator": discriminator, "vgg": jaxsr.models.VGG(19, channels, rngs=nnx.Rngs(2))}


def _build_gan_options(scale: int, loss_networks: dict[str, nnx.Module]) -> dict[str, Any]:
    """Returns the arguments of `TrainStep` for Real-ESRGAN's recipe."""
    return {
        "degradation": jaxsr.degrade.RealESRGAN(scale),
        "loss": {
            "l1": {"sharpen": True},
            "vgg": {"sharpen": True, "layers": VGG_LAYER_WEIGHTS, "network": loss_networks["vgg"]},
            "gan": GAN_WEIGHT,
        },
        "discriminator": loss_networks["discriminator"],
        "augment": partial(jaxsr.degrade.augment, rotate=False),
    }


def _write_weights(model: Generator, loss_networks: dict[str, nnx.Module], directory: Path) -> None:
    jaxsr.save(model, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(get_model_config(model)))
    for name, network in loss_networks.items():
        weights = {}
        for path, variable in nnx.to_flat_state(nnx.state(network)):
            if path[-1] != "v":  # PyTorch's `SpectralConv` computes `v` from `u`.
                weights[".".join(map(str, path))] = np.ascontiguousarray(variable[...])
        save_file(weights, directory / f"{name}.safetensors")
