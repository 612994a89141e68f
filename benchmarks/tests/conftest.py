from tests.support.fixtures import torch

__all__ = ["torch"]
