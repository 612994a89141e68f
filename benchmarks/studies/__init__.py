"""Experiments on image quality, correctness and fault tolerance. Each module is a command."""
