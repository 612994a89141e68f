"""Channel attention in few kernel launches."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsr.layers.gpu import patterns

_MAX_PARTIAL_SUMS = 8  # XLA adds this many inside their consumer, with no launch of its own.


def prepare_attention(attention: Any, batch_size: int) -> tuple[Any, Callable[[Any, Array], Array]]:
    """Returns a stack's attention weights, and the function that applies one block's to a batch.

    Squeeze and excitation gets a copy of its few weights for each sample. The sum of their
    gradients over the batch then takes one launch for the stack, instead of several for each block.
    """
    if not patterns.is_squeeze_excitation(attention):
        return attention, _apply_to_batch

    def copy_per_sample(weights: Array) -> Array:
        return jnp.broadcast_to(weights[:, None], (len(weights), batch_size, *weights.shape[1:]))

    return jax.tree.map(copy_per_sample, attention), jax.vmap(_apply_to_sample)


def _apply_to_batch(attention: Any, batch: Array) -> Array:
    return attention(batch)


def _apply_to_sample(attention: Any, sample: Array) -> Array:
    return attention(sample[None])[0]


class FoldedAttention(NamedTuple):
    """A residual block's second convolution, with the channel attention after it folded in.

    The mean of a convolution's output is linear in sums of its input. So for one image the mask is
    known before the convolution runs, and can scale its kernel. The convolution then adds the
    residual itself, and its unmasked output is never stored.

    Attributes:
        kernel, bias: of the convolution, times the residual scale.
        squeeze_kernel, squeeze_bias: from the input's (3, W, C) column sums, one for each kernel
            row, to the gate's hidden units.
        excite_kernel, excite_bias: from those to the mask's logits.
    """

    kernel: Array
    bias: Array
    squeeze_kernel: Array
    squeeze_bias: Array
    excite_kernel: Array
    excite_bias: Array

    @classmethod
    def from_blocks(cls, blocks: Any, height: int, width: int) -> "FoldedAttention":
        """Composes the weights of all blocks at once. Every field keeps the leading axis."""
        kernel = blocks.conv2.kernel[...]
        bias = blocks.conv2.bias[...]
        gate = blocks.attention.gate
        squeeze = gate.squeeze.kernel[...][:, 0, 0]
        composed = jnp.einsum("dyxio,dou->duyxi", kernel, squeeze, precision="highest")
        columns = _get_tap_coverage(width) / (height * width)
        columns = jnp.asarray(columns, kernel.dtype).reshape(1, 1, 1, 3, width, 1)
        return cls(
            kernel=blocks.residual_scale * kernel,
            bias=blocks.residual_scale * bias,
            squeeze_kernel=lax.optimization_barrier((composed[..., None, :] * columns).sum(3)),
            squeeze_bias=gate.squeeze.bias[...] + (bias[:, :, None] * squeeze).sum(1),
            excite_kernel=gate.excite.kernel[...][:, 0, 0],
            excite_bias=gate.excite.bias[...],
        )

    def compute_masked_weights(self, x: Array) -> tuple[Array, Array]:
        """Returns one block's kernel and bias times its mask, given the (1, H, W, C) input."""
        height = x.shape[1]
        rows = jnp.asarray(_get_tap_coverage(height), x.dtype)
        sums = jnp.dot(rows, x.reshape(height, -1), preferred_element_type=self.kernel.dtype)
        part_count = math.gcd(sums.size, _MAX_PARTIAL_SUMS)
        weights = self.squeeze_kernel.reshape(len(self.squeeze_kernel), part_count, -1)
        parts = lax.optimization_barrier((weights * sums.reshape(1, part_count, -1)).sum(-1))
        hidden = jax.nn.relu(sum(jnp.unstack(parts, axis=1), self.squeeze_bias))
        logits = sum(jnp.unstack(hidden[:, None] * self.excite_kernel), self.excite_bias)
        mask = jax.nn.sigmoid(logits)
        return self.kernel * mask[None, None, None], self.bias * mask


def _get_tap_coverage(length: int) -> np.ndarray:
    """Returns (3, length): whether each tap of a padded kernel's axis ever reads each pixel."""
    coverage = np.ones((3, length), bool)
    coverage[0, -1] = False
    coverage[2, 0] = False
    return coverage
