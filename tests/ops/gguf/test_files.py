"""`gguf.load` and `gguf.metadata`, on files that the gguf package writes."""

import gzip
import os
import struct
import subprocess
import sys
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.gguf import QuantizedMatrix, dequantize, load, metadata
from tests.support.quants import random_bytes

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


def write(path, extra=(), *, alignment=None, keys=KEYS, arrays=ARRAYS, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, (data, qtype) in {**dict(extra), **QUANTIZED, "brain": (BFLOAT16.view(np.uint8), "BF16")}.items():
        writer.add_tensor(name, data, raw_dtype=Type[qtype])
    for name, x in arrays.items():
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
    with jax.transfer_guard("disallow"):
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


def test_nested_arrays_and_any_key_are_as_stored(tmp_path):
    keys = {"ragged": [[1, 2], [3]], "mixed": [["a", "b"], [0.5], [[True]]], "GGUF.version": "ours"}
    assert metadata(write(tmp_path / "model.gguf", keys=keys)) == {"general.architecture": "llama", **keys}


def test_every_type_of_value_in_either_byte_order(tmp_path):
    values = {"UINT8": 255, "INT8": -128, "UINT16": 65535, "INT16": -2, "UINT32": 2**32 - 1, "INT32": -3}
    values |= {"UINT64": 2**64 - 1, "INT64": -(2**63), "FLOAT32": 0.25, "FLOAT64": 0.1, "BOOL": True, "STRING": "é"}
    for order in gguf.GGUFEndian:
        writer = gguf.GGUFWriter(tmp_path / order.name, "llama", endianess=order)
        for kind, value in values.items():
            writer.add_key_value(kind, value, gguf.GGUFValueType[kind])
            writer.add_key_value(f"{kind}s", [value] * 2, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        lists = {f"{kind}s": [value] * 2 for kind, value in values.items()}
        assert metadata(tmp_path / order.name) == {"general.architecture": "llama", **values, **lists}


@pytest.mark.parametrize(
    ("fits", "too_large"), [(np.int64(-(2**31)), np.int64(2**31)), (0.1, 1e300)], ids=["I64", "F64"]
)
def test_64_bit_values_are_narrowed_only_if_they_fit(tmp_path, fits, too_large):
    path = write(tmp_path / "model.gguf", arrays={"wide": np.array([fits])})
    np.testing.assert_allclose(load(path)["wide"], [fits], rtol=1e-7)
    write(path, arrays={"wide": np.array([fits, too_large])})
    with pytest.raises(ValueError, match=r"model.gguf has .* in its [IF]64 tensor wide, .*enable_x64"):
        load(path)
    with jax.enable_x64():
        assert load(path)["wide"].tolist() == [fits, too_large]


def test_a_quantised_vector_is_one_row(tmp_path):
    w = load(write(tmp_path / "model.gguf", {"bias": (random_bytes("Q8_0", (64,)), "Q8_0")}))["bias"]
    assert isinstance(w, QuantizedMatrix)
    assert w.shape == (1, 64)


def foreign(qtype, *shape):
    """Random blocks of a type that only the gguf package decodes. Every float16 in them is finite."""
    return np.random.default_rng(0).integers(0x78, size=gguf.quant_shape_to_byte_shape(shape, Type[qtype]), dtype="u1")


EXPANDED = ["IQ1_M", "IQ1_S", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ3_S", "IQ3_XXS", "NVFP4", "TQ1_0", "TQ2_0"]


def test_other_types_are_expanded_with_one_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxattn.gguf._tensors._DECODED_WEIGHTS", 4 * 512)
    extra = {qtype: (foreign(qtype, 2, 5, 512), qtype) for qtype in EXPANDED}
    extra["vector"] = foreign("TQ2_0", 256), "TQ2_0"
    path = write(tmp_path / "model.gguf", extra)
    with pytest.warns(UserWarning, match="model.gguf") as caught, jax.transfer_guard("disallow"):
        tensors = load(path)
    (warning,) = caught
    more = sum(tensors[name].nbytes - data.nbytes for name, (data, _) in extra.items())
    assert f"({', '.join(EXPANDED)})" in str(warning.message)
    assert f" {more / 1000:.1f} kB more" in str(warning.message)
    assert warning.filename == __file__
    for name, (data, qtype) in extra.items():
        expected = gguf.dequantize(data, Type[qtype]).astype(jnp.bfloat16)
        assert np.asarray(tensors[name]).dtype == expected.dtype
        np.testing.assert_array_equal(np.float32(tensors.pop(name)), np.float32(expected), strict=True)
    assert_is_whole(tensors)
    with warnings.catch_warnings(action="error"):
        assert_is_whole(load(path, skip_unsupported=True))
        assert_is_whole(load(path, names=tensors))


def test_types_that_the_package_cannot_decode(tmp_path):
    path = write(tmp_path / "model.gguf", {f"blk.{i}": (foreign("Q8_K", 2, 256), "Q8_K") for i in range(5)})
    with pytest.raises(ValueError, match=r"cannot decode: blk.0 \(Q8_K\), .* and 2 more.*skip_unsupported=True"):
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


@pytest.mark.parametrize("read", [load, metadata])
def test_a_truncated_file_is_told_its_full_size(path, read):
    data = path.read_bytes()
    path.write_bytes(data[:2000])
    with pytest.raises(ValueError, match=f"it has 2,000 bytes, and its header describes a file of {len(data):,},"):
        read(path)


def set_offsets(path, **offsets):
    data = bytearray(path.read_bytes())
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.name in offsets:
            end = tensor.field.offset + sum(part.nbytes for part in tensor.field.parts)
            data[end - 8 : end] = struct.pack("<Q", offsets[tensor.name])
    path.write_bytes(data)


@pytest.mark.parametrize("read", [load, metadata])
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ({"attn": 2}, "the offset of attn, 2, is not a multiple of 32"),
        ({"norm": 2**64 - 64}, "the offset of norm, .* wraps around"),
        ({"norm": 2**63}, "the offset of norm, .* wraps around"),
        ({"norm": 0}, "the tensors attn and norm overlap"),
        ({"attn": 32}, "the tensors attn and experts overlap"),
        ({"norm": 2**40}, "describes a file of 1,099,511,.*, which ends with the tensor norm"),
    ],
    ids=str,
)
def test_a_damaged_offset(path, read, offsets, message):
    set_offsets(path, **offsets)
    with pytest.raises(ValueError, match=f"model.gguf is .*{message}"):
        read(path)


def test_an_offset_into_a_tensor_that_is_skipped(tmp_path):
    path = write(tmp_path / "model.gguf", {"other": (foreign("IQ2_XS", 64, 256), "IQ2_XS")})
    set_offsets(path, norm=64)
    with pytest.raises(ValueError, match="the tensors other and norm overlap"):
        load(path, skip_unsupported=True)


def test_tensors_in_another_order_than_their_entries(tmp_path):
    path = write(tmp_path / "model.gguf", arrays={"zeros": np.zeros(8, "f"), "ones": np.ones(8, "f")})
    *_, first, second = (int(tensor.field.parts[-1][0]) for tensor in gguf.GGUFReader(path).tensors)
    set_offsets(path, zeros=second, ones=first)
    tensors = load(path)
    assert (tensors["zeros"].tolist(), tensors["ones"].tolist()) == ([1] * 8, [0] * 8)


def header(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def array_key(*levels):
    """A key whose arrays start with these pairs of an item type and a count, each inside the one before."""
    start = struct.pack("<Q3sI", 3, b"key", gguf.GGUFValueType.ARRAY)
    return start + b"".join(struct.pack("<IQ", gguf.GGUFValueType[kind], count) for kind, count in levels)


IMPOSSIBLE = {
    "numbers": (header(0, 1) + array_key(("UINT8", 2**40)), "too few for the 1,099,511,627,776 items of key"),
    "strings": (header(0, 1) + array_key(("STRING", 2**40)), "too few for the 1,099,511,627,776 items of key"),
    "inner array": (header(0, 1) + array_key(("ARRAY", 1), ("ARRAY", 2**17)), "too few for the 131,072 items of key"),
    "nesting": (header(0, 1) + array_key(*[("ARRAY", 1)] * 3000), "the arrays of key are nested more than 64 deep"),
    "keys": (header(0, 2**40), "too few for the 1,099,511,627,776 keys"),
    "tensors": (header(2**40, 0), "too few for the 1,099,511,627,776 tensors"),
    "zeros for tensors": (header(2**15, 0), "two tensors named ''"),
    "axes": (header(1, 0) + struct.pack("<Q1sI", 1, b"w", 2**16), "the tensor w has 65,536 axes"),
    "shape": (header(1, 0) + struct.pack("<Q1sI2Q", 1, b"w", 2, 2**32, 2**32), "the tensor w has the impossible shape"),
}


@pytest.mark.parametrize("case", IMPOSSIBLE)
def test_an_impossible_count_is_refused_before_it_is_followed(path, case):
    start, message = IMPOSSIBLE[case]
    metadata(path)  # The first call imports a module, whose memory must not count.
    path.write_bytes(start + bytes(2**20))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"model.gguf is .*{message}"):
            load(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**19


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
        (lambda data: b"\n<!DOCTYPE html>", "not a GGUF file: it is a web page"),
        (lambda data: b"Entry not found", "not a GGUF file: it starts with b'Entry not found'"),
        (lambda data: bytes(len(data)), "not a GGUF file: it starts with zeros"),
        (lambda data: struct.pack("<Q", 10) + b'{"w": {} }', "not a GGUF file: it is a safetensors file"),
        (lambda data: b"tjgg" + data[4:], "not a GGUF file: it has one of the GGML formats"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file: it is a Git LFS pointer"),
        (gzip.compress, "not a GGUF file: it is a gzip"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "not a valid GGUF file: .*version 1"),
    ],
)
def test_other_files(path, read, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.gguf is {message}"):
        read(path)


def test_a_download_that_has_its_full_size_from_the_start(path):
    path.with_name("model.gguf.aria2").touch()
    with pytest.raises(ValueError, match=r"model.gguf is an unfinished download, as model.gguf.aria2"):
        load(path)


def test_a_file_that_was_cut_into_pieces(path):
    data = path.read_bytes()
    for name, piece in {"model.gguf.part1of2": data[:2000], "model.gguf-split-b": data[2000:]}.items():
        path.with_name(name).write_bytes(piece)
        with pytest.raises(ValueError, match=f"{name} is .*join the pieces with cat"):
            load(path.with_name(name))


def test_big_endian(tmp_path):
    with pytest.raises(ValueError, match="is big-endian"):
        load(write(tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG))


def test_no_such_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        load(tmp_path)


@pytest.mark.slow
def test_only_files_need_the_package(path):
    program = (
        "import sys; sys.modules['gguf'] = None; import jaxattn, numpy as np\n"
        "print(jaxattn.gguf.QuantizedMatrix.from_bytes(np.zeros((1, 34), np.uint8), 'Q8_0'))\n"
        "jaxattn.gguf.load(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=False)
    assert done.stdout == "QuantizedMatrix(Q8_0[1, 32])\n"
    assert "gguf.load needs the gguf package" in done.stderr
