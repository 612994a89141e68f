"""The sources and options of `jaxsr.load` that are independent of the file format."""

import jax
import numpy as np
import pytest

import jaxsr
from jaxsr.weights import load_with_notes
from tests.support.helpers import build_random_model


def test_a_run_directory_named_bicubic_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jaxsr.save(build_random_model("MiniSR", channels=4, blocks=1), "bicubic/model.safetensors")
    assert type(jaxsr.load("bicubic")) is jaxsr.models.MiniSR


def test_bicubic_loads_at_any_scale():
    assert type(jaxsr.load("Bicubic")) is jaxsr.models.Bicubic
    assert jaxsr.load("bicubic", scale=2).scale == 2
    assert jaxsr.load("bicubic", requested_scale=3).scale == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entry": "params"}, "entry does not apply to bicubic"),
        ({"scale": 2, "requested_scale": 3}, "contradicts"),
    ],
)
def test_invalid_options_for_bicubic_raise(options, message):
    with pytest.raises(jaxsr.UserError, match=message):
        jaxsr.load("bicubic", **options)


def test_blend_interpolates_two_sources(tmp_path):
    model = build_random_model("MiniSR", channels=4, blocks=1)
    jaxsr.save(model, tmp_path / "first")
    jaxsr.save(jax.tree.map(lambda x: 3 * np.asarray(x), model), tmp_path / "second")
    result = load_with_notes(tmp_path / "first", blend=(tmp_path / "second", 0.25))
    expected = 1.5 * np.asarray(model.head.bias[...])
    np.testing.assert_allclose(result.model.head.bias[...], expected, rtol=1e-6)
    assert result.notes == ["Blended with 0.25 of second."]
    with pytest.raises(jaxsr.UserError, match=r"\(source, amount\) pair"):
        jaxsr.load(tmp_path / "first", blend=0.25)
