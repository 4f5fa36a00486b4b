"""Seeded inputs, and the comparison of results and gradients with the oracle.

The rule: a result's error may be 2 times, and a gradient's 3 times, that of plain attention computed in the same
dtype, plus one rounding. Errors are the largest over an array.

    query, key, value = inputs(batch=(2,), q_len=63, kv_len=129, dtype="bfloat16")
    check("cuda", query, key, value, is_causal=True)                      # Results and gradients of one call.
    Expected(query, key, value, is_causal=True).check_results(out=out)    # Results obtained in any other way.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from tests import support
from tests.support import oracle

_NOT_FOR_THE_ORACLE = ("precision", "deterministic_grad", "dropout_rng", "dropout_broadcast", "return_residual")
_FLOAT64_ERROR = 1e-13  # The oracle is no more exact than what it judges.
_near_misses = None


def normal(shape, dtype="float32", seed=0, deviation=1.0):
    return np.asarray(deviation * np.random.default_rng(seed).standard_normal(shape)).astype(jnp.dtype(dtype))


def inputs(
    *, batch=(2,), q_len=37, kv_len=None, heads=4, kv_heads=2, head_dim=64, value_dim=None, dtype="float32", seed=0
):
    """Query, key and value, as NumPy arrays."""
    kv_len = q_len if kv_len is None else kv_len
    value_dim = head_dim if value_dim is None else value_dim
    shapes = [(q_len, heads, head_dim), (kv_len, kv_heads, head_dim), (kv_len, kv_heads, value_dim)]
    return tuple(normal((*batch, *shape), dtype, (seed, i)) for i, shape in enumerate(shapes))


def ramp(q_len, kv_len, dtype, *, batch=1, heads=1, kv_heads=None, head_dim=64, value_dim=None):
    """Zero queries and keys, and `value[j] = j + 1`: an output is the mean of the visible `j + 1`."""
    kv_shape = (batch, kv_len, kv_heads or heads)
    value = jnp.broadcast_to(jnp.arange(1, kv_len + 1, dtype=dtype)[:, None, None], (*kv_shape, value_dim or head_dim))
    return jnp.zeros((batch, q_len, heads, head_dim), dtype), jnp.zeros((*kv_shape, head_dim), dtype), value


def dropout_keeps(scores, **options):
    """The dropout mask of a call with scores of shape `[..., H, T, S]`, read from "xla" with one-hot values."""
    *batch, heads, q_len, kv_len = scores
    query, key = np.zeros((*batch, q_len, heads, 1), np.float32), np.zeros((*batch, kv_len, 1, 1), np.float32)
    value = np.broadcast_to(np.eye(kv_len, dtype=np.float32)[:, None], (*batch, kv_len, 1, kv_len))
    options = {
        name: x for name, x in options.items() if name.startswith("dropout") or name.endswith(("offset", "lengths"))
    }
    out = jaxattn.dot_product_attention(query, key, value, **options, implementation="xla")
    return np.asarray(out).swapaxes(-2, -3) > 0


def largest(x):
    return float(np.max(np.abs(x), initial=0))


def assert_within(actual, exact, allowed, name="array"):
    """Infinities must match exactly, and NaN never passes."""
    actual, exact = np.asarray(actual).astype(np.float64), np.asarray(exact)
    assert actual.shape == exact.shape, f"{name} has shape {actual.shape}, not {exact.shape}"
    with np.errstate(invalid="ignore"):
        errors = np.where(actual == exact, 0, np.abs(actual - exact))
    if not (errors <= allowed).all():
        at = tuple(map(int, np.unravel_index(np.argmax(errors), errors.shape)))
        wrong = np.sum(~(errors <= allowed))
        raise AssertionError(
            f"{name}{list(at)} is {actual[at]}, not {exact[at]} within {allowed:.3g}; {wrong} of {errors.size} miss"
        )


def assert_rounds_to(actual, exact):
    """Compares with values known exactly, which broadcast. It allows two roundings in the array's dtype, or TF32."""
    name = "tf32" if actual.dtype == np.float32 and support.has_gpu() else actual.dtype.name
    exact = np.broadcast_to(np.asarray(exact, np.float64), actual.shape)
    assert_within(actual, exact, 2 * oracle.Arithmetic(name).eps * largest(_finite(exact)))


