"""PyTorch's job. Its bicubic training pairs are precomputed, whereas jaxsr's step makes them."""

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.speed.harness.cases import BenchmarkCase
from benchmarks.speed.harness.job import Job, Outputs, make_loss_output
from benchmarks.speed.harness.settings import SETTINGS
from benchmarks.torch_reference.degradation import Degradation, sample_blur_kernels
from benchmarks.torch_reference.loading import load_network, load_weights
from benchmarks.torch_reference.networks.discriminators import UNetDiscriminator, VGGLoss
from benchmarks.torch_reference.train_steps import GANStep, TrainStep, capture_cuda_graph


def build_job(case: BenchmarkCase, setting_name: str, shared_directory: Path) -> Job:
    """Builds the job from the weights and inputs that jaxsr's worker wrote."""
    return _TorchJob(case, setting_name, shared_directory)


class _TorchJob(Job):
    def __init__(self, case: BenchmarkCase, setting_name: str, shared_directory: Path) -> None:
        self._setting = SETTINGS[setting_name]
        self._is_training = case.mode == "train"
        self.on_gpu = torch.cuda.is_available()
        self._device = "cuda" if self.on_gpu else "cpu"
        device_name = torch.cuda.get_device_name() if self.on_gpu else "cpu"
        self.description = f"PyTorch {torch.__version__} on {device_name}"
        self._memory_format = torch.contiguous_format
        if self._setting.is_tuned:
            self._memory_format = torch.channels_last
        self._dtype = torch.float32
        if self._setting.precision == "bfloat16" and not self._is_training:
            self._dtype = torch.bfloat16  # Only training needs float32 weights.
        self._configure_torch()

        arrays = np.load(shared_directory / "data.npz")
        self._shared_data = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self._network = self._prepare_network(load_network(shared_directory))
        self._function: Callable[..., Tensor] = self._network
        self._degradation: Degradation | None = None
        self._outputs_by_call: dict[int, Outputs] = {}
        if case.discriminator_channels:
            self._function = self._build_gan_step(case.discriminator_channels, shared_directory)
            self._prepare_degradation(case)
        elif self._is_training:
            self._function = TrainStep(self._network, self._setting)
            self._host_batch = [self._to_host_batch(self._shared_data[n][0]) for n in ("lr", "hr")]
        else:
            self._forward_inputs = self._get_shared_inputs(0)

    def compile(self) -> None:
        if not self._setting.compile_scope:
            return
        # Other workers are using the GPU, so cuDNN must not time its algorithms yet. It caches its
        # deterministic choices separately, so these are not reused later.
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        self.compute_outputs(0)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.deterministic = False
        if self.on_gpu:
            torch.cuda.empty_cache()

    def compute_outputs(self, call_index: int) -> Outputs:
        if call_index not in self._outputs_by_call:  # `compile` may have made call 0.
            self._outputs_by_call[call_index] = self._call_on_shared_inputs(call_index)
        return self._outputs_by_call[call_index]

    def autotune(self) -> None:
        self.run()
        if not self.on_gpu:
            return
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()  # Excludes the workspaces of cuDNN's autotuning.
        if self._setting.uses_cuda_graph:
            self._captured_function = self._function  # Keeps the optimizer's state alive.
            self._function = capture_cuda_graph(self._function, self._load_next_inputs())

    def run(self) -> None:
        self._function(*self._load_next_inputs())

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def get_device_peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.on_gpu else None

    def _configure_torch(self) -> None:
        random.seed(0)
        torch.set_grad_enabled(self._is_training)
        is_exact = self._setting.precision == "highest"
        torch.backends.cudnn.benchmark = not is_exact
        if is_exact:
            torch.backends.cudnn.allow_tf32 = False
        if self.on_gpu and self._setting.uses_cuda_graph:
            torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.

    def _prepare_network(self, network: nn.Module) -> nn.Module:
        """Moves `network` to the device, and compiles it if the setting requires that."""
        network = network.to(self._device, self._dtype, memory_format=self._memory_format)
        if not self._setting.compile_scope:
            return network
        # Importing Inductor would add to the peak memory of the other settings.
        from benchmarks.torch_reference.compilation import compile_network

        return compile_network(
            network.train(self._is_training),
            as_whole=self._setting.compile_scope == "whole",
            is_training=self._is_training,
            on_gpu=self.on_gpu,
        )

    def _build_gan_step(self, channels: int, shared_directory: Path) -> GANStep:
        discriminator = UNetDiscriminator(channels)
        load_weights(discriminator, shared_directory / "discriminator.safetensors")
        discriminator = self._prepare_network(discriminator)
        vgg_loss = VGGLoss(channels)
        load_weights(vgg_loss, shared_directory / "vgg.safetensors")
        vgg_loss = self._prepare_network(vgg_loss)
        return GANStep(self._network, self._setting, discriminator, vgg_loss)

    def _prepare_degradation(self, case: BenchmarkCase) -> None:
        batch_size, lr_size, _ = case.shape
        hr_size = self._shared_data["hr"].shape[2]
        degradation = Degradation(lr_size, hr_size // lr_size, separable=self._setting.is_tuned)
        self._degradation = degradation.to(self._device)
        patch_size = hr_size + 2 * 32  # jaxsr's margin.
        if not self._setting.is_tuned:  # Real-ESRGAN degrades 400 pixels for a target of 256.
            patch_size = max(patch_size, hr_size * 400 // 256)
        self._host_batch = [self._to_host_batch(torch.rand(batch_size, patch_size, patch_size, 3))]
        self._blur_kernels = sample_blur_kernels(batch_size)
        if self.on_gpu and self._setting.is_tuned:
            self._blur_kernels = self._blur_kernels.pin_memory()

    def _to_host_batch(self, images: Tensor) -> Tensor:
        """Converts (N, H, W, C) floats to the (N, C, H, W) batch that a data loader would yield."""
        images = images.permute(0, 3, 1, 2)
        if not self._setting.is_tuned:
            return images.contiguous()
        images = (images * 255).round().clamp(0, 255).byte()
        return images.pin_memory() if self.on_gpu else images

    def _to_function_inputs(self, images: list[Tensor]) -> list[Tensor]:
        """Copies `[lr]` or `[lr, hr]` to new tensors. A GAN step also gets `hr` sharpened."""
        if self._degradation:
            images = [*images, self._degradation.sharpen(images[1])]
        # New tensors have the same strides on every call, which avoids recompilation.
        inputs = []
        for image in images:
            buffer = torch.empty(
                image.shape,
                device=self._device,
                dtype=self._dtype,
                memory_format=self._memory_format,
            )
            inputs.append(buffer.copy_(image))
        return inputs

    def _get_shared_inputs(self, call_index: int) -> list[Tensor]:
        images = [data[call_index].permute(0, 3, 1, 2) for data in self._shared_data.values()]
        return self._to_function_inputs([image.to(self._device) for image in images])

    def _load_next_inputs(self) -> list[Tensor]:
        """Returns the inputs of a timed call. For training, it uploads and degrades a batch."""
        if not self._is_training:
            return self._forward_inputs
        is_tuned = self._setting.is_tuned
        images = [image.to(self._device, non_blocking=is_tuned) for image in self._host_batch]
        if is_tuned:
            images = [image / 255 for image in images]
        if not self._degradation:
            return images
        kernels = self._blur_kernels.to(self._device, non_blocking=is_tuned)
        lr, hr = self._degradation(images[0].contiguous(), kernels)
        return self._to_function_inputs([lr, hr])

    def _call_on_shared_inputs(self, call_index: int) -> Outputs:
        if not self._is_training:
            return {"output": _to_numpy_nhwc(self._function(*self._forward_inputs))}
        inputs = self._get_shared_inputs(call_index)
        outputs = {}
        if self._setting.precision == "highest" and call_index == 0:
            with torch.no_grad():
                outputs["output"] = _to_numpy_nhwc(self._network(inputs[0]))
        loss = self._function(*inputs).item()
        return outputs | make_loss_output(call_index, loss)


def _to_numpy_nhwc(images: Tensor) -> np.ndarray:
    return images.permute(0, 2, 3, 1).float().cpu().numpy()
