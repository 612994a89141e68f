"""Loading configs from files, mappings and overrides."""

import pytest

from jaxsr import UserError
from jaxsr.config import load_config
from jaxsr.config.loading import dump_config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_crlf_and_any_unicode_encoding_loads(tmp_path, encoding):
    text = "extends: edsr_large_x2\r\noptimizer:\r\n  learning_rate: 2e-4  # é\r\nsteps: 1e5\r\n"
    (tmp_path / "custom.yml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "custom.yml")
    assert config.optimizer.learning_rate == 2e-4
    assert config.steps == 100_000
    assert (config.model.preset, config.model.scale, config.data.patch_size) == ("large", 2, 96)


def test_a_dumped_config_loads_unchanged(tmp_path):
    config = load_config("default", {"data.train": "a: b #1", "optimizer.learning_rate": 1e-7})
    (tmp_path / "config.yaml").write_bytes(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config


def test_naming_a_model_or_a_loss_replaces_it():
    config = load_config("edsr_large_x2", {"model": "MiniSR", "loss": "l2", "loss.l1": 0.5})
    assert config.model.model_dump() == {"name": "MiniSR", "scale": 2}
    assert {name: term.weight for name, term in config.loss.items()} == {"l2": 1, "l1": 0.5}


def test_a_terms_weight_and_arguments_change_separately():
    base = {"loss": {"l1": 0.25, "vgg": {"weight": 3, "layers": {"conv1_2": 1, "conv5_4": 1}}}}
    overrides = {"loss.l1.sharpen": True, "loss.vgg": 2, "loss.vgg.layers": {"conv2_2": 4}}
    config = load_config(base, overrides | {"loss.vgg.layers.conv3_4": 5})
    assert config.model_dump()["loss"] == {
        "l1": {"weight": 0.25, "sharpen": True},
        "vgg": {"weight": 2, "sharpen": False, "layers": {"conv2_2": 4, "conv3_4": 5}},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes: 3", "Did you mean 'steps'"),
        ("optimizer: {learning_rat: 1}", "Did you mean 'optimizer.learning_rate'"),
        ("batch_size: 4", "Did you mean 'data.batch_size'"),
        ("steps: -1", "-1 for 'steps'"),
        ("steps: 1\nsteps: 2", "duplicate key"),
        ("data:\n\tflip: no", "not valid YAML"),
        ("data: photos", "group of settings"),
        ("extends: custom.yaml", "extends itself"),
        ("extends: edsr_baselin_x4", "Did you mean 'edsr_baseline_x4'"),
        ("", "no settings"),
    ],
)
def test_an_invalid_config_file_raises(tmp_path, text, message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "custom.yaml")


def test_a_directory_name_that_yaml_parses_as_a_number_is_accepted():
    config = load_config({"workdir": 2024, "data": {"train": 2024}})
    assert config.workdir.name == "2024"
    assert config.data.train.name == "2024"