def assert_same_bits(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _finite(x):
    return np.where(np.isfinite(x), x, 0)


@contextlib.contextmanager
def listing_near_misses():
    """Gives a list that collects the misses of the rule which rounding can explain. All others are still raised.

    FlashAttention's backward pass reads two rounded arrays that plain attention does not need: the saved `out` and
    `lse`. And a float32 sum in another order may be several times as far off as NumPy's.
    """
    global _near_misses
    _near_misses = []
    try:
        yield _near_misses
    finally:
        _near_misses = None


class Expected:
    """The oracle's answer to a call, given its arguments, and the errors allowed."""

    def __init__(self, query, key, value, *, implementation="xla", **options):
        name = query.dtype.name
        on_tensor_cores = implementation.startswith("cuda") or support.has_gpu()
        if name == "float32" and on_tensor_cores and options.get("precision") != "highest":
            name = "tf32"
        self.dtype, self._eps = query.dtype, oracle.Arithmetic(name).eps
        self._largest_value = largest(_finite(np.asarray(value, np.float64)))
        options = {name: x for name, x in options.items() if name not in _NOT_FOR_THE_ORACLE}
        self.exact = oracle.Attention(query, key, value, **options)
        self._plain = oracle.Attention(query, key, value, **options, arithmetic=name)
        # Scores are summed in float32 whatever the inputs' dtype, and lse must show it.
        # Only the soft cap of bfloat16 is coarser, with a tanh of 11 bits.
        lse_is_finer = query.dtype.itemsize == 2 and not (name == "bfloat16" and options.get("soft_cap"))
        self._plain_for_lse = (
            oracle.Attention(query, key, value, **options, arithmetic="float32") if lse_is_finer else self._plain
        )

    def check_results(self, **results):
        """Takes any of `out`, `lse`, `max_logit` and `weights`."""
        for name, actual in results.items():
            exact = getattr(self.exact, name)
            if name in ("lse", "max_logit"):
                assert actual.dtype == ("float64" if self.dtype == np.float64 else "float32")
                # It is the sum of a score and a logarithm, each rounded on its way to base 2 and back.
                rounding = 8 * np.finfo(actual.dtype).eps * max(largest(_finite(exact)), 1)
            else:
                assert actual.dtype == self.dtype
                rounding = self._rounding(exact, actual.dtype)
            plain = getattr(self._plain_for_lse if name in ("lse", "max_logit") else self._plain, name)
            allowed = 2 * largest(_finite(plain) - _finite(exact)) + rounding
            self._judge(actual, exact, allowed, name, size=self._largest_value if name == "out" else 1)

    def check_gradients(self, gradients, cotangents):
        """`gradients` are by argument name, and `cotangents` by result name."""
        exact, plain = self.exact.gradients(**cotangents), self._plain.gradients(**cotangents)
        sizes = self.exact.gradient_sizes(**cotangents)
        for name, actual in gradients.items():
            allowed = 3 * largest(plain[name] - exact[name]) + self._rounding(exact[name], actual.dtype)
            # Where addends cancel, or the array has only a few elements, plain attention may be exact by luck.
            if actual.size <= 16 or largest(exact[name]) < 0.01 * largest(sizes[name]):
                allowed += self._rounding(sizes[name], self.dtype)
            self._judge(actual, exact[name], allowed, f"gradient of {name}", largest(sizes[name]), self._eps / 2)

    def _judge(self, actual, exact, allowed, name, size, out_error=0):
        """`size` is what a relative error in the probabilities or in `out` is multiplied by."""
        try:
            assert_within(actual, exact, allowed, name)
        except AssertionError as miss:
            if _near_misses is None:
                raise
            probability_error = np.finfo(np.float32).eps * (1 + self.exact.score_size())
            assert_within(actual, exact, allowed + (probability_error + out_error) * size, name)
            _near_misses.append(str(miss))

    def _rounding(self, x, dtype):
        eps = max(self._eps, float(jnp.finfo(dtype).eps), _FLOAT64_ERROR)
        return eps * largest(x) + float(jnp.finfo(dtype).smallest_subnormal)


def is_array(x):
    return all(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(x) or [None])


def differentiated(fn, arguments):
    """A function of arguments like these and of cotangents, which gives `fn`'s results and its float arrays' gradients.

    It runs under jit. Arrays are traced, and all other arguments are fixed.
    """
    traced = [name for name, x in arguments.items() if is_array(x)]
    floats = [name for name in traced if jnp.issubdtype(getattr(arguments[name], "dtype", int), jnp.floating)]

    @jax.jit
    def run(arrays, cotangents):
        results, pullback = jax.vjp(lambda xs: fn(**arguments | arrays | xs), {name: arrays[name] for name in floats})
        return results, pullback(cotangents)[0]

    return lambda given, cotangents: run({name: given[name] for name in traced}, cotangents)


def cotangents_for(query, key, value, *names):
    *batch, q_len, heads, _ = query.shape
    kinds = {
        "out": ((*batch, q_len, heads, value.shape[-1]), query.dtype),
        "lse": ((*batch, q_len, heads), "float64" if query.dtype == np.float64 else "float32"),
        "max_logit": ((*batch, heads), "float64" if query.dtype == np.float64 else "float32"),
        "weights": ((*batch, heads, q_len, key.shape[-3]), query.dtype),
    }
    return {name: normal(*kinds[name], seed=100 + i) for i, name in enumerate(names)}


def check(
    implementation,
    query,
    key,
    value,
    *,
    for_oracle=None,
    cotangents=None,
    return_residual=True,
    return_max_logit=False,
    **options,
):
    """Checks one `dot_product_attention` call: its results, and the gradients of all its float arrays.

    Arrays among the options are traced; all else is static. `for_oracle` adds or replaces options for the oracle.
    """
    names = ("out", *["lse"] * return_residual, *["max_logit"] * return_max_logit)
    flags = {"return_residual": return_residual, "return_max_logit": return_max_logit}

    def call(**arguments):
        return dict(zip(names, jax.tree.leaves(support.bind(implementation)(**arguments, **flags)), strict=True))

    cotangents = cotangents or cotangents_for(query, key, value, *names)
    return _check(call, implementation, {"query": query, "key": key, "value": value, **options}, cotangents, for_oracle)


def check_weights(implementation, query, key, value, *, results=("out", "weights"), **options):
    """Checks one `attention_with_weights` call as `check` does, using only the named results."""

    def call(**arguments):
        out, weights = jaxattn.attention_with_weights(**arguments, implementation=implementation)
        return {name: {"out": out, "weights": weights}[name] for name in results}

    cotangents = cotangents_for(query, key, value, *results)
    return _check(call, implementation, {"query": query, "key": key, "value": value, **options}, cotangents)


def _check(call, implementation, arguments, cotangents, for_oracle=None):
    results, gradients = differentiated(call, arguments)(arguments, cotangents)
    expected = Expected(**arguments | (for_oracle or {}), implementation=implementation)
    expected.check_results(**results)
    assert {name: x.dtype for name, x in gradients.items()} == {name: arguments[name].dtype for name in gradients}
    moving = {name: x for name, x in cotangents.items() if name != "max_logit"}
    expected.check_gradients(gradients, {"out": np.zeros_like(expected.exact.out)} | moving)
    return results, gradients
