"""The built-in generators: sizes, equations, receptive radii, configs and FLOPs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from skimage.color import rgb2ycbcr, ycbcr2rgb

import jaxsr
from jaxsr import layers, models
from tests.support import reference
from tests.support.generated_models import Generated, Windowed
from tests.support.helpers import assert_close, build_random_model, crop_photo
from tests.support.reference import apply_conv_layer
from tests.support.small_models import BUILT_IN_MODELS, SMALL_MODEL_CONFIGS


def build_abstract(name, **arguments):
    return nnx.eval_shape(lambda: models.build({"name": name, **arguments}, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("name", "preset", "counts_by_scale"),
    [
        ("SRCNN", None, {4: 57_281}),
        ("SRCNN", "9-1-5", {4: 8_129}),
        ("SRCNN", "9-1-5-rgb", {4: 20_099}),
        ("VDSR", None, {4: 664_704}),
        ("VDSR", "rgb", {4: 668_227}),
        ("EDSR", None, {2: 1_369_859, 3: 1_554_499, 4: 1_517_571}),
        ("EDSR", "large", {2: 40_729_603, 3: 43_680_003, 4: 43_089_923}),
        ("SRBaseline", None, {4: 1_517_571}),
        ("SRBaseline", "small", {4: 380_931}),
        ("RCAN", None, {2: 15_444_643, 3: 15_629_283, 4: 15_592_355, 8: 15_740_067}),
        ("CAN", None, {4: 5_893_795}),
        ("CAN", "can-s", {4: 1_780_747}),
        ("RRDBNet", None, {4: 16_697_987, 2: 16_703_171, 1: 16_723_907}),
        ("RRDBNet", "anime", {4: 4_467_779}),
        ("SRVGGNetCompact", None, {4: 621_424}),
        ("SRVGGNetCompact", "general", {4: 1_213_296}),
        ("NAFNet", None, {1: 29_159_715}),
        ("NAFNet", "sidd-64", {1: 115_982_915}),
        ("NAFNet", "gopro-32", {1: 17_111_907}),
        ("NAFNet", "gopro-64", {1: 67_888_835}),
    ],
)
def test_published_parameter_counts(name, preset, counts_by_scale):
    for scale, expected_count in counts_by_scale.items():
        model = build_abstract(name, preset=preset, scale=scale)
        assert models.count_parameters(model) == expected_count


def list_presets():
    presets = []
    for name in BUILT_IN_MODELS:
        presets += [(name, preset) for preset in models.MODELS[name].presets]
    return presets


@pytest.mark.parametrize(("name", "preset"), list_presets())
def test_initial_output_of_every_preset_is_bounded(name, preset):
    model = models.MODELS[name].preset(preset, rngs=nnx.Rngs(0))
    sr = model(np.float32(crop_photo(7, 7)[None] / 255))
    assert jnp.abs(sr).max() < 4
    assert sr.std() > 1e-3


def apply_srcnn(model, x):
    x = apply_conv_layer(model.conv1, x).clip(0)
    x = apply_conv_layer(model.conv2, x).clip(0)
    return apply_conv_layer(model.conv3, x)


def apply_vdsr(model, x):
    features = x
    for layer in [model.head, *model.body]:
        features = apply_conv_layer(layer.conv, features).clip(0)
    return x + apply_conv_layer(model.tail, features)


@pytest.mark.parametrize("y_only", [True, False])
@pytest.mark.parametrize(("name", "refine"), [("SRCNN", apply_srcnn), ("VDSR", apply_vdsr)])
def test_pre_upsampling_networks_match_reference(name, refine, y_only):
    model = build_random_model(name, **SMALL_MODEL_CONFIGS[name], y_only=y_only)
    lr = crop_photo(7, 9) / 255
    upsampled = reference.resize(lr, (7 * model.scale, 9 * model.scale))[None]
    if y_only:
        ycbcr = rgb2ycbcr(upsampled)
        luma = 255 * refine(model, ycbcr[..., :1] / 255)
        expected = ycbcr2rgb(np.concatenate([luma, ycbcr[..., 1:]], -1))
    else:
        expected = refine(model, upsampled)
    assert_close(model(np.float32(lr[None])), expected, 1e-5)


def test_srbaseline_with_input_skip_matches_reference(rng):
    model = build_random_model("SRBaseline", scale=2, channels=4, blocks=1, skip="nearest")
    lr = rng.random((1, 5, 7, 3), np.float32)
    (block,) = model.body
    x = apply_conv_layer(model.head, lr)
    hidden = apply_conv_layer(block.conv1, x)
    block_output = x + 0.1 * apply_conv_layer(block.conv2, np.maximum(hidden, 0.2 * hidden))
    x = x + apply_conv_layer(model.after_body, block_output)
    x = reference.pixel_shuffle(apply_conv_layer(model.tail.stages[0].conv, x), 2)
    expected = apply_conv_layer(model.tail.output, x) + lr.repeat(2, 1).repeat(2, 2)
    assert_close(model(lr), expected, 1e-5)


@pytest.mark.parametrize("category", ["activation", "attention", "norm", "upsampler"])
@pytest.mark.parametrize("name", ["SRBaseline", "RCAN", "RRDBNet"])
def test_residual_networks_accept_every_built_in_layer(name, category):
    for layer_name, entry in layers.LAYERS[category].items():
        if not entry.__module__.startswith("jaxsr"):
            continue
        arguments = {**SMALL_MODEL_CONFIGS[name], "channels": 16, category: layer_name}
        model = build_abstract(name, **arguments)
        models.set_compute_dtype(model, jnp.bfloat16)
        sr = jax.eval_shape(lambda model: model(jnp.ones((1, 3, 5, 3))), model)
        assert sr.shape == (1, 6, 10, 3)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("EDSR", {"scale": 4, "upsampler": "bicubic"}),
        ("EDSR", {"scale": 4, "upsampler": "bilinear"}),
        ("EDSR", {"scale": 4, "upsampler": "transposed"}),
        ("RRDBNet", {"scale": 1}),
        ("SRCNN", {}),
    ],
)
def test_receptive_radius_bounds_the_gradient_support(name, arguments, rng):
    model = build_random_model(name, **SMALL_MODEL_CONFIGS[name] | arguments)
    radius = model.receptive_radius
    center = radius + 4
    lr = rng.random((1, 1, 2 * center + 1, 3), np.float32).repeat(model.size_multiple, 1)
    output_columns = slice(center * model.scale, (center + 1) * model.scale)
    gradient = jax.grad(lambda lr: model(lr)[:, :, output_columns].sum())(lr)
    input_columns = np.flatnonzero(np.any(gradient, (0, 1, 3)))
    measured_radius = np.abs(input_columns - center).max()
    assert radius - 2 * model.size_multiple <= measured_radius <= radius


def test_remat_saves_memory_and_changes_no_gradient(rng):
    lr = rng.random((2, 16, 16, 3), np.float32)
    compute_gradients = jax.jit(jax.grad(lambda model: jnp.square(model(lr)).mean()))
    temp_bytes = {}
    gradients = {}
    for remat in (False, True):
        model = build_random_model("RCAN", scale=1, channels=16, groups=2, blocks=20, remat=remat)
        compiled = compute_gradients.lower(model).compile()
        temp_bytes[remat] = compiled.memory_analysis().temp_size_in_bytes
        gradients[remat] = compiled(model)
    assert temp_bytes[True] < 0.6 * temp_bytes[False]
    assert_close(gradients[True], gradients[False], 1e-5)


def test_intermediates_has_the_features_and_mask_of_each_block(rng):
    model = build_random_model(
        "EDSR", scale=2, channels=4, blocks=3, attention="sca", pixel_range=1, mean=(0, 0, 0)
    )
    lr = rng.random((2, 5, 7, 3), np.float32)
    recorded = layers.intermediates(model, lr)
    x = model.head(lr)
    assert sorted(recorded) == ["body.blocks.attention.mask", "body.features"]
    for index, block in enumerate(model.body):
        mask = block.attention.attend(block.conv2(nnx.relu(block.conv1(x))))
        x = block(x)
        assert_close([recorded[name][index] for name in sorted(recorded)], [mask, x], 1e-5)
    assert not nnx.state(model, nnx.Intermediate)


def test_batch_norm_learns_statistics_and_saves_them(rng, tmp_path):
    model = models.EDSR(2, channels=4, blocks=2, norm="batch", rngs=nnx.Rngs(0))
    lr = rng.random((2, 5, 7, 3), np.float32)
    model(lr)
    assert np.all(model.body.blocks.norm1.mean[...])
    jaxsr.save(model, tmp_path / "model")
    model.eval()
    np.testing.assert_array_equal(jaxsr.load(tmp_path / "model")(lr), model(lr))


def test_unregistered_class_with_a_registered_name_does_not_load(tmp_path):
    class SimAM(nnx.Module):
        def __call__(self, x):
            return x / 2

    model = build_random_model("EDSR", channels=4, blocks=1, attention=SimAM)
    jaxsr.save(model, tmp_path / "model")
    with pytest.raises(jaxsr.UserError, match="unregistered SimAM"):
        jaxsr.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("CAN", {"channels": 48}, "square"),
        ("CAN", {"attention": None, "gate": "plain"}, "apply only"),
        ("NAFNet", {"encoders": [1]}, "as many decoders"),
        ("RCAN", {"upsamplr": "nearest"}, "Did you mean 'model.upsampler'"),
        ("RCAN", {"preset": "rcn"}, "Did you mean 'rcan'"),
    ],
)
def test_invalid_configs_raise(name, arguments, message):
    with pytest.raises(jaxsr.UserError, match=message):
        build_abstract(name, **arguments)


def test_flops_match_the_analytic_count():
    pixel_count = 600 * 700
    srcnn = build_abstract("SRCNN", scale=2)
    srcnn_bias_count = 97
    assert models.count_flops(srcnn, 300, 350) == 2 * pixel_count * (57_281 - srcnn_bias_count)
    vdsr = build_abstract("VDSR", scale=2)
    assert models.count_flops(vdsr, 300, 350) == 2 * pixel_count * 664_704
    edsr = build_abstract("EDSR", scale=2)
    edsr_flops = 2 * pixel_count * 9 * 64 * (3 + 33 * 64 + 256 + 4 * 3)
    assert models.count_flops(edsr, 600, 700) == edsr_flops
    assert models.count_flops(edsr, 600, 700, folded=True) < 0.92 * edsr_flops


def test_has_user_code_for_networks_and_configs():
    assert not models.has_user_code({"name": "RCAN", "attention": "can"})
    assert not models.has_user_code(build_abstract("CAN", pooling="average", norm="batch"))
    assert models.has_user_code({"name": Generated.__name__})
    model = build_abstract("EDSR")
    model.after_body = lambda x: x
    assert models.has_user_code(model)
    assert models.has_user_code(Windowed())
