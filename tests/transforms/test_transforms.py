"""Our attention under JAX's transformations equals plain attention under the same ones."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.support.plain import assert_same, each_way, gradient, inputs, jit, loss, on_kernels, ours, plain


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


@pytest.mark.parametrize("mode", ["jvp", "linearize", "jacfwd"])
@on_kernels
def test_forward_mode_on_a_kernel(implementation, mode):
    args = [x / 2 for x in inputs(implementation)]
    if mode == "jacfwd":  # Only the tangents are mapped.
        args = [x.astype(np.float32) for x in args]
    assert_transforms_alike(FORWARD_MODES[mode], implementation, args)


def meanflow(f, is_stopped=True):
    def residual(*xs):
        (u, lse), (du, d_lse) = jax.jvp(f, xs, xs)
        du, d_lse = jax.lax.stop_gradient((du, d_lse)) if is_stopped else (du, d_lse)
        return u - du, lse - d_lse

    return gradient(residual)


HIGHER_ORDER = {
    "meanflow": (meanflow, "forward tangent backward"),
    "reverse over forward": (lambda f: meanflow(f, False), "forward tangent backward backward tangent²"),
    "forward over reverse": (SECOND_ORDER["forward over reverse"], "forward tangent backward backward backward²"),
    "reverse over reverse": (SECOND_ORDER["reverse over reverse"], "forward backward tangent backward backward²"),
}


@pytest.mark.parametrize(("name", "target"), [("cuda", "sm_90"), (None, "sm_90"), ("cuda_sm80", "sm_90")])
@pytest.mark.parametrize("order", HIGHER_ORDER)
def test_only_second_order_terms_leave_the_kernels(order, name, target):
    transform, expected = HIGHER_ORDER[order]
    choices = jaxattn.explain(transform(ours(name)), *inputs("cuda"), target=target)
    found = [
        ("tangent" if x.tangent else "backward" if x.backward else "forward") + "²" * x.second_order for x in choices
    ]
    assert sorted(found) == sorted(expected.split())
    for choice in choices:
        assert choice.implementation == ("xla" if choice.second_order else name or "cuda")
        assert ("second-order" in choice.declined.get(name or "cuda", "")) == choice.second_order


@pytest.mark.parametrize("is_stopped", [True, False])
@each_way
def test_gradient_through_a_tangent(implementation, is_stopped):
    args = [x / 2 for x in inputs(implementation if is_stopped else None)]
    assert_transforms_alike(lambda f: meanflow(f, is_stopped), implementation, args)


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
def test_meanflow_computes_nothing_in_jax_numpy(implementation):
    """Not even where nothing removes dead code, as in an eager call."""
    program = jax.make_jaxpr(meanflow(ours(implementation)))(*inputs(implementation))
    assert "dot_general" not in str(program)


def test_remat_can_save_the_forward_pass_under_a_tangent():
    def transform(*saved):
        policy = jax.checkpoint_policies.save_only_these_names(*saved)
        return gradient(jax.checkpoint(lambda *xs: jax.jvp(ours(None), xs, xs)[0], policy=policy))

    def forward_passes(fn):
        return sum(not (x.tangent or x.backward) for x in jaxattn.explain(fn, *inputs(None), target="sm_90"))

    assert (forward_passes(transform()), forward_passes(transform("jaxattn_out", "jaxattn_lse"))) == (2, 1)


def test_a_mapped_tangent_that_does_not_move():
    def transform(f):
        def moved(q, k, v, d_q, d_k):
            return jax.jvp(lambda q, k: f(q, k, v), (q, k), (d_q, d_k))[1]

        def of_d_k(q, k, v):
            mapped = jax.vmap(moved, (None, None, None, 0, None))
            return gradient(lambda d_k: mapped(q, k, v, jnp.stack([q, -2 * q]), d_k))(k)

        return of_d_k

    assert_transforms_alike(transform, None, inputs(None))


@each_way
def test_the_transpose_of_a_pullback_is_the_tangent(implementation):
    def transform(f):
        def run(*xs):
            results, pullback = jax.vjp(f, *xs)
            return jax.linear_transpose(pullback, results)(xs)

        return run

    assert_transforms_alike(transform, implementation, inputs(implementation))


def test_named_kernel_refuses_forward_mode():
    args = tuple(inputs("cuda"))
    with pytest.raises(ValueError, match="implementation='metal' cannot run this call: forward mode has no kernel"):
        jaxattn.explain(lambda: jax.jvp(ours("metal"), args, args), target="metal")


def test_second_derivatives_need_no_tangent_kernel():
    choices = jaxattn.explain(SECOND_ORDER["reverse over reverse"](ours("metal")), *inputs("cuda"), target="metal")
    assert {(x.implementation, x.tangent or x.second_order) for x in choices} == {("metal", False), ("xla", True)}


def test_shape_rule():
    q, k, v = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((2, 3, 5, 4, 16), (2, 3, 7, 2, 16), (2, 3, 7, 2, 24)))
    out, lse = jax.eval_shape(ours(None), q, k, v)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 3, 5, 4, 24), jnp.bfloat16, (2, 3, 5, 4), np.float32)
