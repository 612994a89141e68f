"""Reads the precision of `evaluate` from the programs that JAX hands to the compiler."""

import re

import jax
import pytest

import jaxsr
from tests.support.helpers import build_random_model, crop_photo, save_with_pillow


@pytest.fixture
def dump_directory(tmp_path):
    jax.config.update("jax_dump_ir_to", str(tmp_path / "programs"))
    yield tmp_path / "programs"
    jax.config.update("jax_dump_ir_to", "")


def test_evaluate_ignores_a_bfloat16_default_precision(tmp_path, dump_directory):
    save_with_pillow(tmp_path / "hr" / "a.png", crop_photo(34, 38))
    model = build_random_model("EDSR", scale=2, channels=5, blocks=1)
    with jax.default_matmul_precision("bfloat16"):  # A TPU's default.
        jaxsr.evaluate(tmp_path / "hr", model)
    program_text = "".join(path.read_text() for path in dump_directory.glob("*.mlir"))
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", program_text)
    assert any("convolution" in product for product in products)
    assert [product for product in products if "HIGHEST" not in product] == []
