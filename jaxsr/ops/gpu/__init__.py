"""Pallas kernels for stacks of 64-channel 3x3 convolutions on Hopper GPUs (H100, H200)."""
