"""`QuantizedMatrix` and `dequantize`."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxattn.gguf import QuantizedMatrix, dequantize
from tests.support import meshes
from tests.support.quants import BLOCKS, QTYPES, random_bytes, random_matrix


def columns_of(qtype):
    """A row length at which neither of a row's two sections in the device layout is a whole number of chunks."""
    return 576 if BLOCKS[qtype][0] == 32 else 768


@pytest.mark.parametrize("qtype", QTYPES)
def test_every_bit_of_every_weight_is_as_in_ggml(qtype):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[qtype]
    data = random_bytes(qtype, (65, columns_of(qtype)), deviation=None)
    w = QuantizedMatrix.from_bytes(data, kind)
    assert (w.shape, w.qtype) == ((65, columns_of(qtype)), qtype)
    found = np.asarray(dequantize(w))
    np.testing.assert_array_equal(found.view(np.uint32), gguf.dequantize(data, kind).view(np.uint32), strict=True)


@pytest.mark.parametrize("qtype", QTYPES)
def test_any_bytes_come_back(qtype):
    weights, size, _ = BLOCKS[qtype]
    data = np.random.default_rng(0).integers(256, size=(65, columns_of(qtype) // weights * size), dtype=np.uint8)
    np.testing.assert_array_equal(QuantizedMatrix.from_bytes(data, qtype.lower()).to_bytes(), data, strict=True)


@pytest.mark.parametrize("qtype", QTYPES)
def test_the_device_layout_adds_little(qtype):
    weights, size, _ = BLOCKS[qtype]
    data = jax.ShapeDtypeStruct((1, 2048 // weights * size), np.uint8)
    assert data.size <= jax.eval_shape(lambda x: QuantizedMatrix.from_bytes(x, qtype), data).nbytes < 1.02 * data.size


def test_dequantize_rounds_once():
    w, weights = random_matrix("Q4_K", 2, 20, 256)
    np.testing.assert_array_equal(dequantize(w, jnp.bfloat16), weights.astype(np.float32).astype(jnp.bfloat16))


def test_indexing():
    w, weights = random_matrix("Q4_K", 2, 20, 256)
    for index in (1, -1, (0, slice(3, 9)), (1, np.array([[4, 0], [19, 4]])), [1, 1, 0]):
        np.testing.assert_array_equal(dequantize(w[index]), weights[index])
    np.testing.assert_array_equal(jax.jit(lambda w, i: dequantize(w[i]))(w, 1), weights[1])
    assert [expert.shape for expert in w] == [(20, 256)] * 2
    for index in (2, (0, -21), (0, 0, 0), (..., 0), [0, 2], (0, np.array([[3], [2**32]]))):
        with pytest.raises(IndexError, match=r"QuantizedMatrix\(Q4_K\[2, 20, 256\]\)"):
            w[index]


@pytest.mark.sampled
@meshes.each_axis_type
@pytest.mark.parametrize("specs", [(P("y"), P()), (P("y"), P("x")), (P(("x", "y")), P("x")), (P(), P("x"))], ids=str)
def test_a_sharded_embedding_is_not_gathered(axis_type, specs):
    w, weights = random_matrix("Q8_0", 400, 32)
    tokens, mesh = np.array([[0, 399, 200], [199, -1, 1000]], np.int32), meshes.mesh_of(axis_type)
    w, placed = meshes.place(mesh, (w, tokens), specs)
    np.testing.assert_array_equal(dequantize(w[tokens % 400]), weights[tokens % 400])
    with jax.set_mesh(mesh):
        if specs[0] != P(("x", "y")):  # JAX refuses to map over a mesh axis that shards an unmapped argument.
            one_by_one = jax.jit(jax.vmap(lambda w, token: dequantize(w[token]), (None, 0)))(w, placed[:, 0])
            np.testing.assert_array_equal(one_by_one, weights[tokens[:, 0]])
        compiled = jax.jit(lambda w, tokens: dequantize(w[tokens])).lower(w, placed).compile()
        np.testing.assert_array_equal(compiled(w, placed), weights[tokens.clip(max=399)])
    assert not re.search(r"u16\[\d{3}\S* all-gather", compiled.as_text())
    if axis_type is meshes.EXPLICIT:
        assert compiled.output_shardings.is_equivalent_to(placed.sharding, 3)


@meshes.each_axis_type
def test_one_token_does_not_gather_an_embedding(axis_type):
    w, weights = random_matrix("Q8_0", 400, 32)
    row, moves = meshes.run_sharded(lambda w, i: dequantize(w[i]), meshes.mesh_of(axis_type), (w, 333), (P("y"), P()))
    np.testing.assert_array_equal(row, weights[333])
    assert not moves


@pytest.mark.sampled
@pytest.mark.parametrize("spec", [P("x"), P("x", "y")], ids=str)
def test_indexing_a_stack_on_explicit_axes(spec):
    w, weights = random_matrix("Q4_K", 2, 20, 256)
    (w,) = meshes.place(meshes.mesh_of(meshes.EXPLICIT), [w], [spec])
    rows = np.array([[4, 0], [19, 4]])
    for index in (1, (0, slice(3, 9)), (1, rows), (slice(None), rows), np.array([False, True]), weights[..., 0] > 0):
        np.testing.assert_array_equal(w[index].packed, np.asarray(w.packed)[index], strict=True)
    assert w[1].packed.sharding.spec[0] == (*spec, None)[1]


def test_is_a_pytree_and_pickles():
    w, weights = random_matrix("Q4_K", 2, 20, 256)
    stacked = jax.tree.map(lambda *rows: jnp.stack(rows), w[1], w[0])
    np.testing.assert_array_equal(dequantize(pickle.loads(pickle.dumps(stacked))), weights[::-1])


@pytest.mark.parametrize(
    ("data", "qtype", "error", "message"),
    [
        (np.zeros((2, 145), np.uint8), "Q4_K", ValueError, r"blocks of 144 bytes \(256 weights\), but has 145 bytes"),
        (np.zeros(144, np.uint8), "Q4_K", ValueError, r"\[N, row_bytes\].*\(144,\)"),
        (np.zeros((2, 144), np.int8), "Q4_K", TypeError, "uint8, but is int8"),
        (bytes(144), "Q4_K", TypeError, "np.frombuffer"),
        (np.zeros((2, 144), np.uint8), "IQ2_XS", ValueError, "one of Q4_0, .*, but is 'IQ2_XS'"),
        (np.zeros((2, 144), np.uint8), "Q4_K_M", ValueError, "mixture of types"),
        (np.zeros((2, 144), np.uint8), 12, TypeError, "a name or a gguf.GGMLQuantizationType"),
    ],
)
def test_bad_bytes(data, qtype, error, message):
    with pytest.raises(error, match=f"^QuantizedMatrix.from_bytes: .*{message}"):
        QuantizedMatrix.from_bytes(data, qtype)


def test_bad_arguments_of_dequantize():
    w, weights = random_matrix("Q4_K", 2, 20, 256)
    with pytest.raises(TypeError, match="w must be a QuantizedMatrix"):
        dequantize(weights)
    with pytest.raises(TypeError, match="dtype must be a floating-point type, but is int8"):
        dequantize(w, np.int8)
