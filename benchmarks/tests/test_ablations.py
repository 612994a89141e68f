import json

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from flax import nnx
from scipy import stats

import jaxsr
from benchmarks.studies.ablations import measurements
from benchmarks.studies.ablations.__main__ import main
from benchmarks.studies.ablations.report import format_gain, format_report
from benchmarks.studies.ablations.variants import CLAIMS, SCALE, VARIANTS
from jaxsr.models.registry import resolve_model_config
from tests.support.helpers import build_random_model, crop_photo, save_with_pillow


def test_every_variant_is_distinct_and_used_by_a_claim():
    configs = {json.dumps(resolve_model_config(**variant)) for variant in VARIANTS.values()}
    assert len(configs) == len(VARIANTS)
    compared_variants = {claim.variant for claim in CLAIMS} | {claim.baseline for claim in CLAIMS}
    assert compared_variants == set(VARIANTS)


def test_tiled_output_matches_whole_image_output():
    model = build_random_model("MiniSR", channels=4, blocks=2)
    lr = crop_photo(53, 101)
    expected = np.asarray(model(lr[None] / np.float32(255))[0])
    actual = measurements.upscale_in_tiles(model, lr)
    assert actual.shape == expected.shape
    border = model.receptive_radius * SCALE
    interior = np.s_[border:-border, border:-border]
    np.testing.assert_allclose(actual[interior], expected[interior], atol=1e-5)


def test_bicubic_psnr_matches_jaxsr_evaluate(tmp_path):
    save_with_pillow(tmp_path / "a.png", crop_photo(61, 83))
    model = jaxsr.models.Bicubic(SCALE)
    expected = jaxsr.evaluate(tmp_path, model).psnr
    actual = measurements.evaluate_model(model, tmp_path)["psnr"]
    assert actual == pytest.approx(expected, abs=0.005)


def test_checkerboard_is_measured_in_8_bit_values():
    class CheckerboardModel(nnx.Module):
        def __call__(self, lr):
            size = measurements.TILE_SIZE * SCALE
            signs = np.indices((size, size)).sum(0) % 2 * 2 - 1
            pattern = np.float32(signs[None, ..., None] * 5 / 255)
            return lr.repeat(SCALE, 1).repeat(SCALE, 2) + pattern

    assert measurements.measure_checkerboard(CheckerboardModel()) == pytest.approx(5, abs=1e-3)
    assert measurements.measure_checkerboard(jaxsr.models.Bicubic(SCALE)) < 1e-3


@pytest.mark.parametrize("seed", range(8))
def test_gain_matches_paired_t_test(seed):
    baseline = np.random.default_rng(seed).normal(30, 1, 3)
    variant = np.random.default_rng(seed + 10).normal(baseline + 0.1, 0.04)
    unpaired_result = {7: 0.0}
    text = format_gain(dict(enumerate(variant)), dict(enumerate(baseline)) | unpaired_result)
    t_test = stats.ttest_rel(variant, baseline)
    low, high = t_test.confidence_interval()
    assert f"{(low + high) / 2:+.3f} ± {(high - low) / 2:.3f}" in text
    assert ("noise" in text) == (t_test.pvalue > 0.05)


def test_report_counts_diverged_runs_and_escapes_names():
    diverged = {0: {"diverged": True, "parameters": 5}}
    report = format_report({"naf": diverged, "naf-gelu": diverged, "can": {}}, ["a|b"])
    assert "| `naf` | 5 | 0, and 1 diverged |" in report
    assert r"| a\|b |" in report
    assert "`can`" not in report


def test_command_resumes_and_rejects_changed_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(VARIANTS, "edsr", {"name": "MiniSR", "channels": 4, "blocks": 1})
    save_with_pillow(tmp_path / "train" / "a.png", crop_photo(90, 101))
    save_with_pillow(tmp_path / "Custom" / "HR" / "b.png", crop_photo(61, 83, seed=1))

    def run_command(*options):
        arguments = ["train", "Custom/HR", "--only", "edsr", "--steps", "10", *options]
        with jax.numpy_dtype_promotion("standard"):
            return CliRunner().invoke(main, arguments, catch_exceptions=False).output

    assert "| `edsr` | 2,184 | 2 |" in run_command("--seeds", "2")
    first, second = (json.loads(path.read_bytes()) for path in tmp_path.glob("runs/*/edsr.*.json"))
    assert first["scores"] != second["scores"]
    assert list(first["scores"]) == ["Custom"]
    assert "done in" not in run_command("--seeds", "2")
    assert "done in" not in run_command("--seeds", "3", "--no-train")
    monkeypatch.setitem(VARIANTS, "edsr", VARIANTS["edsr"] | {"blocks": 2})
    assert "`edsr`" not in run_command("--no-train")
    assert "other images or steps" in run_command("--steps", "11")
    assert "No variant matches 'esdr'" in run_command("--only", "esdr")
