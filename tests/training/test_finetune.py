"""Transferring weights between models, and freezing parameters."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsr
from jaxsr.config.model_config import merge_model_config
from jaxsr.config.schema import ModelConfig
from jaxsr.models import get_model_config
from jaxsr.training import finetune
from jaxsr.weights import export_torch
from jaxsr.weights.variables import get_arrays
from tests.support.helpers import build_random_model

SOURCE = build_random_model("EDSR", scale=2, channels=4, blocks=2, residual_scale=0.5)


@pytest.mark.parametrize(
    ("model_settings", "expected"),
    [
        ({}, {"name": "EDSR", "scale": 2, "channels": 4, "residual_scale": 0.5}),
        ({"name": "EDSR", "preset": "baseline", "scale": 4}, {"scale": 4, "residual_scale": 0.5}),
        ({"name": "EDSR", "preset": "large"}, {"channels": 256}),
        ({"name": "MiniSR", "scale": 4}, {"name": "EDSR", "scale": 4, "channels": 4}),
        ({"name": "SRBaseline"}, {"name": "SRBaseline"}),
    ],
)
def test_the_config_overrides_the_source_model(model_settings, expected):
    model_config = merge_model_config(ModelConfig(**model_settings), SOURCE)
    assert model_config.items() >= expected.items()


def test_x2_weights_initialize_a_deeper_x4_network(capsys):
    settings = get_model_config(SOURCE) | {"scale": 4, "blocks": 3}
    model = jaxsr.models.build(settings, rngs=nnx.Rngs(0))
    initial_arrays = get_arrays(model)
    source_arrays = get_arrays(SOURCE)
    finetune.transfer_weights(SOURCE, model)
    for path, array in get_arrays(model).items():
        expected = source_arrays.get(path, initial_arrays[path])
        if ".blocks." in path:
            expected = np.concatenate([expected, initial_arrays[path][2:]])
        np.testing.assert_array_equal(array, expected)
    output = capsys.readouterr().out
    assert "Newly initialized: tail.stages.1.conv\n" in output
    assert "added blocks: body.blocks.conv1, body.blocks.conv2\n" in output
    assert "scale 2 to 4" in output


def test_incompatible_weights_raise():
    with pytest.raises(jaxsr.UserError, match="channels 4 to 8"):
        finetune.transfer_weights(SOURCE, build_random_model("EDSR", scale=2, channels=8, blocks=2))


def test_frozen_parameters_neither_decay_nor_count_in_clipping():
    params = nnx.state(SOURCE, nnx.Param)
    inner_optimizer = optax.chain(optax.clip_by_global_norm(1), optax.add_decayed_weights(1e-9))
    optimizer = finetune.freeze_parameters(inner_optimizer, SOURCE, ["head", "body.*.conv1"])
    updates, _ = optimizer.update(
        jax.tree.map(np.ones_like, params), optimizer.init(params), params
    )
    unchanged_layers = {
        path[-2] for path, update in nnx.to_flat_state(updates) if not update[...].any()
    }
    assert unchanged_layers == {"head", "conv1"}
    assert optax.tree.norm(updates) == pytest.approx(1)


@pytest.mark.parametrize(
    ("pattern", "message"), [("haed", "Did you mean 'head'"), ("*", "nothing")]
)
def test_invalid_freeze_patterns_raise(pattern, message):
    with pytest.raises(jaxsr.UserError, match=message):
        finetune.freeze_parameters(optax.sgd(1), SOURCE, [pattern])


class ListModel(nnx.Module):
    scale = 1

    def __init__(self, kernel_height, value):
        self.head = nnx.Param(np.full(9, value, np.float32))
        self.blocks = nnx.List([nnx.Param(np.full((kernel_height, 3, 2, 2), value, np.float32))])


def test_a_list_named_blocks_is_not_a_stack(capsys):
    model = ListModel(kernel_height=5, value=0)
    finetune.transfer_weights(ListModel(kernel_height=3, value=1), model)
    assert model.head[...].all()
    assert not model.blocks[0][...].any()
    assert "Newly initialized: blocks.0\n" in capsys.readouterr().out


def test_stacked_weights_initialize_an_edited_network():
    model = jax.tree.map(np.zeros_like, SOURCE)
    model.body[0].conv2 = jaxsr.layers.GELU()
    finetune.transfer_weights(SOURCE, model)
    for index in range(2):
        expected = SOURCE.body.blocks.conv1.kernel[index]
        np.testing.assert_array_equal(model.body[index].conv1.kernel[...], expected)


def test_single_blocks_of_nested_stacks_freeze():
    model = build_random_model("RCAN", scale=2, channels=4, groups=2, blocks=3)
    params = nnx.state(model, nnx.Param)
    patterns = ["body.blocks.0", "body.blocks.1.body.blocks.[0-1]"]
    optimizer = finetune.freeze_parameters(optax.sgd(1), model, patterns)
    updates, _ = optimizer.update(jax.tree.map(np.ones_like, params), optimizer.init(params))
    group = updates["body"]["blocks"]
    is_updated = group["body"]["blocks"]["conv1"]["kernel"][...].any((2, 3, 4, 5))
    assert is_updated.tolist() == [[False, False, False], [False, False, True]]
    assert group["conv"]["bias"][...].any(1).tolist() == [False, True]


def test_a_run_fine_tunes_a_pytorch_x2_file_at_x4_with_a_frozen_body(
    photo_directory, tmp_path, capsys
):
    source = build_random_model("EDSR", scale=2, channels=4, blocks=1)
    export_torch(source, tmp_path / "x2.pth")
    overrides = {
        "finetune": {"source": tmp_path / "x2.pth", "freeze": "head,body"},
        "data": {
            "train": photo_directory / "train",
            "val": photo_directory / "val",
            "patch_size": 24,
        },
        "optimizer.weight_decay": 0.1,
        "steps": 3,
        "workdir": tmp_path / "run",
    }
    trained_arrays = get_arrays(jaxsr.train("default", overrides))
    assert "Newly initialized: tail.stages.1.conv" in capsys.readouterr().out
    for path, source_array in get_arrays(source).items():
        change = np.abs(trained_arrays[path] - source_array).max()
        if path.startswith(("head", "body")):
            assert change < 1e-7, path
        else:
            assert 1e-6 < change < 1e-3, path
    np.testing.assert_equal(
        get_arrays(jaxsr.train("default", overrides)), trained_arrays
    )  # Resumed.


def test_freezing_keeps_the_checkpoint_keys_of_the_optimizer_state():
    params = nnx.state(SOURCE, nnx.Param)
    inner_optimizer = optax.scale_by_adam()
    optimizer = finetune.freeze_parameters(inner_optimizer, SOURCE, ["head", "body.blocks.0"])
    actual = jax.tree.leaves_with_path(optimizer.init(params))
    expected = jax.tree.leaves_with_path([None, inner_optimizer.init(params)])
    assert [path for path, _ in actual] == [path for path, _ in expected]
