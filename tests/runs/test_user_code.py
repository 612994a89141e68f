"""A resumed run is refused if the code of a registered component has changed."""

import jax.numpy as jnp
import pytest

import jaxsr
from jaxsr.config import load_config
from jaxsr.degrade.degradation import DEGRADATIONS
from jaxsr.layers.registry import LAYERS
from jaxsr.losses.registry import LOSSES
from jaxsr.runs import user_code

CUSTOM_OVERRIDES = {
    "model": {"name": "EDSR", "activation": "custom_activation"},
    "loss": "custom_loss",
    "degradation": "CustomDegradation",
}


def register_components(monkeypatch, function):
    """Registers an activation, a loss and a degradation that all apply `function`."""

    class CustomDegradation:
        margin = 0

        def __init__(self, scale: int):
            self.scale = scale

        def __call__(self, key, hr):
            return function(hr[:, :: self.scale, :: self.scale]), hr

    monkeypatch.setitem(LAYERS["activation"], "custom_activation", lambda x: function(x))
    monkeypatch.setitem(LOSSES, "custom_loss", lambda sr, hr: function(abs(sr - hr)).mean())
    monkeypatch.setitem(DEGRADATIONS, "CustomDegradation", CustomDegradation)


def test_edited_code_is_refused_unless_the_run_has_no_fingerprint_of_it(
    tiny, tmp_path, one_device, monkeypatch
):
    overrides = CUSTOM_OVERRIDES | tiny | {"workdir": tmp_path, "steps": 1}
    register_components(monkeypatch, jnp.tanh)
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr("jaxsr.runs.fingerprints.summarize_user_code", lambda *_: {})
        jaxsr.train("default", overrides)
    jaxsr.train("default", overrides | {"steps": 2})  # Its checkpoint stores the fingerprints.
    jaxsr.train("default", overrides | {"steps": 2})

    register_components(monkeypatch, jnp.sin)
    expected = "code of the network, .* code of the degradation, .* code of the loss custom_loss"
    with pytest.raises(jaxsr.UserError, match=expected):
        jaxsr.train("default", overrides | {"steps": 2})


def test_built_in_components_are_not_fingerprinted():
    assert user_code.summarize_user_code(load_config("real_esrgan_x4"), None, None) == {}
