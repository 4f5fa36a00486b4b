"""NaN and infinity do not cross a pair that a mask hides, and still show where they are visible."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests import support
from tests.support import compare, compare_mla, decoding

pytestmark = pytest.mark.metal

LENGTH = 150
IDS = np.repeat(np.arange(3, dtype=np.int32), (40, 60, 50))
SAME = IDS[:, None] == IDS
SPOILT, CLEAN = IDS == 1, IDS != 1
WAYS = {
    "segment_ids": {"segment_ids": IDS},
    "mask": {"mask": SAME},
    "mask_mod": {"mask_mod": lambda b, h, i, j: ((i < 40) == (j < 40)) & ((i < 100) == (j < 100))},
    "bias": {"bias": np.where(SAME, compare.normal((4, LENGTH, LENGTH)), -np.inf).astype(np.float32)},
}


def spoil(x, junk, token=99):
    """Puts junk in one column of one token, for all heads."""
    x = x.copy()
    x[:, token, :, 5] = junk
    return x


def junk_for(dtype):
    """The largest finite value is junk too, because it can overflow in a GEMM."""
    return np.nan, -np.inf, np.inf, jnp.finfo(dtype).max


def check_documents(run, expected, arguments, cotangents, names):
    """Spoils each named argument or cotangent in turn, in the middle document. The other two must not change."""
    exact = expected.exact.gradients(**cotangents)

    def outside(name, found, right):
        """The middle document's entries are replaced by the right ones."""
        if name in ("bias", "weights"):
            where = SPOILT[:, None] & SPOILT
        else:
            where = SPOILT.reshape(-1, *(1,) * (found.ndim - 2))
        return np.where(where, right.astype(found.dtype), found)

    for name, other in zip(names, itertools.cycle(junk_for(arguments["query"].dtype)[1:]), strict=False):
        for junk in (np.nan, other):
            given = [{n: spoil(x, junk) if n == name else x for n, x in xs.items()} for xs in (arguments, cotangents)]
            results, gradients = run(*given)
            expected.check_results(**{n: outside(n, x, getattr(expected.exact, n)) for n, x in results.items()})
            expected.check_gradients({n: outside(n, x, exact[n]) for n, x in gradients.items()}, cotangents)
            if np.isnan(junk):
                assert name == "out" or np.isnan(results["out"][:, 99]).any(-1).all()
                assert np.isnan(gradients["query"][:, 99]).all()


def check_attention(implementation, options, names=("query", "key", "value", "out"), for_oracle=None, **sizes):
    query, key, value = compare.inputs(batch=(1,), q_len=LENGTH, **sizes)
    arguments = {"query": query, "key": key, "value": value, **options}

    def call(**given):
        return dict(zip(("out", "lse"), support.bind(implementation)(**given, return_residual=True), strict=True))

    expected = compare.Expected(**arguments | (for_oracle or {}), implementation=implementation)
    check_documents(
        compare.differentiated(call, arguments),
        expected,
        arguments,
        compare.cotangents_for(query, key, value, "out", "lse"),
        names,
    )


@pytest.mark.parametrize("way", WAYS)
def test_documents(implementation, way):
    check_attention(implementation, WAYS[way] | {"is_causal": way != "mask"}, dtype="bfloat16")


def test_one_infinite_value_among_long_documents(attend):
    query, key, value = compare.inputs(batch=(1,), q_len=512, heads=1, kv_heads=1, dtype="bfloat16")
    options = {"segment_ids": np.repeat(np.arange(3), (100, 200, 212)), "is_causal": True}
    expected = compare.Expected(query, key, value, **options)
    value[:, 99] = np.inf
    out = np.array(attend(query, key, value, **options))
    assert not np.isfinite(out[:, 99]).any()
    out[:, :100] = expected.exact.out[:, :100]
    expected.check_results(out=out)


