"""The gradients of the arrays that a `score_mod` captures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn._backends.cuda.attention.captured import sums
from tests import simulator, support
from tests.support import compare, learning, shaped
from tests.support.compare import normal

KERNEL = "jaxattn_attention_captured_gradient"
ONE_OF_EACH_KIND = ["slopes", "clipped", "gates", "grid"]


@pytest.fixture
def kernels():
    """Both families have the same kernel for these gradients, and the portable one is the quicker to simulate."""
    with support.running("cuda_sm80"):
        yield functools.partial(jaxattn.dot_product_attention, implementation="cuda_sm80")


def gradient_by(attend, score_mod, arrays, *operands, **options):
    """The gradient by `arrays` alone. `score_mod` takes them ahead of its usual arguments."""

    def loss(arrays):
        out = attend(*operands, score_mod=functools.partial(score_mod, arrays), **options)
        return (out * normal(out.shape, seed=9)).sum()

    return jax.grad(loss)(arrays)


def assert_as_in_jax_numpy(kernels, score_mod, arrays, *operands, **options):
    def run(attend, *given):
        return gradient_by(attend, score_mod, *given, precision="highest", **options)

    choices = jaxattn.explain(functools.partial(run, kernels), arrays, *operands, target="sm_90")
    assert choices[-1].kernel == KERNEL
    on_xla = functools.partial(jaxattn.dot_product_attention, implementation="xla")
    found, right = (jax.jit(functools.partial(run, attend))(arrays, *operands) for attend in (kernels, on_xla))
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(right), strict=True):
        assert np.any(y)
        compare.assert_within(x, y, 1e-4 * compare.largest(y))
    return found


def small(**sizes):
    return compare.inputs(**{"batch": (1,), "q_len": 40, "heads": 2, "kv_heads": 1, "head_dim": 8} | sizes)


def test_every_kind_of_index(implementation, finest):
    arrays = compare.inputs(q_len=150, kv_len=200, heads=2, kv_heads=1, head_dim=16, dtype=finest)
    learning.check(implementation, *arrays, learning.TERMS, is_causal=True, q_offset=np.int32([30, -20]))


def test_a_table_by_distance_with_skipped_blocks(kernels):
    """The sums of diagonals are carried from one block of keys to the next, but not over a gap."""
    arrays = compare.inputs(batch=(1,), q_len=140, kv_len=330, heads=1, kv_heads=1, head_dim=16, dtype="bfloat16")
    options = {"mask_mod": lambda b, h, p, j: j // 64 != 2, "table_dtype": "bfloat16"}
    learning.check("cuda_sm80", *arrays, ["distance"], **options)


ADDED = ["distance", "gates", "slopes"]


@pytest.mark.sampled
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (2, 2), (4, 2)], ids=["downward", "upward", "gqa"])
@pytest.mark.slow
def test_in_hoppers_backward_kernel(heads, kv_heads):
    """On a GPU of 3 SMs, these shapes take a tile of keys through its queries in each order. The mask leaves gaps."""
    arrays = compare.inputs(q_len=330, heads=heads, kv_heads=kv_heads, head_dim=16, dtype="float16")
    with support.running("cuda"):
        learning.check("cuda", *arrays, ADDED, is_causal=True, mask_mod=lambda b, h, p, j: (p // 64 != 3) | (j > 200))


@pytest.mark.slow
def test_hoppers_backward_kernel_takes_nothing_from_hidden_pairs():
    """The second document's inputs are NaN, and so is the modifier wherever a key is ahead."""
    ids = np.arange(150) // 100

    @jax.jit
    @jax.grad
    def run(x):
        def score_mod(s, b, h, i, j):
            return s + x["table"][i - j] * jnp.log1p(i - j) + x["gates"][j]

        options = {"score_mod": score_mod, "segment_ids": ids, "is_causal": True, "implementation": "cuda"}
        out = jaxattn.dot_product_attention(*x["operands"], **options)
        return (out * normal(out.shape, seed=9)).sum()

    clean = {"table": normal(300, deviation=0.1), "gates": normal(150), "operands": small(q_len=150, dtype="float16")}
    spoiled = [np.where(ids[:, None, None] == 1, np.nan, x).astype(x.dtype) for x in clean["operands"]]
    with support.running("cuda"):
        right, found = run(clean), run(clean | {"operands": spoiled})
    for name, where in {"table": np.arange(300) < 50, "gates": ids == 1}.items():
        assert np.isfinite(right[name]).all() and np.any(right[name][~where])
        np.testing.assert_allclose(found[name], np.where(where, np.nan, right[name]), atol=0.01)


