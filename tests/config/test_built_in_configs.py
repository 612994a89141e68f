"""Every file in configs/ builds at its full size, and trains at a reduced size."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxsr
from jaxsr import models, weights
from jaxsr.config import list_built_in_configs, load_config
from jaxsr.training import inputs, setup
from tests.support.helpers import build_random_model, build_randomized
from tests.support.perceptual_weights import create_vgg_tensors, write_tensors
from tests.support.small_models import SMALL_MODEL_CONFIGS

SIZE_ARGUMENTS = (
    "channels",
    "blocks",
    "groups",
    "growth",
    "layers",
    "encoders",
    "middle",
    "decoders",
)


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    """A directory of small substitutes for the weights that the configs would download."""
    directory = tmp_path_factory.mktemp("weights")
    jaxsr.save(build_random_model("RRDBNet", **get_small_sizes("RRDBNet")), directory / "generator")
    discriminator = build_randomized(lambda rngs: models.UNetDiscriminator(2, rngs=rngs))
    weights.save_discriminator(discriminator, directory / "discriminator")
    write_tensors(directory / "vgg19", create_vgg_tensors(19))
    return directory


@pytest.fixture(scope="module")
def compiled_steps():
    """The compiled step of each reduced config. Many configs differ only in sizes."""
    return {}


def get_small_sizes(model_name):
    small_config = SMALL_MODEL_CONFIGS[model_name]
    sizes = {name: value for name, value in small_config.items() if name in SIZE_ARGUMENTS}
    if model_name == "EDSR":  # Its presets differ in the residual scale too.
        sizes["residual_scale"] = 1
    return sizes


def load_reduced_config(name, weights_directory, photo_directory):
    config = load_config(name)
    overrides = {
        "data.train": photo_directory / "train",
        "data.batch_size": 2,
        "data.patch_size": 24,
    }
    overrides |= {"steps": 2, "val_every": 2, "save_every": 2}
    if "name" in config.model.model_fields_set:
        overrides["model"] = get_small_sizes(config.model.name)
    if config.finetune.source and config.finetune.source not in weights.BUNDLED_MODELS:
        assert config.finetune.source in weights.PUBLISHED_MODELS
        overrides["finetune.source"] = weights_directory / "generator"
    if "vgg" in config.loss:
        overrides |= {"loss.vgg.network": weights_directory / "vgg19", "data.patch_size": 16}
    if config.discriminator.source:
        assert config.discriminator.source in weights.PUBLISHED_MODELS
        overrides["discriminator.source"] = weights_directory / "discriminator"
    elif "gan" in config.loss:
        overrides["discriminator.channels"] = 2
    return load_config(name, overrides)


def get_program_key(config):
    """Returns the settings that affect the compiled step, which excludes the initial weights."""
    settings = config.model_dump_json(exclude={"finetune", "discriminator", "workdir"})
    return settings, config.discriminator.name


@pytest.mark.parametrize("name", sorted(list_built_in_configs().keys() - {"finetune"}))
def test_the_scale_matches_the_config_name_and_divides_the_patch_size(name):
    config = load_config(name)
    model = nnx.eval_shape(lambda: models.build(config.model.model_dump(), rngs=nnx.Rngs(0)))
    assert config.data.patch_size % model.scale == 0
    assert "_x" not in name or name.endswith(f"_x{model.scale}")


@pytest.mark.parametrize("name", list_built_in_configs())
def test_two_steps_are_finite_and_update_the_parameters(
    name, weights_directory, photo_directory, compiled_steps, one_device
):
    config = load_reduced_config(name, weights_directory, photo_directory)
    model, config = setup.build_model(config, None)
    step = setup.build_train_step(config, model)
    step.compiled = compiled_steps.setdefault(get_program_key(config), step.compiled)
    batches = inputs.build_batches(config, step.degradation)
    state = step.init()
    initial_state = jax.tree.map(np.array, state)
    for index in range(2):
        state, metrics = step(state, batches[index])
        assert np.isfinite(list(metrics.values())).all()
    assert {term.removesuffix("_loss") for term in metrics} > config.loss.keys()
    assert are_updated(initial_state.params, state.params)
    if "gan" in config.loss:
        assert are_updated(initial_state.discriminator.params, state.discriminator.params)


def are_updated(old_params, new_params):
    """Returns whether all arrays are finite and most of them have changed."""
    pairs = zip(jax.tree.leaves(old_params), jax.tree.leaves(new_params), strict=True)
    distances = [np.abs(old - new).max() for old, new in pairs]
    return np.isfinite(distances).all() and np.median(distances) > 0
