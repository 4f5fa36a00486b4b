"""Our attention under JAX's transformations equals plain attention under the same ones."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.support.plain import assert_same, each_way, gradient, inputs, jit, loss, ours, plain


def assert_transforms_alike(transform, implementation, args):
    assert_same(jit(transform(ours(implementation)))(*args), jit(transform(plain))(*args))


def passes(fn, *args):
    """How many forward and backward calls the compiler is left with."""
    backward = [choice.backward for choice in jaxattn.explain(fn, *args, target="sm_90")]
    return backward.count(False), backward.count(True)


@each_way
def test_eager(implementation):
    args = inputs(implementation)
    expected = jit(plain)(*args)
    assert_same(ours(implementation)(*args), expected)
    assert_same(gradient(ours(implementation))(*args), jit(gradient(plain))(*args))
    with jax.disable_jit():
        assert_same(ours(implementation)(*args), expected)


@pytest.mark.parametrize("wanted", range(3))
@pytest.mark.parametrize("result", range(2))
@each_way
def test_one_gradient_of_one_result(implementation, wanted, result):
    def transform(f):
        return jax.grad(lambda *xs: jnp.sin(f(*xs)[result].astype(np.float32)).sum(), wanted)

    args = inputs(implementation)
    if (wanted, result) == (2, 1):  # lse does not depend on the values.
        assert not np.any(jit(transform(ours(implementation)))(*args))
    else:
        assert_transforms_alike(transform, implementation, args)


SUBSETS = list(itertools.product((0, None), repeat=3))
MAPPINGS = {
    "vmap": lambda f, axes: jax.vmap(f, axes),
    "vmap of grad": lambda f, axes: jax.vmap(gradient(f), axes),
    "grad of vmap": lambda f, axes: gradient(jax.vmap(f, axes)),
}


def mapped_over(args, axes):
    return [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(args, axes, strict=True)]


@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("axes", [*SUBSETS[:-1], (2, 0, 3)], ids=str)
@each_way
def test_vmap(implementation, mapping, axes):
    args = mapped_over(inputs(implementation, batch=(3,)), axes)
    assert_transforms_alike(lambda f: MAPPINGS[mapping](f, axes), implementation, args)


@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("axes", [(0, 0, 0, None), (None, None, None, 0), (0, None, 0, 2)], ids=str)
@each_way
def test_vmap_with_a_bias(implementation, mapping, axes):
    bias = np.random.default_rng(1).standard_normal((3, 1, 4, 5, 7), np.float32)
    args = mapped_over([*inputs(implementation, batch=(3, 2)), bias], axes)
    assert_transforms_alike(lambda f: MAPPINGS[mapping](f, axes), implementation, args)


@pytest.mark.parametrize("axes", [(*others, 0) for others in SUBSETS], ids=str)
@each_way
def test_vmap_with_a_mask(implementation, axes):
    mask = np.random.default_rng(1).random((3, 4, 5, 7)) < 0.6
    mask[..., 0] = True
    args = mapped_over([*inputs(implementation, batch=(3,)), mask], axes)
    found = jit(jax.vmap(gradient(lambda q, k, v, m: ours(implementation)(q, k, v, mask=m)), axes))(*args)
    expected = jit(jax.vmap(gradient(lambda q, k, v, m: plain(q, k, v, jnp.where(m, 0, -jnp.inf))), axes))(*args)
    assert_same(found, expected)


@each_way
def test_vmap_over_offsets(implementation):
    def transform(f):
        return jax.vmap(gradient(lambda q, k, v, offset: f(q, k, v, q_offset=offset)), (None, None, None, 0))

    assert_transforms_alike(transform, implementation, [*inputs(implementation), np.array([0, 1, 9], np.int32)])


def test_nested_vmap_is_one_call(implementation):
    def transform(f):
        return jax.vmap(gradient(jax.vmap(f, (0, None, None))), (None, 0, 0))

    q, k, v = inputs(implementation, batch=(3,))
    assert_transforms_alike(transform, implementation, [q[:2], k, v])
    assert passes(transform(ours(implementation)), q[:2], k, v) == (1, 1)


@each_way
def test_jacrev(implementation):
    def transform(f):
        return jax.jacrev(lambda *xs: f(*xs)[0][:, :, :2], (0, 1, 2))

    assert_transforms_alike(transform, implementation, inputs(implementation, batch=()))


@pytest.mark.parametrize(("saved", "forward_passes"), [((), 2), (("jaxattn_out", "jaxattn_lse"), 1)])
@each_way
def test_remat_in_scan(implementation, saved, forward_passes):
    def transform(f):
        def model(q, k, v):
            policy = jax.checkpoint_policies.save_only_these_names(*saved)
            return jax.lax.scan(jax.checkpoint(lambda x, _: f(x, k, v), policy=policy), q, length=2)

        return gradient(model)

    args = inputs(implementation)
    assert_transforms_alike(transform, implementation, args)
    assert passes(transform(ours(implementation)), *args) == (forward_passes, 1)


def test_two_names_save_all_that_a_bias_needs():
    policy = jax.checkpoint_policies.save_only_these_names("jaxattn_out", "jaxattn_lse")
    args = [*inputs(None), np.zeros((5, 7), np.float32)]
    assert passes(gradient(jax.checkpoint(ours(None), policy=policy)), *args) == (1, 1)
    assert passes(gradient(jax.checkpoint(ours(None))), *args) == (2, 1)


@each_way
def test_cond_and_while(implementation):
    def transform(f):
        def run(q, k, v):
            q = jax.lax.fori_loop(0, 2, lambda _, x: f(x, k, v)[0], q)
            return jax.lax.cond(q.max() < 100, f, lambda *xs: jax.tree.map(jnp.zeros_like, f(*xs)), q, k, v)

        return gradient(run)

    assert_transforms_alike(transform, implementation, inputs(implementation))


def squared_gradient(f):
    return lambda *xs: sum((g.astype(np.float32) ** 2).sum() for g in gradient(f)(*xs))


SECOND_ORDER = {
    "forward over reverse": lambda f: lambda *xs: jax.jvp(gradient(f), xs, xs)[1],
    "reverse over reverse": lambda f: jax.grad(squared_gradient(f), (0, 1, 2)),
}


@pytest.mark.parametrize("order", SECOND_ORDER)
@each_way
def test_second_derivatives(implementation, order):
    """Reverse over reverse takes float32, because addends cancel after the saved output's cotangent is rounded."""
    args = inputs(None if order == "reverse over reverse" else implementation)
    assert_transforms_alike(SECOND_ORDER[order], implementation, [x / 2 for x in args])