def every_option(query, key):
    batch, q_len, heads, _ = query.shape
    scores = (batch, heads, q_len, key.shape[1])
    options = {
        "bias": np.where(normal(scores[1:], seed=4) > 1, -np.inf, normal(scores[1:])).astype(query.dtype),
        "mask": normal(scores[2:], seed=5) < 1,
        "scale": np.array(0.07, np.float32),
        "query_seq_lengths": np.int32([q_len - 9, 70]),
        "key_value_seq_lengths": np.int32([100, scores[3]]),
        "local_window_size": (90, 70),
        "segment_ids": (np.arange(q_len) // 100, np.arange(scores[3]) // 90),
        "block_mask": np.array([[1, 1, 0, 1, 1]] * -(-q_len // 80), bool)[:, : -(-scores[3] // 80)],
        "block_size": 80,
        "soft_cap": 3.0,
        "sinks": normal(heads),
        "dropout_rate": 0.2,
        "dropout_rng": jax.random.key(1),
    }
    return options | {"for_oracle": {"dropout_keeps": compare.dropout_keeps(scores, **options)}}


@pytest.mark.slow
def test_with_every_option(kernels):
    query, key, value = compare.inputs(q_len=140, kv_len=170, heads=2, kv_heads=1, head_dim=16, dtype="float16")
    query[1, 70:] = key[0, 100:] = value[0, 100:] = np.nan
    learning.check("cuda_sm80", query, key, value, ONE_OF_EACH_KIND, **every_option(query, key))


@pytest.mark.slow
def test_rows_too_long_for_shared_memory(kernels):
    def score_mod(arrays, *rest):
        return learning.score_mod(arrays)(*rest)

    operands = small(q_len=70, heads=1, head_dim=300, value_dim=280)
    assert_as_in_jax_numpy(kernels, score_mod, learning.arrays_for(["distance", "gates"], operands[0]), *operands)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype", "head_dims", "terms", "has_options"),
    [
        ("cuda", "bfloat16", (64, 64), ["buckets"], False),
        ("cuda", "float16", (128, 128), ["gates"], False),
        ("cuda", "bfloat16", (96, 96), ADDED, True),
        ("cuda", "bfloat16", (192, 128), ["clipped", "grid"], False),
        ("cuda", "float16", (576, 512), ["distance", "temperature"], False),
        ("cuda_sm80", "bfloat16", (256, 256), ["by_key", "by_query"], False),
        ("cuda_sm80", "float32", (72, 40), ["distance"], False),
    ],
    ids=str,
)
def test_dtypes_and_head_dims(family, dtype, head_dims, terms, has_options):
    query, key, value = compare.inputs(
        q_len=333, kv_len=400, head_dim=head_dims[0], value_dim=head_dims[1], dtype=dtype
    )
    options = every_option(query, key) if has_options else {}
    if terms == ADDED:  # These two would take the gradients out of Hopper's backward kernel.
        del options["bias"], options["soft_cap"]
    learning.check(family, query, key, value, terms, **options)


@pytest.mark.slow
def test_unusual_reads(kernels):
    """An index that follows from the score, vectors, a branch, a custom derivative, and indices out of range."""

    def score_mod(x, s, b, h, i, j):
        s = jnp.interp(s, jnp.linspace(-2.0, 2.0, 5), x["knots"]) + (x["by_query"][i] * x["by_key"][j]).sum()
        s = lax.cond(i > j, lambda: s * jax.nn.relu(x["gains"][h] + j / 40), lambda: s)
        return s + x["short"][j] + x["dropped"][j[None]][0] + x["filled"].at[i - j].get(mode="fill", fill_value=0)

    shapes = {"knots": 5, "by_query": (40, 2), "by_key": (40, 2), "gains": 2, "short": 9, "dropped": 9, "filled": 9}
    arrays = {name: normal(shape, seed=seed, deviation=0.5) for seed, (name, shape) in enumerate(shapes.items())}
    assert_as_in_jax_numpy(kernels, score_mod, arrays, *small())


def test_nothing_comes_from_hidden_pairs(kernels):
    """The second document's inputs are NaN, and so is the modifier wherever a key is ahead or in the other document."""
    ids = np.arange(40) // 20
    bias = np.where(np.tri(40), 0, -np.inf).astype(np.float32)

    def score_mod(x, s, b, h, i, j):
        return s * x["gates"][i] / x["gates"][j] + x["table"][i // 20, i - j] * jnp.log1p(i - j) + x["pairs"][i, j]

    run = jax.jit(functools.partial(gradient_by, kernels, score_mod, segment_ids=ids, bias=bias, precision="highest"))
    clean = {"gates": 1 + np.arange(40, dtype=np.float32) / 40, "table": normal((2, 40)), "pairs": normal((40, 40))}
    right = run(clean, *small())
    spoiled = [np.where(ids[:, None, None] == 1, np.nan, x).astype(x.dtype) for x in small()]
    found = run(clean | {"gates": np.where(ids == 1, np.nan, clean["gates"])}, *spoiled)
    is_spoiled = {
        "gates": ids == 1,
        "table": (np.arange(2)[:, None] == 1) & (ids == 0),
        "pairs": (ids[:, None] == 1) & (ids == 1) & (bias == 0),
    }
    for name, where in is_spoiled.items():
        assert np.isfinite(right[name]).all() and np.any(right[name][~where])
        np.testing.assert_allclose(found[name], np.where(where, np.nan, right[name]), atol=1e-4)


def by_distance(table, s, b, h, i, j):
    return s + table[b % 2, h, jnp.clip(j - i, -9, 9) + 9]


def test_sums_are_exact_over_the_range_of_float32(kernels):
    """Each key's weight scales an addend by a power of two, and all sequences add to the same elements."""
    weights = np.float32(2) ** np.arange(-100, 100, 5, dtype=np.float32)

    def score_mod(x, s, b, h, i, j):
        return s + x["plain"][j] + x["scaled"][j] * jnp.asarray(weights)[j]

    zeros = dict.fromkeys(("plain", "scaled"), np.zeros(40, np.float32))
    found = gradient_by(kernels, score_mod, zeros, *small(batch=(3,)))
    assert np.all(found["plain"])
    np.testing.assert_array_equal(found["scaled"], found["plain"] * weights)


@pytest.mark.slow
def test_arrays_too_large_to_sum_at_once(kernels, monkeypatch):
    def score_mod(x, s, b, h, i, j):
        return s + x["pairs"][h, i, j] + x["keys"][j]

    monkeypatch.setattr(sums, "_AT_ONCE", (1500, 1500))
    assert_as_in_jax_numpy(kernels, score_mod, {"pairs": normal((2, 40, 40)), "keys": normal(40)}, *small())


@pytest.mark.slow
def test_vmap(kernels):
    """The table is mapped along the outer axis only, and the queries along the inner one."""
    tables, (queries, key, value) = normal((2, 2, 2, 19)), small(batch=(2,))
    queries = np.stack([queries, -queries])

    def run(table, query):
        return gradient_by(kernels, by_distance, table, query, key, value)

    right = np.array([[jax.jit(run)(table, query) for query in queries] for table in tables])
    compare.assert_same_bits(jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))(tables, queries), right)

    def total(tables):
        def attend(table, query):
            return kernels(query, key, value, score_mod=functools.partial(by_distance, table))

        out = jax.vmap(jax.vmap(attend, (None, 0)), (0, None))(tables, queries)
        return (out * normal(out.shape[2:], seed=9)).sum()

    compare.assert_within(jax.jit(jax.grad(total))(tables), right.sum(1), 1e-5 * compare.largest(right))


@pytest.mark.skipif(not simulator.available(), reason="needs the simulator")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_sequences_and_heads(kind):
    attend = functools.partial(jaxattn.dot_product_attention, implementation="cuda_sm80")
    run, devices = jax.jit(functools.partial(gradient_by, attend, by_distance)), jax.devices("cpu")
    table, operands = normal((2, 2, 19)), small(batch=(2,), kv_heads=2)
    with simulator.installed():
        right = np.asarray(run(*jax.device_put((table, *operands), devices[0])))
        with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=devices[:4])):
            found = run(jax.device_put(table, P()), *jax.device_put(operands, P("x", None, "y")))
    np.testing.assert_array_equal(found, right)


