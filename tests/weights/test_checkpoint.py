import io
import pickle
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsr
from jaxsr.weights import read_tensors
from jaxsr.weights.checkpoint import read_checkpoint
from jaxsr.weights.torch.writer import serialize_state_dict

GRID = np.arange(24.0).reshape(4, 6)
CONTAINERS = [
    "tensors_zip.pth",
    "tensors_protocol4.pth",
    "tensors_legacy.pth",
    "tensors.safetensors",
]


def rewrite_archive(content, transform=lambda name, data: data, compression=zipfile.ZIP_STORED):
    output = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as source,
        zipfile.ZipFile(output, "w", compression) as target,
    ):
        for name in source.namelist():
            target.writestr(name, transform(name.partition("/")[2], source.read(name)))
    return output.getvalue()


def create_archive_with_pickle(transform):
    """Returns an archive of one tensor of 77 values, with `transform` applied to its pickle."""
    content = serialize_state_dict({"w": np.ones(77)}, {}, None)
    return rewrite_archive(
        content, lambda name, data: transform(data) if name == "data.pkl" else data
    )


@pytest.fixture
def try_read(tmp_path):
    """A function that reads bytes as a file within 20 MB, and returns the tensors or the error."""

    def read_content(content):
        (tmp_path / "file").write_bytes(content)
        tracemalloc.start()
        try:
            return read_tensors(tmp_path / "file")
        except jaxsr.UserError as error:
            assert str(error).isprintable()
            assert len(str(error)) < 1000
            return str(error)
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 20e6

    return read_content


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_dtype_and_memory_layout_is_read(fixture_directory, name):
    expected = dict.fromkeys(["whole", "half", "bfloat16", "double", "parameter"], GRID)
    expected |= {"transposed": GRID.T, "strided": GRID[1::2, 2:], "expanded": GRID[[0, 0, 0]]}
    expected |= {"count": np.array(7), "empty": np.zeros((0, 3))}
    actual = read_tensors(fixture_directory / name)
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        dtype = np.int64 if key == "count" else np.float32
        np.testing.assert_array_equal(actual[key], values.astype(dtype), strict=True)


def test_float8_tensors_become_float32(fixture_directory):
    expected = np.array([[0.5, -1.0, 1.5], [2.0, 0.25, -3.0]], np.float32)
    for file_name, values in {"float8.safetensors": expected, "float8.pth": expected.T}.items():
        tensors = read_tensors(fixture_directory / file_name)
        assert len(tensors) == 5
        for tensor in tensors.values():
            np.testing.assert_array_equal(tensor, values, strict=True)


def test_archive_saved_without_crcs_is_read(fixture_directory):
    actual = read_tensors(fixture_directory / "no_crc.pth")["float32"]
    np.testing.assert_array_equal(actual, [[0.5, -1.0, 1.5], [2.0, 0.25, -3.0]])


def test_profiler_buffers_are_ignored(try_read):
    keys = ["total_ops", "module.total_params", "module.conv.total_ops", "module.conv.weight"]
    assert list(try_read(serialize_state_dict(dict.fromkeys(keys, GRID), {}, None))) == [
        "conv.weight"
    ]


@pytest.mark.parametrize("prefix", ["net.", "model.module.", ""])
@pytest.mark.parametrize("sibling", ["loss", "perceptual_loss", "val_psnr", "netD"])
def test_training_modules_beside_the_network_are_ignored(try_read, prefix, sibling):
    tensors = {f"{prefix}conv.weight": GRID, f"{sibling}.features.0.weight": GRID}
    assert list(try_read(serialize_state_dict(tensors, {}, "state_dict"))) == ["conv.weight"]


def test_compressed_archive_with_cuda_tensors_is_read(fixture_directory, try_read):
    def set_gpu_device(name, data):
        assert name != "data.pkl" or b"\x03\0\0\0cpu" in data
        return data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:1")

    content = rewrite_archive(
        (fixture_directory / "tensors_zip.pth").read_bytes(), set_gpu_device, zipfile.ZIP_DEFLATED
    )
    np.testing.assert_array_equal(try_read(content)["transposed"], GRID.T)


def test_pickled_module_is_selected_over_optimizer_state(fixture_directory):
    tensors = read_tensors(fixture_directory / "module.pth")
    assert list(tensors) == ["1.weight", "1.bias"]
    assert list(tensors["1.bias"]) == [3, 4]


def test_ema_weights_are_preferred_and_reported(fixture_directory):
    checkpoint = read_checkpoint(fixture_directory / "ema.pth")
    assert checkpoint.tensors["w"] == 1
    assert "EMA" in checkpoint.notes[0]
    assert read_tensors(fixture_directory / "ema.pth", entry="params")["w"] == 0
    with pytest.raises(jaxsr.UserError, match="Did you mean 'params'"):
        read_tensors(fixture_directory / "ema.pth", entry="param")


@pytest.mark.parametrize("wrapper", [None, "state_dict", "params-ema", "model", "net", "anything"])
@pytest.mark.parametrize("prefix", ["", "module.", "netG.", "_orig_mod.module.", "model."])
def test_wrappers_and_prefixes_are_removed(try_read, wrapper, prefix):
    names = ["model.0.weight", "model.1.bias"]  # ESRGAN's own `model.` must stay.
    content = serialize_state_dict({prefix + name: GRID for name in names}, {}, wrapper)
    assert list(try_read(content)) == names


