"""`score_mod`s that capture learned arrays, with their derivatives by hand, and the check of those arrays' gradients.

    check("cuda", query, key, value, ["distance", "gates"], is_causal=True)

A term reads one array. The modifier multiplies the score by the terms that are gains, and adds the others.
"""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from tests import support
from tests.support import compare

REACH = 400


@dataclasses.dataclass(frozen=True)
class Term:
    shape: Callable
    """The array's shape, from the numbers of sequences and heads."""
    reads: Callable
    """From `numpy` or `jax.numpy` and a modifier's counters, the indices and weights of the elements that it sums."""
    is_gain: bool = False


def _distance(xp, p, j, reach):
    return xp.clip(j - p, -reach, reach) + reach


def _bucket(xp, p, j):
    return xp.asarray(np.sqrt(np.arange(2 * REACH + 1)).astype(np.int32))[_distance(xp, p, j, REACH)]


def _on_a_grid(p, j):
    return (p // 7 - j // 7) % 9, p % 7 - j % 7 + 6


TERMS = {
    "temperature": Term(lambda b, h: (), lambda xp, b, h, p, j: [((), 1)], is_gain=True),
    "slopes": Term(lambda b, h: (h,), lambda xp, b, h, p, j: [((h,), (j - p) / 256)]),
    "distance": Term(lambda b, h: (h, 2 * REACH + 1), lambda xp, b, h, p, j: [((h, _distance(xp, p, j, REACH)), 1)]),
    "clipped": Term(lambda b, h: (b, 41), lambda xp, b, h, p, j: [((b, _distance(xp, p, j, 20)), 1)], is_gain=True),
    "buckets": Term(lambda b, h: (29, h), lambda xp, b, h, p, j: [((_bucket(xp, p, j), h), 1)]),
    "by_query": Term(lambda b, h: (b, 300), lambda xp, b, h, p, j: [((b, p % 300), 1)], is_gain=True),
    "by_key": Term(lambda b, h: (h, 300), lambda xp, b, h, p, j: [((h, j % 300), 1)]),
    "gates": Term(lambda b, h: (b, h, 300), lambda xp, b, h, p, j: [((b, h, p % 300), 1), ((b, h, j % 300), -1)]),
    "grid": Term(lambda b, h: (h, 9, 13), lambda xp, b, h, p, j: [((h, *_on_a_grid(p, j)), 1)]),
}


def arrays_for(names, query, dtype="float32"):
    sizes = math.prod(query.shape[:-3]), query.shape[-2]
    return {name: compare.normal(TERMS[name].shape(*sizes), dtype, seed, 0.5) for seed, name in enumerate(names)}


def _gain_and_sum(xp, arrays, counters):
    """Arrays are widened, so that a narrow one rounds no arithmetic."""
    gains, others = [1], [0]
    for name, x in arrays.items():
        for index, weight in TERMS[name].reads(xp, *counters):
            element = xp.asarray(x)[index].astype("float64" if xp is np else "float32")
            (gains if TERMS[name].is_gain else others).append(element * weight)
    return sum(gains), sum(others)


def score_mod(arrays, xp=jnp):
    def modify(s, *counters):
        gain, added = _gain_and_sum(xp, arrays, counters)
        return s * gain + added

    return modify


class Expected(compare.Expected):
    """Also knows the gradients of the captured `arrays`, by the names of their terms."""

    def __init__(self, arrays, **arguments):
        seen = []

        def slope(s, *counters):
            seen.append((s, *counters))
            return _gain_and_sum(np, arrays, counters)[0]

        super().__init__(**arguments, score_mod=score_mod(arrays, np), score_mod_slope=slope)
        self._arrays, self._arguments = arrays, seen[0]
        # The CUDA kernels sum exactly. Elsewhere the sum is a scatter in float32, as it is for plain attention.
        plain_sums = np.float64 if arguments["implementation"].startswith("cuda") else np.float32
        self.exact.gradients = self._extended(self.exact.gradients, lambda x: x)
        self._plain.gradients = self._extended(self._plain.gradients, lambda x: x, plain_sums)
        self.exact.gradient_sizes = self._extended(self.exact.gradient_sizes, abs)

    def _extended(self, gradients, signed, dtype=np.float64):
        def with_captured(**cotangents):
            found = gradients(**cotangents)
            return found | {name: self._pulled_back(name, found["scores"], signed, dtype) for name in self._arrays}

        return with_captured

    def _pulled_back(self, name, d_scores, signed, dtype):
        s, *counters = self._arguments
        shape = self._arrays[name].shape
        total = np.zeros(math.prod(shape), dtype)
        for index, weight in TERMS[name].reads(np, *counters):
            addends = d_scores * signed(weight * (s if TERMS[name].is_gain else 1))
            flat = np.ravel_multi_index(np.broadcast_arrays(*index), shape) if shape else 0
            np.add.at(total, np.broadcast_to(flat, addends.shape).ravel(), addends.ravel().astype(dtype))
        return total.reshape(shape)


def check(implementation, query, key, value, names, *, table_dtype="float32", for_oracle=None, **options):
    """Checks a call whose `score_mod` has the named terms, as `compare.check` does. Returns the gradients."""
    arrays = arrays_for(names, query, table_dtype)
    arguments = {"query": query, "key": key, "value": value, **options}
    cotangents = compare.cotangents_for(query, key, value, "out", "lse")

    def call(**given):
        modify = score_mod({name: given.pop(name) for name in arrays})
        results = support.bind(implementation)(**given, score_mod=modify, return_residual=True)
        return dict(zip(cotangents, results, strict=True))

    results, gradients = compare.differentiated(call, arguments | arrays)(arguments | arrays, cotangents)
    expected = Expected(arrays, **arguments | (for_oracle or {}), implementation=implementation)
    expected.check_results(**results)
    assert all(gradients[name].dtype == x.dtype for name, x in arrays.items())
    expected.check_gradients(gradients, cotangents)
    return gradients
