"""`gguf.load` for models that are too large for one file or one device: parts, names and shardings."""

import shutil
import struct

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxattn.gguf import load, metadata
from tests.ops.gguf.test_files import ARRAYS, KEYS, assert_is_whole, foreign, write
from tests.support import meshes
from tests.support.quants import random_bytes


def write_parts(folder, per_part=3, **options):
    """By default, 7 tensors in 3 parts."""
    folder.mkdir(exist_ok=True)
    write(folder / "model.gguf", split_max_tensors=per_part, **options)
    return sorted(folder.iterdir())


@pytest.fixture
def parts(tmp_path):
    return write_parts(tmp_path / "a [v2]")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_gives_the_whole_model(tmp_path, monkeypatch, small_first_shard):
    parts = write_parts(tmp_path, small_first_shard=small_first_shard)
    assert len(parts) == 3 + small_first_shard
    monkeypatch.chdir(tmp_path)
    for path in [*parts, parts[1].name, parts[::-1]]:
        assert_is_whole(load(path))
        assert metadata(path).items() >= KEYS.items()


def test_the_hugging_face_cache(tmp_path, parts):
    for folder in ("blobs", "snapshots"):
        (tmp_path / folder).mkdir()
    links = [tmp_path / "snapshots" / part.name for part in parts]
    for number, (part, link) in enumerate(zip(parts, links, strict=True)):
        part.rename(tmp_path / "blobs" / f"9f{number}")
        link.symlink_to(f"../blobs/9f{number}")
    (own := tmp_path / "mine.gguf").symlink_to(f"snapshots/{parts[0].name}")
    assert_is_whole(load(links[1]))
    assert_is_whole(load(own))
    with pytest.raises(ValueError, match=r"9f1 is part 2 of 3, but its name lacks -00002-of-00003.*under snapshots"):
        load(links[1].resolve())
    links[2].resolve().unlink()
    with pytest.raises(ValueError, match=r"00003-of-00003.gguf is a link to ../blobs/9f2, which is missing"):
        load(own)


@pytest.mark.parametrize("pattern", ["best-of-3.Q4_K-{:05}-of-00003.GGUF", "m_{}-of-3", "m-{:05}-of-00003 (1).gguf"])
def test_parts_that_were_renamed_alike_and_in_any_order(parts, pattern):
    renamed = [part.rename(part.with_name(pattern.format(i))) for part, i in zip(parts, (2, 3, 1), strict=True)]
    assert_is_whole(load(renamed[2]))
    assert metadata(renamed[2])["count"] == 7


def test_parts_with_other_names_are_given_as_a_list(parts):
    renamed = [part.rename(part.with_name(name)) for part, name in zip(parts, "cab", strict=True)]
    assert_is_whole(load(renamed))
    with pytest.raises(ValueError, match=r"c is part 1 of 3, but its name lacks .* pass a list"):
        load(renamed[0])
    with pytest.raises(ValueError, match="part 2 is not among the paths"):
        load(renamed[::2])


def test_a_merged_file_is_whole_whatever_its_name(tmp_path):
    assert_is_whole(load(write(tmp_path / "m-00001-of-00002.gguf", keys={"split.no": 0, "split.count": 0})))


def from_another_split(index, per_part, **options):
    return lambda last: shutil.copy(write_parts(last.parent / "other", per_part, **options)[index], last)


def with_number(number):
    old, new = (b"split.no" + struct.pack("<IH", 2, x) for x in (2, number))
    return lambda last: last.write_bytes(last.read_bytes().replace(old, new))


