"""Benchmarks and studies of jaxsr. Run them from the root of the checkout.

- `python -m benchmarks` and `python -m benchmarks.gpu` compare jaxsr's speed with PyTorch's.
- `speed` holds their harness, and the benchmarks of single components.
- `studies` holds the experiments on quality and reliability.
- `torch_reference` holds the PyTorch code that jaxsr is timed against.
"""