def test_mla_attention(kernels):
    query, key, value = small(batch=(2,))
    table = normal((2, 2, 19))

    def split(query, key, value, **options):
        parts = query[..., :4], query[..., 4:], key[..., :4], key[..., 4:]
        return jaxattn.mla_attention(*parts, value, **options, is_causal=False, implementation="cuda_sm80")

    found, right = (gradient_by(f, by_distance, table, query, key, value, scale=0.3) for f in (split, kernels))
    assert np.all(right)
    compare.assert_same_bits(found, right)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@pytest.mark.parametrize(
    ("implementation_name", "target", "term", "reason"),
    [
        (None, "sm_90", lambda x: x, None),
        ("cuda_sm80", "sm_86", lambda x: x, None),
        ("metal", "metal", lambda x: x, "the Metal kernels do not give the gradients of arrays"),
        ("cuda", "sm_90", reversed_gradient, "custom_vjp"),
        ("cuda", "sm_90", jnp.sign, "their gradients are zero"),
    ],
)
def test_explain(implementation_name, target, term, reason):
    def loss(query, table):
        options = {"score_mod": lambda s, b, h, i, j: s * term(table[j - i]), "implementation": implementation_name}
        return jaxattn.dot_product_attention(query, query, query, **options).astype(jnp.float32).sum()

    arguments = shaped(1, 9, 2, 64), shaped(17, dtype="float32")
    forward, backward, captured = jaxattn.explain(jax.grad(loss, (0, 1)), *arguments, target=target)
    assert forward.kernel and backward.kernel and captured.backward
    if reason is None:
        assert (captured.implementation, captured.kernel, captured.declined) == (forward.implementation, KERNEL, {})
    else:
        assert captured.implementation == "xla" and reason in captured.declined[forward.implementation]
    assert jaxattn.explain(jax.grad(loss, 1), *arguments, target=target) == (forward, captured)


