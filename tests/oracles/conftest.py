"""These tests compare jaxsr with third-party PyTorch code. `.ci/run` shows how to install it."""

import pytest

from tests.support.fixtures import torch

__all__ = ["torch"]


@pytest.fixture(autouse=True)
def require_torch(request):
    request.getfixturevalue("torch")
