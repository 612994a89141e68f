"""PyTorch's train steps, with the order of operations of BasicSR and Real-ESRGAN."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.harness.settings import Setting
from benchmarks.torch_reference.loss_weights import GAN_WEIGHT

_EMA_DECAY = 0.999


class TrainStep:
    """A step with the L1 loss, Adam and an EMA of the weights."""

    def __init__(self, network: nn.Module, setting: Setting) -> None:
        self._network = network
        self._setting = setting
        self._weights = [weight.detach() for weight in network.parameters()]
        self._ema_weights = [weight.clone() for weight in self._weights]
        self._optimizer = self._build_optimizer(network)

    def __call__(self, lr: Tensor, *targets: Tensor) -> Tensor:
        """Updates the network on a batch that is on the device, and returns the loss."""
        self._optimizer.zero_grad()
        sr = self._call_with_autocast(self._network, lr)
        loss, metrics = self._update_weights(sr, *targets)
        if self._setting.is_tuned:
            torch._foreach_lerp_(self._ema_weights, self._weights, 1 - _EMA_DECAY)
        else:
            for metric in metrics:
                metric.item()
            for ema_weight, weight in zip(self._ema_weights, self._weights, strict=True):
                ema_weight.mul_(_EMA_DECAY).add_(weight, alpha=1 - _EMA_DECAY)
        return loss.detach()

    def _build_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(
            network.parameters(),
            lr=1e-4,
            betas=(0.9, 0.99),
            capturable=self._setting.uses_cuda_graph and self._weights[0].is_cuda,
            fused=self._setting.is_tuned or None,  # None selects PyTorch's default implementation.
        )

    def _call_with_autocast(self, network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        is_mixed = self._setting.precision == "bfloat16"
        device_type = inputs[0].device.type
        with torch.autocast(device_type, torch.bfloat16, enabled=is_mixed, cache_enabled=False):
            return network(*inputs).float()

    def _update_weights(self, sr: Tensor, *targets: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Backpropagates and applies Adam. Returns the loss and the metrics that BasicSR logs."""
        loss = functional.l1_loss(sr, *targets)
        loss.backward()
        self._optimizer.step()
        return loss, [loss]


class GANStep(TrainStep):
    """Real-ESRGAN's step. Its targets are `hr`, for the discriminator, and `hr` sharpened."""

    def __init__(
        self, network: nn.Module, setting: Setting, discriminator: nn.Module, vgg_loss: nn.Module
    ) -> None:
        super().__init__(network, setting)
        self._discriminator = discriminator
        self._vgg_loss = vgg_loss
        self._discriminator_optimizer = self._build_optimizer(discriminator)

    def _update_weights(self, sr: Tensor, *targets: Tensor) -> tuple[Tensor, list[Tensor]]:
        hr, sharpened_hr = targets
        self._discriminator.requires_grad_(False)
        pixel_loss = functional.l1_loss(sr, sharpened_hr)
        perceptual_loss = self._call_with_autocast(self._vgg_loss, sr, sharpened_hr)
        logits = self._call_with_autocast(self._discriminator, sr)
        adversarial_loss = GAN_WEIGHT * functional.softplus(-logits).mean()
        generator_loss = pixel_loss + perceptual_loss + adversarial_loss
        generator_loss.backward()
        self._optimizer.step()
        metrics = [pixel_loss, perceptual_loss, adversarial_loss]

        self._discriminator.requires_grad_(True)
        self._discriminator_optimizer.zero_grad()
        for images, sign in ((hr, -1), (sr.detach(), 1)):
            logits = self._call_with_autocast(self._discriminator, images)
            discriminator_loss = functional.softplus(sign * logits).mean()
            discriminator_loss.backward()
            metrics += [discriminator_loss, logits.detach().mean()]
        self._discriminator_optimizer.step()
        return generator_loss, metrics


def capture_cuda_graph(
    function: Callable[..., Tensor], example_inputs: list[Tensor]
) -> Callable[..., Tensor]:
    """Returns `function` as one CUDA graph. It must already have run on the current stream."""
    static_inputs = [example.clone() for example in example_inputs]
    function(*static_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        static_output = function(*static_inputs)

    def replay_graph(*inputs: Tensor) -> Tensor:
        for static_input, new_input in zip(static_inputs, inputs, strict=True):
            static_input.copy_(new_input)
        graph.replay()
        return static_output

    return replay_graph
