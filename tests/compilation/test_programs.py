import jax
import jax.numpy as jnp
import pytest

import jaxsr
from jaxsr import UserError, compilation, layers, models, weights
from jaxsr.compilation.abstract_networks import (
    PUBLISHED_DISCRIMINATORS,
    PUBLISHED_GENERATORS,
    AbstractNetworkLoader,
)
from jaxsr.config.schema import FinetuneConfig
from jaxsr.models.registry import MODELS
from jaxsr.training import inputs, load_config, setup
from tests.support.helpers import crop_photo


@pytest.fixture(autouse=True)
def forbid_downloads(monkeypatch):
    monkeypatch.setattr(weights.downloads, "_fetch_url", lambda *_: pytest.fail("It downloads."))


@pytest.mark.parametrize("is_paired", [False, True])
def test_the_abstract_program_equals_that_of_training(is_paired):
    hr = crop_photo(40, 44)
    example = hr
    if is_paired:
        example = (hr[::2, ::2], hr)
    overrides = {"model": {"scale": 2, "channels": 4, "blocks": 1}, "finetune.freeze": "head"}
    overrides["data"] = {"train": [example], "patch_size": 16, "batch_size": 8}
    model, config = setup.build_model(load_config("default", overrides), None)
    step = setup.build_train_step(config, model)
    batch = jax.device_put(inputs.build_batches(config, step.degradation)[0], step.batch_sharding)
    with jax.numpy_dtype_promotion("standard"):
        expected = step.compiled.lower(step.flatten_state(step.init()), batch, step.frozen_weights)
        actual = compilation.lower_train_step(load_config("default", overrides), jax.devices())
    assert actual.as_text() == expected.as_text()


def test_published_networks_need_no_download():
    config = load_config("finetune", {"loss.lpips": 1})
    model, step = compilation.build_abstract_step(config, jax.devices()[:1])
    assert models.count_parameters(model) == 16_697_987
    assert step.objective.networks["vgg"]["network"].depth == 19
    assert step.objective.networks["lpips"]["network"].vgg.depth == 16
    discriminator = step.discriminator_trainer.network.params
    assert sum(x.size for x in jax.tree.leaves(discriminator)) == 4_376_897


def test_a_network_with_a_constant_array_lowers(monkeypatch):
    class ChannelReversal(models.Generator):
        def __init__(self, scale: int = 1, *, rngs):
            super().__init__(scale)
            self.conv = layers.Conv(3, 3, rngs=rngs)
            self.order = jnp.array([2, 1, 0])

        def forward(self, lr):
            return self.conv(lr)[..., self.order]

    monkeypatch.setitem(MODELS, "ChannelReversal", ChannelReversal)
    config = load_config("default", {"model": {"name": "ChannelReversal", "scale": 1}})
    lowered = compilation.lower_upscale(config, 5, 7, jax.devices()[:1])
    assert "stablehlo.gather" in lowered.as_text()


def test_every_published_name_has_an_architecture():
    assert {*PUBLISHED_GENERATORS, *PUBLISHED_DISCRIMINATORS} == weights.PUBLISHED_MODELS.keys()
    for settings in PUBLISHED_GENERATORS.values():
        models.registry.resolve_model_config(**settings)


@pytest.mark.parametrize("file", ["realesr-animevideov3.pth", "srcnn_x2.pth", "vdsr.pth"])
def test_architectures_match_the_published_files(public_data, file):
    expected = jaxsr.load(public_data / "checkpoints" / file, quiet=True)
    actual = AbstractNetworkLoader().load_generator(
        FinetuneConfig(source=file.removesuffix(".pth"))
    )
    assert models.get_model_config(actual) == models.get_model_config(expected)


def test_a_link_is_refused():
    with pytest.raises(UserError, match="downloads nothing"):
        AbstractNetworkLoader().load_generator(FinetuneConfig(source="hf://owner/repo/model.pth"))