@pytest.mark.parametrize(
    ("dtype", "dims"),
    [("float16", (128, 128)), ("float32", (40, 24)), ("bfloat16", (256, 256)), ("bfloat16", (320, 512))],
    ids=str,
)
def test_every_kernel(implementation, dtype, dims):
    sizes = {"head_dim": dims[0], "value_dim": dims[1], "heads": 2, "kv_heads": 1}
    check_attention(implementation, WAYS["segment_ids"], dtype=dtype, **sizes)


@pytest.mark.slow
def test_with_other_options(implementation):
    dropout = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(1)}
    options = WAYS["bias"] | dropout | {"soft_cap": 3.0, "key_value_seq_lengths": np.array([140])}
    keeps = compare.dropout_keeps((1, 4, LENGTH, LENGTH), **options)
    check_attention(implementation, options, for_oracle={"dropout_keeps": keeps}, dtype="bfloat16")


@pytest.mark.parametrize("way", ["mask", "segment_ids", "bias"])
def test_junk_in_hidden_padding_changes_nothing(implementation, way):
    """The padding sees nothing either, so even the sums over all pairs stay right."""
    query, key, value = compare.inputs(batch=(1,), q_len=136, dtype="bfloat16")
    is_real = np.arange(136) < 90
    keep = is_real[:, None] & is_real
    hiding = {
        "mask": {"mask": keep, "bias": compare.normal((136,))},
        "segment_ids": {"segment_ids": (np.where(is_real, 0, 1), np.where(is_real, 0, 2))},
        "bias": {"bias": np.where(keep, compare.normal((136, 136)), -np.inf).astype(np.float32)},
    }
    arguments = {"query": query, "key": key, "value": value, "scale": np.array(0.125, np.float32), **hiding[way]}
    cotangents = compare.cotangents_for(query, key, value, "out")
    expected = compare.Expected(**arguments, implementation=implementation)
    run = compare.differentiated(lambda **given: {"out": support.bind(implementation)(**given)}, arguments)
    for junk in junk_for(query.dtype):
        given = [
            {
                n: np.where(is_real[:, None, None], x, x.dtype.type(junk)) if np.ndim(x) == 4 else x
                for n, x in xs.items()
            }
            for xs in (arguments, cotangents)
        ]
        results, gradients = run(*given)
        expected.check_results(**results)
        expected.check_gradients(gradients, cotangents)


def test_a_visible_nan_shows_even_with_no_weight(attend):
    query, key, value = compare.ramp(2, 4, "bfloat16")
    bias = np.array([[0, 0, 0, np.finfo(np.float32).min], [0, 0, 0, -np.inf]], np.float32)
    out = attend(query, key, value.at[:, 3].set(np.nan), bias)
    assert np.isnan(out[:, 0]).all()
    compare.assert_rounds_to(out[:, 1], 2)


def test_a_bias_of_minus_infinity_hides_where_a_modifier_is_undefined(implementation):
    query, key, value = compare.inputs(batch=(1,), q_len=LENGTH, dtype="bfloat16")
    is_past = np.tri(LENGTH, dtype=bool)
    for_oracle = {"score_mod": lambda s, b, h, i, j: s - np.log(abs(i - j) + 1), "score_mod_slope": lambda *_: 1.0}
    options = {"score_mod": lambda s, b, h, i, j: s - jnp.log(i - j + 1), "for_oracle": for_oracle}
    compare.check(implementation, query, key, value, bias=np.where(is_past, 0, -np.inf).astype(np.float32), **options)


def decay(w, i, j):
    return w * jnp.log1p(i - j)


