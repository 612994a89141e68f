"""Random flips, rotations and channel permutations."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Batches = TypeVar("Batches")


def augment(
    key: Array,
    batches: Batches,
    *,
    flip: bool = True,
    rotate: bool = True,
    shuffle_channels: bool = False,
) -> Batches:
    """Applies a random transform to each sample, and the same one in every array of `batches`.

    Args:
        key: the PRNG key.
        batches: a pytree of (N, H, W, C) arrays with the same N, such as `(lr, hr)`.
        flip: whether to flip half of the samples horizontally.
        rotate: whether to rotate by a random multiple of 90 degrees. It requires H == W.
        shuffle_channels: whether to permute the channels, which reduces overfitting on a small
            dataset.

    Returns:
        A pytree with the structure and the shapes of `batches`.
    """
    batch_size = len(jax.tree.leaves(batches)[0])
    flip_mask, rotate_180_mask, rotate_90_mask = jax.random.bernoulli(
        key, shape=(3, batch_size, 1, 1, 1)
    )

    def transform_batch(batch: Array) -> Array:
        if flip:
            batch = jnp.where(flip_mask, batch[:, :, ::-1], batch)
        if rotate:
            batch = jnp.where(rotate_180_mask, batch[:, ::-1, ::-1], batch)
            batch = jnp.where(rotate_90_mask, jnp.rot90(batch, axes=(1, 2)), batch)
        if shuffle_channels:
            channel_key = jax.random.fold_in(key, 1)
            sort_keys = jax.random.uniform(channel_key, (batch_size, 1, 1, batch.shape[-1]))
            batch = jnp.take_along_axis(batch, sort_keys.argsort(), axis=-1)
        return batch

    return jax.tree.map(transform_batch, batches)
