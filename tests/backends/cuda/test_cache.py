"""The kernel cache, and the agreement of host and compiler on parameter layouts."""

import concurrent.futures
import dataclasses

import numpy as np
import pytest

from jaxattn._backends.cuda.runtime import cache, compiler, nvrtc, sources
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Pointer

needs_nvrtc = pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")

SUM = EntryPoint("attention/gqa_split_sum.cu")
PARAMS = {
    "d_key_partials": Pointer("a"),
    "d_value_partials": None,
    "d_key": None,
    "d_value": None,
    "rows": 2**40,
    "splits": 3,
}


def kernel(head_dim=64):
    constants = {"Element": np.dtype("float16"), "HEAD_DIM": head_dim, "VALUE_DIM": 64}
    return SUM.launch(constants, PARAMS, blocks=1, threads=32).kernel


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty cache, and a list that grows with each run of NVRTC."""
    monkeypatch.setenv("JAXATTN_CACHE_DIR", str(tmp_path / "kernéls"))
    runs, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda *args: runs.append(args) or compile_kernel(*args))
    compiler._cached_cubin.cache_clear()
    return runs


def cubin_in_new_process():
    compiler._cached_cubin.cache_clear()
    cubin = compiler.images([kernel()], 80)[kernel()]
    assert cubin.startswith(b"\x7fELF")
    return cubin


@needs_nvrtc
def test_second_process_reads_the_disk(compilations):
    assert cubin_in_new_process() == cubin_in_new_process()
    assert len(compilations) == 1
    assert [path.suffix for path in cache.directory().iterdir()] == [".kernel"]


@needs_nvrtc
@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:100] + b"?" + x[101:]])
def test_damaged_entry_is_rebuilt(compilations, damage):
    good = cubin_in_new_process()
    (path,) = cache.directory().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cubin_in_new_process() == cubin_in_new_process() == good
    assert len(compilations) == 2


@needs_nvrtc
def test_unwritable_cache_costs_only_time(compilations):
    cache.directory().write_text("a file stands where the folder should be")
    assert cubin_in_new_process() == cubin_in_new_process()
    assert len(compilations) == 2


@needs_nvrtc
def test_threads_compile_a_kernel_once(compilations):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        cubins = set(pool.map(lambda _: compiler.images([kernel()], 80)[kernel()], range(8)))
    assert len(cubins) == len(compilations) == 1


def test_entry_under_another_key_is_refused(compilations):
    cache.write("a", b"cubin")
    (cache.directory() / "a.kernel").rename(cache.directory() / "b.kernel")
    assert cache.read("b") is None


@needs_nvrtc
def test_key_follows_everything_that_shapes_the_code(monkeypatch):
    keys = [compiler.cache_key(kernel(), 80), compiler.cache_key(kernel(128), 80), compiler.cache_key(kernel(), 86)]
    main, files = sources.translation_unit(kernel())
    with monkeypatch.context() as patch:
        patch.setattr(sources, "translation_unit", lambda _: (main, files | {"ptx/base.cuh": "changed"}))
        keys.append(compiler.cache_key(kernel(), 80))
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    keys.append(compiler.cache_key(kernel(), 80))
    assert len(set(keys)) == 5


def test_params_are_packed_where_the_struct_has_them():
    params = SUM.layout.pack(PARAMS)
    assert params.pointers == {0: Pointer("a")}
    assert params.data == bytes(32) + (2**40).to_bytes(8, "little") + (3).to_bytes(8, "little")


def test_wrong_params_are_refused():
    layout = SUM.layout
    with pytest.raises(KeyError, match="extra"):
        layout.pack(PARAMS | {"extra": 1})
    with pytest.raises(TypeError, match="d_key is a pointer"):
        layout.pack(PARAMS | {"d_key": 5})


@needs_nvrtc
def test_compiler_rejects_a_layout_that_differs():
    layout = SUM.layout
    moved = dataclasses.replace(layout.fields[-1], offset=layout.fields[-1].offset + 4)
    wrong = dataclasses.replace(layout, fields=(*layout.fields[:-1], moved))
    with pytest.raises(nvrtc.CompileError, match="the host lays out Params differently"):
        compiler.compile_kernel(dataclasses.replace(kernel(), epilogue=wrong.assertions()), 80)
