"""Fixtures that the `conftest.py` files of both the tests and the benchmarks import."""

import pytest


@pytest.fixture
def torch():
    """The seeded PyTorch module. The test is skipped if the PyTorch oracles are not installed."""
    pytest.importorskip("basicsr", reason="PyTorch and BasicSR are not installed")
    import torch

    torch.manual_seed(0)
    return torch
