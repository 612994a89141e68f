"""The train step: from uint8 patches to new weights in one compiled, data-parallel call."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxsr import backend, degrade, models
from jaxsr._utils.errors import UserError
from jaxsr._utils.types import PyTree
from jaxsr.devices import get_abstract_arrays, release_compiler_memory
from jaxsr.distributed.collectives import replicate_on_devices
from jaxsr.models.padding import call_padded, get_output_image
from jaxsr.ops import crop_border, rgb_to_gray, to_float
from jaxsr.training.data_parallel import REPLICATED, SHARDED, DataParallel
from jaxsr.training.gan import DiscriminatorState, DiscriminatorTrainer
from jaxsr.training.gradients import (
    accumulate_gradients,
    choose_micro_batch_count,
    compute_global_norm,
    drop_masked_gradients,
    fill_dropped_gradients,
)
from jaxsr.training.network import TrainableNetwork
from jaxsr.training.objective import GAN_TERM, LossNetworks, LossTerms, Objective

# With many steps queued, a CPU's collectives can deadlock, and an interrupt waits for them all.
_MAX_QUEUED_CPU_STEPS = 2

Batch = ArrayLike | tuple[ArrayLike, ArrayLike]
"""(N, H, W, 1 or 3) patches of uint8, uint16 or floats: targets to degrade, or (lr, hr) pairs."""

Augmentation = Callable[[Array, tuple[Array, Array]], tuple[Array, Array]]
"""Maps a PRNG key and an (lr, hr) pair of batches to another pair."""

Metrics = dict[str, Array]


class TrainState(NamedTuple):
    """Everything that a train step changes.

    Attributes:
        step: the number of completed steps, as an int32 scalar.
        params: the generator's parameters.
        buffers: its other variables, such as batch statistics and random streams.
        optimizer: the state of its optimizer.
        ema: the exponential moving average of `params`.
        discriminator: None without a GAN loss.
    """

    step: Array
    params: PyTree
    buffers: PyTree
    optimizer: optax.OptState
    ema: Any
    discriminator: DiscriminatorState | None = None


class FlatState(NamedTuple):
    """A `TrainState` as a list of arrays, which `jit` accepts and returns without Python code."""

    step: Array
    leaves: list[Array]


class _PerNetwork(NamedTuple):
    """The gradients or the buffers of both networks. `discriminator` is None without a GAN loss."""

    generator: Any
    discriminator: Any


State = TypeVar("State", TrainState, FlatState)


class TrainStep:
    """Degradation, augmentation, loss, update and EMA, with the batch sharded over the devices.

    >>> from jaxsr.models import MiniSR
    >>> step = TrainStep(MiniSR(2, channels=4, blocks=1, rngs=nnx.Rngs(0)), optax.adam(1e-3))
    >>> state = step.init()
    >>> state, metrics = step(state, jnp.zeros((8, 24, 24, 3), jnp.uint8))
    >>> int(state.step), sorted(metrics)
    (1, ['gradient_norm', 'l1', 'loss'])

    A step in which a loss or a gradient is not finite changes nothing but `state.step`.

    Args:
        model: an NNX module with a `scale`. It is not modified; `model(state)` gives the result.
        optimizer: updates the model's parameters.
        degradation: by default bicubic. Patches include its `margin`, which is then cropped.
        loss: each registered loss's weight, or its `weight` and arguments; by default L1.
        discriminator: for the loss "gan", an NNX module from images to logits.
        discriminator_optimizer: by default the same as `optimizer`.
        augment: maps a PRNG key and the (lr, hr) pair to another pair.
        mask: zeroes the gradients of frozen parameters, which are then not computed.
        ema: the decay of the EMA. With 0, the EMA equals the weights.
        micro_batches: the number of micro-batches to differentiate in sequence. The update is the
            same if every loss is a mean over samples, unless `compares_samples`: batch statistics
            then span one micro-batch. By default 1, except on CPUs when only the speed changes.
        seed: with the step number, determines the random draws of degradation and augmentation.
        devices: by default all.

    Attributes:
        degradation: the argument, or its default.
        batch_sharding: divides the first axis of a batch among the devices.
        state_sharding: replicates an array on every device.
        compares_samples: whether the step has batch statistics or a relativistic loss.
    """

    def __init__(
        self,
        model: models.Model,
        optimizer: optax.GradientTransformation,
        *,
        degradation: degrade.Degradation | None = None,
        loss: LossTerms | None = None,
        discriminator: nnx.Module | None = None,
        discriminator_optimizer: optax.GradientTransformation | None = None,
        augment: Augmentation = degrade.augment,
        mask: Callable[[Any], Any] = lambda gradients: gradients,
        ema: float = 0.999,
        micro_batches: int | None = None,
        seed: int = 0,
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        devices = devices or jax.devices()
        self._parallel = DataParallel(devices)
        self.backend = self._parallel.backend
        self.mesh = self._parallel.mesh
        self.state_sharding = NamedSharding(self.mesh, REPLICATED)
        self.batch_sharding = NamedSharding(self.mesh, SHARDED)

        self.degradation = degradation or degrade.Bicubic(model.scale)
        self._augment = augment
        self._image_channels = models.get_image_channels(model)
        self._seed = seed

        self.objective = Objective(loss or {"l1": 1})
        # As constants of the program, frozen weights would slow compilation and be held twice.
        self._frozen_leaves, self._frozen_structure = jax.tree.flatten(self.objective.networks)

        scaled_model = models.clone_with_scale(model, self.degradation.scale)
        self._generator = TrainableNetwork(scaled_model, self._parallel, _call_generator)
        self._inference_graph = nnx.graphdef(model)
        self._is_pre_upsampling = getattr(model, "any_scale", False)
        self._optimizer = optimizer
        self._mask = mask
        self._max_ema_decay = ema
        self._micro_batch_count = micro_batches
        self.compares_samples = bool(nnx.state(model, nnx.BatchStat))

        if (GAN_TERM in self.objective.weights) != (discriminator is not None):
            raise UserError(
                f"The loss '{GAN_TERM}' and `discriminator` require each other. Pass both or none."
            )
        self.discriminator_trainer = None
        if discriminator is not None:
            self.discriminator_trainer = DiscriminatorTrainer(
                discriminator,
                discriminator_optimizer or optimizer,
                self._parallel,
                **self.objective.arguments[GAN_TERM],
            )
            self.compares_samples |= self.discriminator_trainer.compares_samples

        self.compiled = jax.jit(
            self._step,
            out_shardings=self.state_sharding,
            donate_argnums=0,
            compiler_options=backend.get_compiler_options(devices),
        )
        self._is_on_host = backend.is_host_platform(devices)
        self._queued_losses: collections.deque[Array] = collections.deque()

    def init(self) -> TrainState:
        """Returns the state before step 1, replicated on every device."""
        create_state = jax.jit(self._create_state, out_shardings=self.state_sharding)
        return create_state(*self.replicate_state(self._get_initial_weights()))

    def __call__(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Executes one step.

        Args:
            state: from `init`, `flatten_state` or the previous call. Its arrays are donated.
            batch: (N, H, W, 1 or 3) targets with the degradation's margin, or an (lr, hr) pair.

        Returns:
            The next state, and scalar metrics: `loss`, each unweighted term and `gradient_norm`.
        """
        self.check_batch_size(len(jax.tree.leaves(batch)[0]))
        batch = jax.device_put(batch, self.batch_sharding)
        arrays = [state.step, *jax.tree.leaves(batch)]
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            # Only the outermost `jit` takes compiler options.
            return self._step(state, batch, self._frozen_leaves)
        state, metrics = self.compiled(state, batch, self.frozen_weights)
        if self._is_on_host:
            self._limit_queued_steps(metrics["loss"])
        return state, metrics

    def model(self, state: TrainState, *, ema: bool = True) -> models.Generator:
        """Returns the generator for inference.

        Args:
            state: gives the weights, which are copied.
            ema: whether to take the EMA weights instead of the raw ones.
        """
        params = state.ema if ema else state.params
        return _copy_for_inference(self._inference_graph, params, state.buffers)

    def discriminator(self, state: TrainState) -> nnx.Module:
        """Returns the discriminator for inference, with a copy of its weights in `state`."""
        if self.discriminator_trainer is None or state.discriminator is None:
            raise UserError("This step trains no discriminator.")
        graph = self.discriminator_trainer.network.graph
        return _copy_for_inference(graph, state.discriminator.params, state.discriminator.buffers)

    def flatten_state(self, state: TrainState) -> FlatState:
        """Returns `state` in a format that the step also takes, with less host time per call."""
        leaves, self._state_structure = jax.tree.flatten(state[1:])
        return FlatState(state.step, leaves)

    def unflatten_state(self, state: FlatState) -> TrainState:
        """Reverses `flatten_state`. Neither method copies an array."""
        return TrainState(state.step, *jax.tree.unflatten(self._state_structure, state.leaves))

    def replicate_state(self, state: PyTree) -> Any:
        """Returns a tree of arrays that every host holds, replicated on every device."""
        return replicate_on_devices(state, self.state_sharding)

    @functools.cached_property
    def frozen_weights(self) -> list[Array]:
        """The weights of the losses' networks, replicated on every device."""
        return self.replicate_state(self._frozen_leaves)

    def prepare_pair(self, batch: Batch, step: Array | int) -> tuple[Array, Array]:
        """Degrades `batch`, unless it is already a pair, and augments it.

        Args:
            batch: as for `__call__`.
            step: with `seed`, determines the random draws.

        Returns:
            The (N, H, W, C) inputs and the (N, H * scale, W * scale, C) targets, as floats.
        """
        keys = jax.random.split(jax.random.fold_in(jax.random.key(self._seed), step))
        if isinstance(batch, tuple | list):
            lr = _convert_patches(batch[0], self._image_channels)
            hr = _convert_patches(batch[1], self._image_channels)
        else:
            lr, hr = self.degradation(keys[0], _convert_patches(batch, self._image_channels))
            lr = crop_border(lr, self.degradation.margin)
            hr = crop_border(hr, self.degradation.margin * self.degradation.scale)
        return self._augment(keys[1], (lr, hr))

    def lower(self, batch: PyTree, platform: str | None = None) -> jax.stages.Lowered:
        """Lowers the step without putting any array on a device.

        Args:
            batch: gives the shape and dtype of a batch.
            platform: such as "tpu", to read the program of a platform other than the devices'.

        Returns:
            A program that takes a flattened state, a batch and `frozen_weights`.
        """
        state = self.flatten_state(jax.eval_shape(self._create_state, *self._get_initial_weights()))
        traced = self.compiled.trace(
            get_abstract_arrays(state, self.state_sharding),
            get_abstract_arrays(batch, self.batch_sharding),
            get_abstract_arrays(self._frozen_leaves, self.state_sharding),
        )
        if platform is None:
            return traced.lower()
        return traced.lower(lowering_platforms=(platform,))

    def check_batch_size(self, batch_size: int) -> None:
        """Raises a `UserError` unless `batch_size` divides among the devices and micro-batches."""
        micro_batch_count = self._micro_batch_count or 1
        divisor = self._parallel.device_count * micro_batch_count
        if batch_size % divisor == 0:
            return
        smaller_size = max(batch_size // divisor, 1) * divisor
        larger_size = math.ceil(batch_size / divisor) * divisor
        valid_sizes = " or ".join(map(str, sorted({smaller_size, larger_size})))
        shards = f"{self._parallel.device_count} devices"
        if micro_batch_count > 1:
            shards += f" x {micro_batch_count} micro-batches"
        raise UserError(
            f"A batch of {batch_size} does not divide among {shards}. "
            f"Set data.batch_size to {valid_sizes}."
        )

    def _limit_queued_steps(self, loss: Array) -> None:
        """Waits until at most `_MAX_QUEUED_CPU_STEPS` steps are unfinished."""
        if not self._queued_losses:
            release_compiler_memory()
        self._queued_losses.append(loss)
        if len(self._queued_losses) > _MAX_QUEUED_CPU_STEPS:
            jax.block_until_ready(self._queued_losses.popleft())

    def _get_initial_weights(self) -> list[Any]:
        """Returns the arguments of `_create_state`."""
        weights = [self._generator.params, self._generator.buffers]
        if self.discriminator_trainer is not None:
            network = self.discriminator_trainer.network
            weights += [network.params, network.buffers]
        return weights

    def _create_state(
        self, params: PyTree, buffers: PyTree, *discriminator_weights: Any
    ) -> TrainState:
        discriminator_state = None
        if self.discriminator_trainer is not None:
            discriminator_state = self.discriminator_trainer.create_state(*discriminator_weights)
        state = TrainState(
            step=jnp.zeros((), jnp.int32),
            params=params,
            buffers=buffers,
            optimizer=self._optimizer.init(params),
            ema=params,
            discriminator=discriminator_state,
        )
        return _copy_tree(state)  # Donation must not delete the caller's weights.

    def _step(
        self, state: State, batch: Batch, frozen_weights: Sequence[Array] = ()
    ) -> tuple[State, Metrics]:
        """Computes one step. `compiled` is this function under `jit`."""
        if isinstance(state, FlatState):
            new_state, metrics = self._step(self.unflatten_state(state), batch, frozen_weights)
            return self.flatten_state(new_state), metrics
        loss_networks = jax.tree.unflatten(self._frozen_structure, frozen_weights)
        buffers = _PerNetwork(state.buffers, None)
        if state.discriminator is not None:
            buffers = _PerNetwork(state.buffers, state.discriminator.buffers)
        with backend.use_backend(self._parallel.partitioned_backend):
            lr, hr = self.prepare_pair(batch, state.step)
            buffers, (gradients, metrics) = accumulate_gradients(
                functools.partial(self._compute_gradients, state, loss_networks),
                buffers,
                (lr, self.objective.compute_targets(hr)),
                self._micro_batch_count or self._choose_micro_batch_count(lr, hr),
            )
            gradients, metrics = self._parallel.all_reduce(gradients, metrics)
            return self._apply_gradients(state, gradients, buffers, metrics)

    def _choose_micro_batch_count(self, lr: Array, hr: Array) -> int:
        """Returns the fastest count, or 1 if the count could change the result."""
        count = choose_micro_batch_count(hr if self._is_pre_upsampling else lr, self._parallel)
        if count == 1 or self.compares_samples or not self.objective.is_sample_mean:
            return 1
        # Any buffer, such as a random stream, is updated once for each micro-batch.
        if self._generator.buffers or self._generator.mixes_samples(lr):
            return 1
        if self.discriminator_trainer and self.discriminator_trainer.network.mixes_samples(hr):
            return 1
        return count

    def _compute_gradients(
        self,
        state: TrainState,
        loss_networks: LossNetworks,
        buffers: _PerNetwork,
        micro_batch: tuple[Array, dict[str, Array]],
    ) -> tuple[_PerNetwork, tuple[_PerNetwork, Metrics]]:
        """Returns the new buffers, and the gradients and metrics of one (lr, targets) pair."""
        lr, targets = micro_batch
        (sr,), pullback, generator_buffers = self._generator.compute_vjp(
            state.params, buffers.generator, [lr]
        )
        expected_shape = jax.tree.leaves(targets)[0].shape
        if sr.shape != expected_shape:
            raise UserError(
                f"The model turns {lr.shape} into {sr.shape}, not into {expected_shape}."
            )
        sr_gradient, metrics = self.objective.compute_gradient(
            sr, targets, loss_networks, self._parallel
        )

        discriminator_buffers = None
        discriminator_gradients = None
        if self.discriminator_trainer and state.discriminator:
            # Every micro-batch starts from the step's singular vectors, as the whole batch would,
            # but continues the random streams.
            random_state = nnx.filter_state(buffers.discriminator, nnx.RngState)
            start_buffers = nnx.merge_state(state.discriminator.buffers, random_state)
            gan = self.discriminator_trainer.compute_gradients(
                state.discriminator._replace(buffers=start_buffers), sr, targets[GAN_TERM]
            )
            gan_weight = self.objective.weights[GAN_TERM]
            metrics |= gan.metrics
            metrics["loss"] += gan_weight * gan.metrics[GAN_TERM]
            sr_gradient += gan_weight * gan.sr
            discriminator_buffers = gan.buffers
            discriminator_gradients = gan.params

        (generator_gradients,) = pullback([sr_gradient])
        generator_gradients = drop_masked_gradients(generator_gradients, self._mask, state.params)
        gradients = _PerNetwork(generator_gradients, discriminator_gradients)
        return _PerNetwork(generator_buffers, discriminator_buffers), (gradients, metrics)

    def _apply_gradients(
        self, state: TrainState, gradients: _PerNetwork, buffers: _PerNetwork, metrics: Metrics
    ) -> tuple[TrainState, Metrics]:
        """Updates both networks and the EMA, unless a metric or a gradient is not finite."""
        generator_gradients = self._mask(fill_dropped_gradients(gradients.generator, state.params))
        generator_gradients, metrics["gradient_norm"] = compute_global_norm(
            generator_gradients, self.backend
        )
        updates, optimizer_state = self._optimizer.update(
            generator_gradients, state.optimizer, state.params
        )
        params = optax.apply_updates(state.params, updates)

        discriminator_state = state.discriminator
        if self.discriminator_trainer and discriminator_state:
            discriminator_gradients, metrics["discriminator_gradient_norm"] = compute_global_norm(
                gradients.discriminator, self.backend
            )
            discriminator_state = self.discriminator_trainer.update_state(
                discriminator_state, discriminator_gradients, buffers.discriminator
            )

        # The decay starts low, so that the random initial weights soon leave the EMA.
        step_count = state.step.astype(jnp.float32)
        decay = jnp.minimum(self._max_ema_decay, step_count / (step_count + 9))
        ema = optax.incremental_update(params, state.ema, 1 - decay)

        # A select fuses with the update, where a `cond` would make a GPU wait for the host.
        is_finite = jnp.isfinite(jnp.stack(list(metrics.values()))).all()
        new_state = TrainState(
            state.step, params, buffers.generator, optimizer_state, ema, discriminator_state
        )
        new_state = jax.tree.map(functools.partial(jnp.where, is_finite), new_state, state)
        return new_state._replace(step=state.step + 1), metrics


def _convert_patches(patches: ArrayLike, image_channels: int) -> Array:
    """Converts (N, H, W, 1 or 3) patches to floats in [0, 1] with `image_channels` channels."""
    pixels = to_float(patches)
    if pixels.shape[-1] == 3 and image_channels == 1:
        return rgb_to_gray(pixels)
    if pixels.shape[-1] == 1:
        return jnp.repeat(pixels, image_channels, -1)
    return pixels


def _call_generator(model: models.Model, lr: Array) -> Array:
    return get_output_image(model, call_padded(operator.call, model, lr))


def _copy_for_inference(graph: nnx.GraphDef[Any], params: PyTree, buffers: PyTree) -> Any:
    """Returns a module in evaluation mode, with a copy of replicated weights on one device."""
    local_weights = jax.tree.map(lambda array: array.addressable_data(0), (params, buffers))
    network = nnx.merge(graph, *_copy_tree(local_weights))
    network.eval()
    return network


@jax.jit
def _copy_tree(tree: PyTree) -> Any:
    return jax.tree.map(jnp.copy, tree)
