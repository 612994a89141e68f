"""Per-device computations on a sharded batch, and the one all-reduce that combines them.

XLA's partitioner would all-reduce each gradient where it is computed: once per layer, and inside
loops. Here a gradient instead keeps a leading device axis until the end of the step. On one device
there is no such axis, and no method adds an operation.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxsr import backend
from jaxsr._utils.types import PyTree

AXIS_NAME = "data"
REPLICATED = PartitionSpec()
SHARDED = PartitionSpec(AXIS_NAME)


class PerDevice(NamedTuple):
    """A tree whose arrays have a leading axis with one entry for each device."""

    tree: PyTree


class DataParallel:
    """A mesh whose only axis divides the batch.

    Attributes:
        axis_name: for collectives inside `shard_map`. It is None on one device.
        backend: for code that runs on one device, or inside `shard_map`.
        partitioned_backend: for code that XLA partitions, which it cannot do to Pallas kernels.
    """

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self.mesh = Mesh(devices, (AXIS_NAME,), axis_types=(AxisType.Auto,))
        self.device_count = len(devices)
        self.backend = backend.select_backend(devices[:1])
        self.partitioned_backend = backend.select_backend(devices)
        self.axis_name = None
        if self.device_count > 1:
            self.axis_name = AXIS_NAME

    def map_devices(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """Returns `function` under `shard_map`. Pallas kernels do not support `check_vma`."""
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def add_device_axis(self, tree: PyTree) -> PerDevice:
        """Gives each device its own copy of a replicated tree, so that its gradient is local."""

        def broadcast_array(array: Array) -> Array:
            copies = jnp.broadcast_to(array, (self.device_count, *array.shape))
            return lax.with_sharding_constraint(copies, NamedSharding(self.mesh, SHARDED))

        return PerDevice(jax.tree.map(broadcast_array, tree))

    def compute_local_means(
        self, function: Callable[..., Array], *batches: Array, networks: Any
    ) -> Array:
        """Evaluates a mean over samples on each device's own samples.

        Args:
            function: `function(*batches, **networks)` returns a scalar.
            batches: arrays that are sharded along their first axis.
            networks: replicated modules by argument name.

        Returns:
            One value for each device, or the scalar itself on one device.
        """
        if self.device_count == 1:
            return function(*batches, **networks)

        def compute_local_mean(batches: Sequence[Array], networks: Any) -> Array:
            return function(*batches, **networks)[None]

        mapped = self.map_devices(compute_local_mean, (SHARDED, REPLICATED), SHARDED)
        return mapped(batches, networks)

    def all_reduce(
        self, gradients: PyTree, metrics: dict[str, Array]
    ) -> tuple[Any, dict[str, Array]]:
        """Combines the devices' results through one flat buffer.

        Args:
            gradients: a tree whose `PerDevice` subtrees are summed. The rest is already global.
            metrics: scalars, which are already global, or local means, which are averaged.

        Returns:
            Both arguments without device axes.
        """
        if self.device_count == 1:
            return gradients, metrics

        def sum_flat_buffer(addends: Any) -> Any:
            buffer, unravel = ravel_pytree(remove_device_axis(addends))
            return unravel(lax.psum(buffer, AXIS_NAME))

        subtrees, structure = jax.tree.flatten(gradients, is_leaf=_is_per_device)
        local_gradients = {}
        for index, subtree in enumerate(subtrees):
            if _is_per_device(subtree):
                local_gradients[index] = subtree.tree
        local_metrics = {}
        for name, value in metrics.items():
            if value.ndim > 0:
                local_metrics[name] = value / self.device_count
        mapped = self.map_devices(sum_flat_buffer, SHARDED, REPLICATED)
        gradient_sums, metric_means = mapped((local_gradients, local_metrics))
        subtrees = [gradient_sums.get(index, subtree) for index, subtree in enumerate(subtrees)]
        return jax.tree.unflatten(structure, subtrees), metrics | metric_means


def remove_device_axis(tree: PyTree) -> Any:
    """Inside `shard_map`, removes the device axis, which has length 1 there."""
    return jax.tree.map(lambda array: array.squeeze(0), tree)


def _is_per_device(node: Any) -> bool:
    return isinstance(node, PerDevice)