@pytest.mark.parametrize(
    ("score_mod", "options", "is_apart"),
    [
        (lambda x, s, i, j: s + x[j - i] - 2 * x[i] + jnp.exp(x[j] * x[0]), {}, False),
        (lambda x, s, i, j: s + x[j - i], {"soft_cap": 5.0}, True),
        (lambda x, s, i, j: s + x[j - i], {"bias": np.zeros(300)}, True),
        (lambda x, s, i, j: s / 2 + x[j - i], {}, True),
        (lambda x, s, i, j: s + x[j - i] * lax.stop_gradient(s), {}, True),
        (lambda x, s, i, j: s + x[j + i], {}, True),
        (lambda x, s, i, j: s + sum(x[j + n] for n in range(5)), {}, True),
    ],
)
def test_what_hoppers_backward_kernel_gives_by_itself(score_mod, options, is_apart):
    def loss(query, x):
        options["score_mod"] = lambda s, b, h, i, j: score_mod(x, s, i, j)
        return jaxattn.dot_product_attention(query, query, query, **options).astype(jnp.float32).sum()

    choices = jaxattn.explain(jax.grad(loss, (0, 1)), shaped(1, 300, 2, 64), shaped(600), target="sm_90")
    assert [x.kernel for x in choices[1:]] == ["jaxattn_attention_sm90_backward_fused", *[KERNEL] * is_apart]
