from pathlib import Path

import pytest

from jaxsr.weights.torch.writer import serialize_state_dict


@pytest.fixture
def fixture_directory():
    """The directory of small files that PyTorch wrote."""
    return Path(__file__).parents[1] / "fixtures" / "torch"


@pytest.fixture
def save_tensors(tmp_path):
    """A function that writes a state dict as a PyTorch file, and returns its path."""

    def save(tensors, file_name="model.pth"):
        path = tmp_path / file_name
        path.write_bytes(serialize_state_dict(tensors, {}, None))
        return path

    return save