def along(f, x, rest):
    """`f` as a function of a step along the first argument."""
    return lambda t: loss(f)(x * (1 + t[0]), rest[0] * (1 + t[1]), *rest[1:])


FORWARD_MODES = {
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, xs),
    "linearize": lambda f: lambda *xs: jax.linearize(f, *xs)[1](*xs),
    "jacfwd": lambda f: lambda x, *rest: jax.jacfwd(along(f, x, rest))(jnp.zeros(2)),
    "forward over forward": lambda f: lambda x, *rest: jax.jacfwd(jax.jacfwd(along(f, x, rest)))(jnp.zeros(2)),
    "reverse over forward": lambda f: lambda x, *rest: jax.jacrev(jax.jacfwd(along(f, x, rest)))(jnp.zeros(2)),
    "third order": lambda f: lambda x, *rest: jax.jacrev(jax.jacrev(jax.grad(along(f, x, rest))))(jnp.zeros(2)),
}


@pytest.mark.parametrize("mode", FORWARD_MODES)
def test_forward_mode_by_default(mode):
    assert_transforms_alike(FORWARD_MODES[mode], None, [x / 2 for x in inputs(None)])


@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
def test_tangents_that_are_one_number(outer):
    """XLA on a CPU miscompiles some multiplications by a broadcast scalar."""

    def curvature(f):
        return lambda x, y, *rest: outer(jax.jacfwd(lambda t: loss(f)(x + t[0], y + t[1], *rest)))(jnp.zeros(2))

    assert_transforms_alike(curvature, None, [x / 2 for x in inputs(None)])


def test_named_kernel_refuses_forward_mode():
    args = tuple(inputs("cuda"))
    with pytest.raises(ValueError, match="implementation='cuda' cannot run this call: forward mode has no kernel"):
        jaxattn.explain(lambda: jax.jvp(ours("cuda"), args, args), target="sm_90")


def test_shape_rule():
    q, k, v = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((2, 3, 5, 4, 16), (2, 3, 7, 2, 16), (2, 3, 7, 2, 24)))
    out, lse = jax.eval_shape(ours(None), q, k, v)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 3, 5, 4, 24), jnp.bfloat16, (2, 3, 5, 4), np.float32)
