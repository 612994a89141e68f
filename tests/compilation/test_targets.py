import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsr import UserError, compilation
from jaxsr.compilation import GPU_SPECS, Target, parse_target
from jaxsr.compilation.summary import format_report, summarize_report


@given(st.sampled_from(list(GPU_SPECS)), st.integers(1, 4096))
def test_valid_targets(name, device_count):
    assert parse_target(f"{name.upper()}:{device_count}") == Target(GPU_SPECS[name], device_count)
    assert parse_target(name) == Target(GPU_SPECS[name], 1)


@pytest.mark.parametrize("text", ["", "tpu", "h100:", "h100:0", "h100:-1", "h100:2:2", "t4:4097"])
def test_invalid_targets_raise(text):
    with pytest.raises(UserError, match=f"in target '{text}'"):
        parse_target(text)


@pytest.mark.cuda_extra
@pytest.mark.parametrize("text", ["t4", "l4:2", "a100:12", "a100-80gb", "h200:16"])
def test_a_function_compiles_for_each_card(text):
    target = parse_target(text)
    devices = compilation.get_target_devices(target)
    assert [device.device_kind for device in devices] == [
        target.card.device_kind
    ] * target.device_count

    def apply_sine_repeatedly(x):
        return jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=7)[0]

    vector = jax.ShapeDtypeStruct((10**6,), jnp.float32)
    lowered = compilation.lower_function(apply_sine_repeatedly, vector, devices=devices)
    report = compilation.compile_program(lowered)
    assert report.argument_bytes == 4e6
    assert report.counts.kernels["fusion"].byte_count == pytest.approx(7 * 8e6, rel=0.01)


@pytest.mark.parametrize(
    ("fraction", "expected"), [(0.74, "yes"), (0.76, "only with XLA_PYTHON"), (0.99, "no. Hint")]
)
def test_fit_accounts_for_preallocation(fraction, expected):
    target = parse_target("t4")
    third = int(fraction * target.card.memory_bytes / 3)
    counts = compilation.ProgramCounts({}, {}, 0, 0)
    report = compilation.ProgramReport(counts, third, third, third, 0, "")
    assert f" {expected}" in format_report(report, target, "Hint").splitlines()[1]
    assert summarize_report(report, target)["fits"] == (expected == "yes")