UNDEFINED_AHEAD = {
    "plain": decay,
    "jit": jax.jit(decay),
    "quotient": lambda w, i, j: w / jnp.where(j <= i, i - j + 1, 0),
    "power": lambda w, i, j: (i - j + 1.0) ** w,
    "cond": lambda w, i, j: jax.lax.cond(j % 2 == 0, decay, lambda w, i, j: w * jnp.sqrt(i - j + 0.5), w, i, j),
    "loop": lambda w, i, j: jax.lax.fori_loop(0, 2, lambda k, total: total + decay(w, i + k, j), 0.0),
    "vectors": lambda w, i, j: jnp.stack([w, w * w]) @ jnp.log1p(jnp.stack([i - j, 2 * (i - j)])),
}


@pytest.mark.parametrize(
    ("kernels", "form", "hiding"),
    [
        *(("xla", form, "is_causal") for form in UNDEFINED_AHEAD),
        *((kernels, "plain", hiding) for kernels in ("cuda", "cuda_sm80") for hiding in ("is_causal", "bias")),
        ("xla", "plain", "bias"),
        ("xla", "plain", "decoding"),
    ],
)
def test_the_gradient_of_a_captured_array_ignores_hidden_pairs(kernels, form, hiding):
    arrays = compare.inputs(batch=(1,), q_len=20, dtype=support.finest_dtype(kernels))
    op = jaxattn.decode_attention if hiding == "decoding" else jaxattn.dot_product_attention
    options = {"bias": np.where(np.tri(20), 0, -np.inf)} if hiding == "bias" else {"is_causal": True}

    def loss(weights, earlier):
        def modify(score, batch, head, i, j):
            return score - UNDEFINED_AHEAD[form](weights[head], i, earlier(i, j))

        return jnp.square(op(*arrays, score_mod=modify, **options, implementation=kernels).astype("float32")).sum()

    with support.running(kernels):
        found, right = (jax.grad(loss)(jnp.arange(1, 5) / 8, earlier) for earlier in (lambda i, j: j, jnp.minimum))
    assert np.isfinite(right).all()
    np.testing.assert_allclose(found, right, rtol=1e-4)


def test_the_gradient_of_per_token_gates_ignores_hidden_tokens():
    arrays, is_real = compare.inputs(batch=(1,), q_len=20), np.arange(20) < 15

    def loss(gates):
        options = {"score_mod": lambda s, b, h, i, j: s * gates[i] / gates[j], "mask": is_real[:, None] & is_real}
        return jnp.square(jaxattn.dot_product_attention(*arrays, **options, implementation="xla")).sum()

    found, right = (jax.grad(loss)(jnp.where(is_real, 1 + np.arange(20) / 9, padding)) for padding in (0, 1))
    assert np.all(right[:15]) and np.isfinite(right).all()
    np.testing.assert_array_equal(found, right)


@pytest.mark.parametrize("way", ["mask", "bias"])
@pytest.mark.parametrize("kernels", ["xla", "cuda"])
def test_attention_with_weights(kernels, way):
    query, key, value = compare.inputs(batch=(1,), q_len=LENGTH, dtype="bfloat16")
    arguments = {"query": query, "key": key, "value": value, **WAYS[way]}

    def call(**given):
        return dict(
            zip(("out", "weights"), jaxattn.attention_with_weights(**given, implementation=kernels), strict=True)
        )

    cotangents = compare.cotangents_for(query, key, value, "out", "weights")
    with support.running(kernels):
        expected = compare.Expected(**arguments, implementation=kernels)
        check_documents(
            compare.differentiated(call, arguments), expected, arguments, cotangents, ("query", "key", "value", "out")
        )


@pytest.mark.parametrize(("kernels", "kv_heads"), [("xla", 2), ("cuda", 1), ("cuda", 4), ("cuda_sm80", 2)])
@pytest.mark.slow
def test_mla_attention(kernels, kv_heads):
    arrays = compare_mla.inputs(batch=(1,), q_len=LENGTH, kv_heads=kv_heads, dtype="bfloat16")
    arguments = arrays | WAYS["segment_ids"] | {"scale": 0.1}

    def call(**given):
        results = jaxattn.mla_attention(**given, implementation=kernels, return_residual=True)
        return dict(zip(("out", "lse"), results, strict=True))

    with support.running(kernels):
        expected = compare_mla.Expected(**arguments, implementation=kernels)
        check_documents(
            compare.differentiated(call, arguments),
            expected,
            arguments,
            compare_mla.cotangents_for(arrays),
            ("query_pe", "key_pe", "value"),
        )


