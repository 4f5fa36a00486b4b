"""`jax.export` of every op with symbolic batch sizes, lengths and numbers of pages."""

import functools

import jax
import numpy as np
import pytest

import jaxattn
from tests.support.every_op import OPS, WITH_KERNELS, with_gradients
from tests.support.plain import assert_same, jit


def symbolic(op, sizes):
    """The op's arrays, with symbols for those of `b`, `t`, `s` and `p` that `sizes` names."""
    specs = {name: ", ".join(x if x in sizes else "_" for x in axes.split()) for name, axes in op.axes.items()}
    return jax.export.symbolic_args_specs(op.arrays(), specs)


def export(fn, *shapes):
    return jax.export.export(jax.jit(fn), disabled_checks=jaxattn.export_checks())(*shapes)


@pytest.mark.parametrize("name", OPS)
def test_an_exported_op_takes_other_sizes(name):
    op = OPS[name]
    forward, arrays = op.forward(None), op.arrays(b=3, t=5, s=7, p=6)
    with jax.default_matmul_precision("highest"):
        assert_same(jit(export(forward, symbolic(op, "btsp")).call)(arrays), jit(forward)(arrays))


@pytest.mark.parametrize("name", ["decode_attention", "sparse_mla_attention"])
def test_gradients_with_a_symbolic_batch(name):
    op = OPS[name]
    exported = export(with_gradients(op.forward(None)), symbolic(op, "b"))
    assert {str(x.shape[0]) for x in exported.out_avals} <= {"b", "5"}


@pytest.mark.parametrize("target", ["sm_90", "metal"])
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_kernels_leave_symbolic_shapes_to_xla(name, target):
    choices = jaxattn.explain(OPS[name].forward(None), symbolic(OPS[name], "b"), target=target)
    assert {choice.implementation for choice in choices} == {"xla"}
    assert target == "metal" or "concrete shapes" in choices[0].declined["cuda_sm80"]


def test_a_split_length_must_be_known_to_cover_a_symbolic_cache():
    def trace(constraints):
        (length,) = jax.export.symbolic_shape("s", constraints=constraints)
        query, cache = np.ones((1, 1, 2, 8), np.float32), jax.ShapeDtypeStruct((1, length, 8), np.float32)
        partials = functools.partial(jaxattn.mla_decode_partials, scale=1.0, num_splits=2, split_length=4)
        return export(lambda x: partials(query, query, x, x)[1], cache)

    lses = trace(["s <= 8"]).call(np.zeros((1, 6, 8), np.float32))
    np.testing.assert_allclose(lses[:, 0, 0, 0], np.log([4, 2]), atol=1e-6)
    with pytest.raises(ValueError, match="must cover all S = s keys"):
        trace([])


def test_a_ring_needs_concrete_lengths():
    ring = jax.vmap(lambda x: jaxattn.ring_attention(x, x, x, axis_name="ring"), axis_name="ring")
    with pytest.raises(ValueError, match=r"^ring_attention: .* they are symbolic"):
        export(ring, jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, t, 1, 8"), np.float32))
