"""Hand-written HLO with known counts."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsr.compilation import count_program
from jaxsr.compilation.counting import Totals
from jaxsr.compilation.hlo import parse_array_bytes

COMPUTATIONS = """HloModule example, is_scheduled=true

%read_row (p: f32[10,100], i: s32[]) -> f32[1,100] {
  %p = f32[10,100]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %view = f32[10,100]{1,0} bitcast(%p)
  ROOT %row = f32[1,100]{1,0} dynamic-slice(%view, %i, %i), dynamic_slice_sizes={1,100}
}

%write_row (p: f32[10,100], row: f32[1,100], i: s32[]) -> f32[10,100] {
  %p = f32[10,100]{1,0} parameter(0)
  %row = f32[1,100]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %updated = f32[10,100]{1,0} dynamic-update-slice(%p, %row, %i, %i)
}

%reduce_once (p: f32[25]) -> f32[25] {
  %p = f32[25]{0} parameter(0)
  %start = ((f32[25]{0}), f32[25]{0}) all-reduce-start(%p), replica_groups={{0,1}}, to_apply=%add
  ROOT %done = f32[25]{0} all-reduce-done(%start)
}

%inner_loop (p: f32[25]) -> f32[25] {
  %p = f32[25]{0} parameter(0)
  ROOT %w = f32[25]{0} while(%p), body=%reduce_once, backend_config={"known_trip_count":{"n":"5"}}
}

%copy_thrice (p: f32[25]) -> f32[25] {
  %p = f32[25]{0} parameter(0)
  %a = f32[25]{0} copy(%p)
  %b = f32[25]{0} copy(%a)
  ROOT %c = f32[25]{0} copy(%b)
}

%identity (p: f32[25]) -> f32[25] {
  ROOT %p = f32[25]{0} parameter(0)
}

ENTRY %main (x: f32[25]) -> f32[25] {
  %x = f32[25]{0} parameter(0)
  %table = f32[10,100]{1,0:T(8,128)} parameter(1)
  %row = f32[1,100]{1,0} parameter(2)
  %i = s32[] constant(3)
  %t = (f32[25]{0}, /*index=1*/s32[]) tuple(%x, /*index=1*/%i)
"""


def count_instruction(instruction):
    return count_program(f"{COMPUTATIONS}  ROOT %result = {instruction}\n}}\n")


def test_fusions_count_only_the_slices_that_they_access():
    read = count_instruction("f32[1,100] fusion(%table, %i), kind=kLoop, calls=%read_row")
    assert read.kernels == {"fusion": Totals(1, 400 + 4 + 400)}
    write = count_instruction("f32[10,100] fusion(%table, %row, %i), calls=%write_row")
    assert write.kernels == {"fusion": Totals(1, 400 + 4 + 400)}


def test_nested_loops_multiply_collectives():
    counts = count_instruction(
        'f32[25] while(%x), body=%inner_loop, backend_config={"known_trip_count":{"n":"3"}}'
    )
    assert counts.collectives == {"all-reduce": Totals(15, 1500)}
    assert (counts.launch_count, counts.host_synchronization_count) == (15, 0)


def test_a_dynamic_loop_synchronizes_and_counts_once():
    counts = count_instruction("f32[25] while(%x), condition=%identity, body=%copy_thrice")
    assert (counts.launch_count, counts.moved_bytes) == (4, 600)
    assert (counts.host_synchronization_count, counts.dynamic_loop_count) == (1, 1)


@pytest.mark.parametrize(
    "branches",
    [
        "branch_computations={%copy_thrice, %identity}",
        "true_computation=%copy_thrice, false_computation=%identity",
    ],
)
def test_a_conditional_counts_the_mean_of_its_branches(branches):
    counts = count_instruction(f"f32[25] conditional(%i, %x, %x), {branches}")
    assert counts.kernels["copy"] == Totals(1.5, 300)
    assert counts.host_synchronization_count == 1


@pytest.mark.parametrize("call", ["call(%x), to_apply", "async-start(%x), calls"])
def test_calls_are_inlined(call):
    assert count_instruction(f"f32[25] {call}=%copy_thrice").kernels == {"copy": Totals(3, 600)}


ALIASING = "output_to_operand_aliasing={{0}: (1, {})}"


@pytest.mark.parametrize(
    ("target", "attributes", "expected_bytes", "expected_in_place_count"),
    [
        ("mosaic_gpu_v2", "api_version=1", 100 + 4000 + 4000 + 16, 0),
        ("mosaic_gpu_v2", ALIASING, 100 + 16, 1),
        ("mosaic_gpu_v2", ALIASING + r', backend_config={c = "{\22bytes_accessed\22: 77}"}', 77, 0),
        ("__cublas$gemm", ALIASING, 100 + 4000 + 4000 + 16, 0),
        ("AllocateBuffer", "api_version=1", 0, 0),
    ],
)
def test_custom_calls(target, attributes, expected_bytes, expected_in_place_count):
    call = "(f32[10,100], u8[16]) custom-call(%x, %table)"
    counts = count_instruction(f'{call}, custom_call_target="{target}", {attributes}')
    assert counts.moved_bytes == expected_bytes
    assert counts.in_place_launch_count == expected_in_place_count
    assert counts.pallas_launch_count == (target == "mosaic_gpu_v2")


def test_unknown_syntax_is_an_error():
    with pytest.raises(ValueError, match="Cannot parse"):
        count_instruction("nonsense")
    with pytest.raises(ValueError, match="ENTRY"):
        count_program("")


ITEM_SIZES = {"pred": 1, "u8": 1, "f8e4m3fn": 1, "bf16": 2, "s32": 4, "c64": 8}


@given(st.lists(st.tuples(st.sampled_from(list(ITEM_SIZES)), st.lists(st.integers(0, 99)))))
def test_array_bytes(arrays):
    shapes = [f"{dtype}[{','.join(map(str, shape))}]{{1,0}}" for dtype, shape in arrays]
    expected = tuple(ITEM_SIZES[dtype] * math.prod(shape) for dtype, shape in arrays)
    assert parse_array_bytes(f"({', '.join(shapes)})") == expected