def test_ema_generator_is_selected_from_a_flat_state_dict(try_read):
    tensors = {"generator.w": GRID, "generator_ema.w": GRID + 1, "discriminator.w": GRID + 2}
    assert try_read(serialize_state_dict(tensors, {}, "state_dict"))["w"][0, 0] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "Git LFS pointer"),
        (b"\x89PNG\r\n", "an image"),
        (pickle.dumps({"a": 1}), "a pickle that torch.save did not write"),
        (b"\xff" * 99, "neither PyTorch nor safetensors"),
        (serialize_state_dict({}, {}, None), "no named tensors"),
    ],
)
def test_error_names_the_unsupported_file_type(try_read, content, message):
    assert message in try_read(content)


def test_error_names_optimizer_state_and_zip_archives(fixture_directory, try_read):
    assert "optimizer's state" in try_read((fixture_directory / "optimizer.state").read_bytes())
    assert "Unpack it first" in try_read((fixture_directory / "outputs.npz").read_bytes())


@pytest.mark.parametrize("protocol", [2, 5])
def test_nothing_is_imported_or_called(tmp_path, try_read, monkeypatch, protocol):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (tmp_path / "planted.py").write_text("def function(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    for payload in (pickle.dumps(FileCreator(), protocol), b"cplanted\nfunction\n)R."):
        assert "no named tensors" in try_read(
            create_archive_with_pickle(lambda _, payload=payload: payload)
        )
    assert not (tmp_path / "made").exists()
    assert "planted" not in sys.modules


def pickle_integer(value):
    return pickle.dumps(value, 2)[2:-1]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (
            lambda pickled: pickled.replace(b"KM\x85", pickle_integer(10**12) + b"\x85"),
            "more values than the file",
        ),
        (
            lambda pickled: pickled.replace(b"K\x01\x85", pickle_integer(2**63) + b"\x85"),
            "more values than the file",
        ),
        (
            lambda pickled: pickled.replace(b"K\x01\x85", pickle_integer(-1) + b"\x85"),
            "more values than the file",
        ),
        (
            lambda pickled: pickled.replace(b"KM\x85", pickle_integer(10**12) + b"\x85").replace(
                b"K\1\x85", b"K\0\x85"
            ),
            "far more than it holds",
        ),
        (lambda pickled: b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), "truncated or damaged"),
        (lambda pickled: b"\x80\x02}r\xff\xff\xff\xff.", "no named tensors"),  # A huge memo index.
        (lambda pickled: b"\x80\x02]q\x00h\x00a.", "nests far more"),  # A list within itself.
        (
            lambda pickled: b"\x80\x02})" + b"q\0h\0\x86" * 99 + b"Ns.",
            "no named tensors",
        ),  # A deep key.
    ],
)
def test_oversized_declarations_are_rejected(try_read, transform, message):
    assert message in try_read(create_archive_with_pickle(transform))


def test_excessive_compression_ratio_is_rejected(try_read):
    content = serialize_state_dict({"w": np.zeros(2 * 10**7, np.float32)}, {}, None)
    assert "claims to unpack" in try_read(
        rewrite_archive(content, compression=zipfile.ZIP_DEFLATED)
    )


@settings(max_examples=150)
@given(name=st.sampled_from(CONTAINERS), kept_fraction=st.floats(0.02, 1, exclude_max=True))
def test_truncated_files_are_reported_as_truncated(
    fixture_directory, try_read, name, kept_fraction
):
    content = (fixture_directory / name).read_bytes()
    assert "truncated" in try_read(
        content[: min(int(kept_fraction * len(content)), len(content) - 1)]
    )


EDITS = st.lists(
    st.tuples(st.integers(0, 10**6), st.binary(min_size=1, max_size=4)), min_size=1, max_size=4
)


def apply_edits(content, edits):
    content = bytearray(content)
    for offset, patch in edits:
        start = offset % len(content)
        content[start : start + len(patch)] = patch
    return bytes(content)


@settings(max_examples=500)
@given(name=st.sampled_from([*CONTAINERS, "module.pth"]), edits=EDITS, edits_pickle=st.booleans())
def test_corrupted_files_are_read_or_raise_user_errors(
    fixture_directory, try_read, name, edits, edits_pickle
):
    content = (fixture_directory / name).read_bytes()
    if edits_pickle and content.startswith(b"PK"):  # Edit the pickle, and keep the CRCs valid.
        content = rewrite_archive(
            content, lambda name, data: apply_edits(data, edits) if name == "data.pkl" else data
        )
    else:
        content = apply_edits(content, edits)
    result = try_read(content)
    assert isinstance(result, str) or all(type(x) is np.ndarray for x in result.values())


def test_corrupted_weights_fail_the_archive_crc(try_read):
    content = serialize_state_dict({"w": np.full(9, 3.0)}, {}, None)
    assert "damaged" in try_read(content.replace(np.float32(3).tobytes(), b"abcd", 1))
