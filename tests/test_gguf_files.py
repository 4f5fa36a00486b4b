"""`gguf.load` and `gguf.metadata`, on files that the gguf package writes."""

import gzip
import os
import struct
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.gguf import QuantizedMatrix, dequantize, load, metadata
from tests.quants import random_bytes

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType

_VALUES = np.random.default_rng(0).normal(size=(3, 32))
ARRAYS = {
    "norm": _VALUES[0].astype(np.float32),
    "half": _VALUES.astype(np.float16),
    "ids": np.arange(5, dtype=np.int32),
    "größe": np.zeros((0, 4), np.float32),
}
BFLOAT16 = _VALUES.astype(jnp.bfloat16)
QUANTIZED = {
    "attn": (random_bytes("Q5_0", (65, 576)), "Q5_0"),
    "experts": (random_bytes("Q4_K", (2, 20, 256)), "Q4_K"),
}
KEYS = {"name": "Füchsin 狐", "count": 7, "rate": 0.5, "flag": True, "words": ["a", "", "é"], "sizes": [1, 2, 3]}


def write(path, extra=(), *, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value in KEYS.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, (data, qtype) in {**dict(extra), **QUANTIZED, "brain": (BFLOAT16.view(np.uint8), "BF16")}.items():
        writer.add_tensor(name, data, raw_dtype=Type[qtype])
    for name, x in ARRAYS.items():
        writer.add_tensor(name, x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_is_whole(tensors):
    assert tensors.keys() == {*ARRAYS, *QUANTIZED, "brain"}
    for name, x in (ARRAYS | {"brain": BFLOAT16}).items():
        np.testing.assert_array_equal(tensors[name], x, strict=True)
    for name, (data, qtype) in QUANTIZED.items():
        np.testing.assert_array_equal(dequantize(tensors[name]), gguf.dequantize(data, Type[qtype]), strict=True)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf")


def test_mixed_types(path):
    tensors = load(path)
    path.write_bytes(b"")  # Nothing may still depend on the file.
    assert_is_whole(tensors)
    assert (tensors["experts"].qtype, tensors["experts"].shape) == ("Q4_K", (2, 20, 256))


def test_metadata(path):
    found = metadata(path)
    assert found == {"general.architecture": "llama", **KEYS}
    assert [type(found[name]) for name in KEYS] == [type(value) for value in KEYS.values()]


@pytest.mark.parametrize("name", ["модель 模型 é.gguf", "no extension", "UPPER.GGUF"])
@pytest.mark.parametrize("spell", [str, os.fsencode, lambda path: path], ids=["str", "bytes", "Path"])
def test_any_path(tmp_path, name, spell):
    assert_is_whole(load(spell(write(tmp_path / name))))


def test_a_read_only_file_behind_a_link(path):
    path.chmod(0o444)
    (link := path.with_name("link")).symlink_to(path)
    assert_is_whole(load(link))


def test_other_alignment_version_and_padding(tmp_path):
    path = write(tmp_path / "model.gguf", alignment=256)
    data = path.read_bytes()
    path.write_bytes(data[:4] + struct.pack("<I", 2) + data[8:] + bytes(1000))
    assert_is_whole(load(path))


def test_a_token_that_is_not_a_whole_character(path):
    path.write_bytes(path.read_bytes().replace("é".encode(), b"\xe2\x80", 1))
    assert metadata(path)["words"][2].encode(errors="surrogateescape") == b"\xe2\x80"


def test_an_empty_list(path):
    old = struct.pack("<IQ3i", gguf.GGUFValueType.INT32, 3, 1, 2, 3)
    path.write_bytes(path.read_bytes().replace(old, struct.pack("<IQ", gguf.GGUFValueType.STRING, 0)) + bytes(64))
    assert metadata(path)["sizes"] == []


def test_a_quantised_vector_is_one_row(tmp_path):
    w = load(write(tmp_path / "model.gguf", {"bias": (random_bytes("Q8_0", (64,)), "Q8_0")}))["bias"]
    assert isinstance(w, QuantizedMatrix)
    assert w.shape == (1, 64)


def test_unsupported_types(tmp_path):
    path = write(tmp_path / "model.gguf", {f"blk.{i}": (np.zeros((2, 18), np.uint8), "IQ4_NL") for i in range(5)})
    with pytest.raises(ValueError, match=r"blk.0 \(IQ4_NL\), .* and 2 more.*skip_unsupported=True"):
        load(path)
    assert_is_whole(load(path, skip_unsupported=True))
    assert metadata(path)["count"] == 7


def test_a_type_that_is_newer_than_the_package(tmp_path):
    path = write(tmp_path / "model.gguf", {"novel": (np.zeros((77, 18), np.uint8), "IQ4_NL")})
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<QQI", 32, 77, Type.IQ4_NL), struct.pack("<QQI", 32, 77, 200))
    )
    with pytest.raises(ValueError, match=r"novel \(type 200\)"):
        load(path)
    assert_is_whole(load(path, skip_unsupported=True))


def test_rows_that_do_not_fit_their_type(path):
    path.write_bytes(path.read_bytes().replace(struct.pack("<QQ", 576, 65), struct.pack("<QQ", 570, 65)))
    with pytest.raises(ValueError, match=r"model.gguf is not a valid GGUF file: .*attn .*570.*Q5_0.*32"):
        load(path)


def test_cut_anywhere(path):
    data = path.read_bytes()
    end = max(tensor.data_offset + tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors if tensor.n_bytes)
    for size in [*range(4, 700, 3), len(data) // 2, end - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"model.gguf is truncated or damaged: it has {size:,} bytes"):
            load(path)


def test_any_damage_to_the_header_loads_or_names_the_file(path):
    data, rng, refused = path.read_bytes(), np.random.default_rng(0), []
    for place in range(4, gguf.GGUFReader(path).data_offset):
        path.write_bytes(data[:place] + bytes([data[place] ^ rng.integers(1, 256)]) + data[place + 1 :])
        try:
            metadata(path)
        except ValueError as error:
            refused.append(str(error))
    assert len(refused) > 200
    assert all(message.startswith(f"gguf.metadata: {path} is ") for message in refused)


@pytest.mark.parametrize("read", [load, metadata])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "not a GGUF file: it is empty"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file: it starts with b'<!DOCTYPE html>'"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file: it is a Git LFS pointer"),
        (gzip.compress, "not a GGUF file"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "not a valid GGUF file: .*version 1"),
    ],
)
def test_other_files(path, read, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.gguf is {message}"):
        read(path)


def test_big_endian(tmp_path):
    with pytest.raises(ValueError, match="is big-endian"):
        load(write(tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG))


def test_no_such_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        load(tmp_path)


def test_only_files_need_the_package(path):
    program = (
        "import sys; sys.modules['gguf'] = None; import jaxattn, numpy as np\n"
        "print(jaxattn.gguf.QuantizedMatrix.from_bytes(np.zeros((1, 34), np.uint8), 'Q8_0'))\n"
        "jaxattn.gguf.load(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=False)
    assert done.stdout == "QuantizedMatrix(Q8_0[1, 32])\n"
    assert "gguf.load needs the gguf package" in done.stderr