MISHAPS = {
    "missing": (lambda last: last.unlink(), r"is part 1 of 3, and .*LAST is missing\.$"),
    "in progress": (lambda last: last.rename(f"{last}.crdownload"), "LAST is missing. LAST.crdownload may be"),
    "cut": (lambda last: last.write_bytes(last.read_bytes()[:60]), "LAST is truncated"),
    "pointer": (lambda last: last.write_text("version https://git-lfs.github.com/spec/v1"), "LAST is .* LFS pointer"),
    "twice": (from_another_split(1, 3), "LAST is part 2 of 3, and so is .*00002-of-00003"),
    "other count": (from_another_split(2, 2), "LAST is part 3 of 4, but .* is part 1 of 3"),
    "other model": (from_another_split(2, 3, arrays=ARRAYS | {"x": np.ones(1)}), "LAST belongs to a model of 8 tens"),
    "overlap": (from_another_split(2, 4, small_first_shard=True), "and .*LAST both hold half"),
    "bad number": (with_number(3), "LAST is not a valid GGUF file: its split.no, 3, does not fit"),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_part_that_is_missing_or_wrong_is_named(parts, mishap):
    change, message = MISHAPS[mishap]
    change(parts[2])
    with pytest.raises(ValueError, match=f"^gguf.load: .*{message.replace('LAST', parts[2].name)}"):
        load(parts[0])
    assert metadata(parts[0])["count"] == 7


def test_parts_that_leave_a_gap(tmp_path, parts):
    first, *rest = write_parts(tmp_path / "other", 4, small_first_shard=True)
    with pytest.raises(ValueError, match="should hold 7 tensors but hold 4"):
        load([first, *parts[1:]])
    assert_is_whole(load([first, *rest]))


def test_names(parts):
    assert list(load(parts[0], names="norm")) == ["norm"]
    assert load(parts[0], names=iter(["größe", "attn"])).keys() == {"größe", "attn"}
    assert load(parts[0], names=lambda name: "n" in name).keys() == {"attn", "brain", "norm"}
    assert load(parts[0], names=[]) == {}


@pytest.fixture
def model(tmp_path):
    extra = {"expanded": (foreign("IQ2_XS", 4, 512), "IQ2_XS"), "rows": (random_bytes("Q8_0", (8, 64)), "Q8_0")}
    return write(tmp_path / "model.gguf", extra)


@pytest.mark.filterwarnings("ignore:.*expanded to bfloat16")
@pytest.mark.sampled
@meshes.each_axis_type
def test_each_device_gets_only_its_shard(model, axis_type, monkeypatch):
    mesh, whole, last = meshes.mesh_of(axis_type), load(model), jax.devices()[-1]
    specs = {"experts": P("x", "y"), "rows": P(("y", "x")), "attn": P(), "expanded": P("y", "x"), "half": P(None, "y")}
    places = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    by_dict = load(model, sharding=places)
    assert by_dict["norm"].sharding == whole["norm"].sharding

    def place(name, shape):
        assert shape == whole[name].shape
        return specs.get(name, last)

    def on_devices_only(x, *args, put=jax.device_put):
        assert isinstance(jax.tree.leaves(x)[0], jax.Array), "a whole tensor was sent to a device"
        return put(x, *args)

    with jax.set_mesh(mesh), monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", on_devices_only)
        by_function = load(model, sharding=place)
    assert by_function["norm"].devices() == {last}
    assert load(model, names="rows", sharding=last)["rows"].packed.devices() == {last}
    model.write_bytes(b"")  # Nothing may still depend on the file.
    for tensors in (by_dict, by_function):
        assert jax.tree.all(jax.tree.map(np.array_equal, tensors, whole))
        assert {name: jax.tree.leaves(tensors[name])[0].sharding for name in places} == places


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"names": ["norm", "expert"]}, ValueError, "names asks for 'expert', which .*model.gguf lacks.*'experts'"),
        ({"names": [3]}, TypeError, "by their names, but has 3"),
        ({"sharding": {"atn": None}}, ValueError, "sharding asks for 'atn'"),
        ({"sharding": "x"}, TypeError, "the sharding of expanded must be a Sharding"),
        ({"sharding": {"rows": P(None, "x")}}, ValueError, r"rows, a Q8_0 tensor of shape \(8, 64\),.*stays whole"),
        ({"sharding": {"attn": P("x")}}, ValueError, "attn, .* does not divide it evenly"),
        ({"sharding": {"norm": P("x", "y")}}, ValueError, "norm, .* has more axes"),
        ({"path": []}, TypeError, "path must be a path, or a list"),
    ],
)
def test_bad_arguments(model, options, error, message):
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh), pytest.raises(error, match=f"^gguf.load: .*{message}"):
        load(**{"path": model} | options)


def test_a_spec_needs_a_mesh(model):
    with pytest.raises(ValueError, match="a PartitionSpec, which needs a mesh"):
        load(model, sharding=P())