@pytest.mark.slow
def test_ring_attention(implementation):
    query, key, value = compare.inputs(batch=(1,), q_len=LENGTH, dtype="bfloat16")
    arguments = {"query": query, "key": key, "value": value, "segment_ids": IDS[None]}

    cotangents = compare.cotangents_for(query, key, value, "out")

    def local(arguments, cotangents):
        options = {"axis_name": "x", "implementation": implementation, "is_causal": True}
        run = compare.differentiated(lambda **given: {"out": jaxattn.ring_attention(**given, **options)}, arguments)
        return run(arguments, cotangents)

    @jax.jit
    def run(*given):
        shards = jax.tree.map(lambda x: x.reshape(1, 2, -1, *x.shape[2:]), given)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), jax.vmap(local, 1, 1, axis_name="x")(*shards))

    expected = compare.Expected(**arguments, is_causal=True, implementation=implementation)
    check_documents(run, expected, arguments, cotangents, ("key", "value", "out"))


@pytest.mark.parametrize("way", ["mask", "bias"])
@pytest.mark.parametrize(
    ("dtype", "stored", "heads"),
    [("bfloat16", "bfloat16", 4), ("float16", "float8_e4m3fn", 8), ("float32", "float32", 4)],
)
def test_decoding(implementation, way, dtype, stored, heads):
    """The first query sees the junk, and the others must not."""
    query = compare.normal((2, 3, heads, 64), dtype)
    key, value = (decoding.cache((2, LENGTH, 2, 64), stored, seed) for seed in (1, 2))
    keep = np.stack([np.ones(LENGTH, bool), CLEAN, CLEAN])
    options = {"mask": keep} if way == "mask" else {"bias": np.where(keep, 0, -np.inf).astype(np.float32)}
    options |= {"key_scale": 1 / 64, "value_scale": 1 / 64} if stored != dtype else {}
    expected = decoding.expected(implementation, query, key, value, [LENGTH] * 2, **options)
    run = functools.partial(decoding.call, jaxattn.decode_attention, implementation=implementation, **options)
    for junk in (np.nan, np.inf):
        for caches in ((spoil(key, junk), value), (key, spoil(value, junk))):
            out = np.array(run(query, *caches))
            assert not np.isnan(junk) or np.isnan(out[:, 0]).any(-1).all()
            out[:, 0] = expected.exact.out[:, 0]
            expected.check_results(out=out)


@pytest.mark.slow
def test_every_derivative_of_the_fallback():
    """Tangents, second derivatives and the gradient of decoding all come from differentiating `jax.numpy`."""
    arrays = compare.inputs(batch=(1,), q_len=LENGTH, head_dim=8)

    def derivatives(op, *arrays):
        attend = functools.partial(op, mask=SAME, is_causal=False, implementation="xla", precision="highest")
        first = jax.grad(lambda *xs: jnp.square(attend(*xs)).sum(), (0, 1, 2))
        second = jax.grad(lambda *xs: sum(jnp.square(x).sum() for x in first(*xs)), (0, 1, 2))
        return jax.jvp(attend, arrays, arrays)[1], *first(*arrays), *second(*arrays)

    for op in (jaxattn.dot_product_attention, jaxattn.decode_attention):
        run = jax.jit(functools.partial(derivatives, op))
        for found, clean in zip(run(*(spoil(x, np.nan) for x in arrays)), run(*arrays), strict=True):
            assert np.isnan(found[:, SPOILT]).any()
            assert np.isfinite(clean).all()
            compare.assert_same_bits(found[:, CLEAN], clean[:, CLEAN])
