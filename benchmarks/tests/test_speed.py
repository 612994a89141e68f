"""The commands that compare jaxsr's speed with PyTorch's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks.__main__ import main, select_peer_settings
from benchmarks.speed import report
from benchmarks.speed.harness.cases import HELD_OUT_CASES, MAIN_CASES, SMOKE_CASES
from benchmarks.speed.harness.results import CaseResult


def run_gpu_benchmark(tmp_path, *options):
    """Runs the smoke cases of `benchmarks.gpu`, and returns the process and its saved results."""
    output_path = tmp_path / "gpu.json"
    command = [sys.executable, "-m", "benchmarks.gpu", "--rows", "smoke", "--seconds", "0.01"]
    environment = {
        "TORCH_COMPILE_DISABLE": "1",  # Compiling takes a minute even at this size.
        "OMP_NUM_THREADS": "1",  # Parallel workers would spin-wait for each other's cores.
    }
    process = subprocess.run(
        [*command, "--json", output_path, *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return process, json.loads(output_path.read_text())


def make_result(case, **seconds_by_setting):
    defaults = {"first": 1, "peak": 1e6, "description": ""}
    measurements = {
        name: defaults | {"seconds": seconds} for name, seconds in seconds_by_setting.items()
    }
    return CaseResult(case, measurements)


@pytest.mark.usefixtures("torch")
def test_gpu_benchmark_checks_parity_and_times_gan_step(tmp_path):
    settings = ["--setting", "parity", "--setting", "eager", "--setting", "graphs"]
    process, results = run_gpu_benchmark(tmp_path, "--only", "ESRGAN", *settings)
    assert process.returncode == 0, process.stderr
    (measurements,) = results.values()
    assert measurements["jaxsr-exact"]["difference"] < 1e-4
    assert measurements["jaxsr-exact"]["update_agrees"]
    assert measurements["eager"]["seconds"] > 0
    assert 0 < measurements["graphs"]["difference"] < 0.1


def test_gpu_benchmark_reports_every_case_after_deadline(tmp_path):
    process, results = run_gpu_benchmark(tmp_path, "--deadline", "0.1", "--setting", "jaxsr")
    assert process.returncode == 1
    errors = [measurements["jaxsr"]["error"] for measurements in results.values()]
    assert errors == ["the deadline"] * 3


@pytest.mark.usefixtures("torch")
def test_cpu_benchmark_saves_resumes_and_reports(tmp_path):
    output_path = tmp_path / "cpu.json"
    arguments = ["--rows", "smoke", "--only", "forward", "--rounds", "1", "--json", output_path]
    first_run = CliRunner().invoke(main, [*arguments, "--setting", "channels-last"])
    assert first_run.exit_code == 0, first_run.output
    (measurements,) = json.loads(output_path.read_text()).values()
    assert measurements["channels-last"]["difference"] < 1e-4

    resumed_run = CliRunner().invoke(main, [*arguments, "--torch-python", "none"])
    assert resumed_run.output == first_run.output

    speedup = measurements["channels-last"]["seconds"] / measurements["jaxsr"]["seconds"]
    assert f"**{speedup:.2f}x**" in CliRunner().invoke(report.main, [str(output_path)]).output


def test_mean_speedups_use_fastest_peer_with_matching_outputs():
    results = [
        make_result(MAIN_CASES[0], jaxsr=1, eager=9, compile=8, openvino=3, ncnn=2),
        make_result(MAIN_CASES[1], jaxsr=1, eager=2, compile=3, openvino=0.5, ncnn=0.1),
        make_result(HELD_OUT_CASES[1], jaxsr=2, eager=1),
    ]
    results[1].measurements["ncnn"]["error"] = "the results differ by 1e-01"
    summary = report.format_summary(results)
    assert "Main cases, geometric means: forward 4.00x (2 cases, lowest 2.00x)" in summary
    assert "OpenVINO and ncnn 1.00x" in summary
    assert "Held-out cases, geometric means: train 0.50x" in summary
    assert "| 500 | differs |" in report.format_row(results[1])


def test_slow_setting_is_skipped_only_for_same_workload():
    results = [make_result(MAIN_CASES[0], eager=2, compile=1.1, **{"channels-last": 1})]
    expected = ["channels-last", "compile", "openvino", "ncnn"]
    assert select_peer_settings(MAIN_CASES[1], results) == expected
    assert "eager" in select_peer_settings(MAIN_CASES[2], results)


def test_case_names_are_unique():
    names = [case.name for case in MAIN_CASES + HELD_OUT_CASES + SMOKE_CASES]
    assert len(set(names)) == len(names)
