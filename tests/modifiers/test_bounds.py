"""The intervals by which the pre-pass classifies a `mask_mod`'s blocks hold every value, and are usually tight."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn._mods import emit
from tests.modifiers import test_emit

BOXES, SIDE = 96, 12
KERNEL = """
KERNEL(%(threads)d, 1) evaluate(PARAMS(Params) p) {
  for (int box = thread_index() / 4; box < %(boxes)d; box += %(threads)d / 4) {
    const int* c = p.counters + 8 * box;
    Bounds* out = reinterpret_cast<Bounds*>(p.out) + box;
    const Bounds b = {c[0], c[1]}, h = {c[2], c[3]}, q = {c[4], c[5]}, k = {c[6], c[7]};
    const auto put = [&](int number, Bounds x) {
      if (lane_index() %% 4 == 0) out[number * %(boxes)d] = x;
    };
    %(calls)s
  }
}
"""


def bounds_and_extremes(functions, boxes):
    """The emitted bounds and the true extremes, both `[functions, BOXES, 2]`.

    A box has the lowest and highest batch index, head, query and key.
    """
    calls = "".join(f"put({i}, case{i}::mask_mod_bounds<4>(p, b, h, q, k));" for i in range(len(functions)))
    main = KERNEL % {"threads": test_emit.POINTS, "boxes": BOXES, "calls": calls}
    arguments, out = (np.zeros(1, np.float32), boxes.astype(np.int32)), np.zeros((len(functions), BOXES, 4), np.int32)
    scalars = test_emit.SCALARS[1:]
    found = test_emit.launch(functions, scalars, lambda *x: emit.mask_mod_code(*x).bounds, main, arguments, out)

    steps = np.stack(np.broadcast_arrays(0, 0, *np.indices((SIDE, SIDE))), -1).reshape(-1, 4)
    counters = np.minimum(boxes[:, None, :, 0] + steps, boxes[:, None, :, 1]).astype(np.int32)
    every = jax.jit(jax.vmap(jax.vmap(lambda x: [fn(*x) for fn in functions])))
    values = np.stack([np.asarray(x, np.int64) for x in every(jax.device_put(counters, jax.devices("cpu")[0]))])
    return np.ascontiguousarray(found).view(np.int64), np.stack([values.min(-1), values.max(-1)], -1)


def assert_bounded(expressions, seed=0):
    rng = np.random.default_rng(seed)
    low = rng.integers(-30, 30, (BOXES, 4))
    boxes = np.stack([low, low + rng.integers(0, SIDE, (BOXES, 4)) * [0, 0, 1, 1]], -1)
    named = test_emit.functions_of(expressions)
    functions = [lambda b, h, p, j, fn=fn: fn((p + h) / 8, b, h, p, j) for fn in named.values()]
    for text, found, extremes in zip(named, *bounds_and_extremes(functions, boxes), strict=True):
        assert (found[:, 0] <= extremes[:, 0]).all() and (found[:, 1] >= extremes[:, 1]).all(), text


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(1, 3))])
@pytest.mark.parametrize("kind", ["I", "B"])
def test_random_expressions(kind, seed):
    rng = random.Random(seed)
    assert_bounded([test_emit.expression(rng, kind, 4) for _ in range(40)], seed)


def test_overflow_and_narrow_types():
    expressions = [
        *("p * 2**27", "p + (2**31 - 9)", "-(p * 0 + -(2**31))", "abs(p - (2**31 - 20) - 20)", "p * j", "p * p * p"),
        *("(p * 9).astype('int8')", "p.astype('uint8') >> 1", "p.astype('uint32') * j.astype('uint32')", "p >> h"),
        *("lax.shift_right_arithmetic(p.astype('uint8'), np.uint8(1))", "p.astype('uint32') // 3", "p.astype(bool)"),
        *("lax.div(p, h)", "lax.rem(p, h)", "lax.rem(p, 5)", "jnp.sign(p)", "-p.astype('uint16')", "~p", "p & 5"),
        *("jnp.take(INTEGERS, p)", "INTEGERS.astype('int8')[p + j]", "(INTEGERS > 0)[p]", "(INTEGERS % 4)[p % 18]"),
        *("INTEGERS.astype('uint32')[j]", "jnp.arange(3000)[p * 99]", "(p < j) + (p < h)", "(p < j) > (p < h)"),
    ]
    assert_bounded(expressions)


def test_usual_masks_are_settled_wherever_they_are_all_true_or_all_false():
    ids, prefixes = jnp.arange(2 * 200).reshape(2, 200) // 48, jnp.array([30, 100])
    functions = [
        lambda b, h, p, j: j <= p,
        lambda b, h, p, j: abs(p - j) < 40,
        lambda b, h, p, j: (j < prefixes[b]) | (j <= p),
        lambda b, h, p, j: (ids[b, p] == ids[b, j]) & (j <= p),
        lambda b, h, p, j: jnp.take(ids[0], p) == jnp.take(ids[0], j),
        lambda b, h, p, j: p // 48 >= j // 48,
        lambda b, h, p, j: p % 48 >= j % 48,
    ]
    low = np.random.default_rng(0).integers([0, 0, 1, 1], [2, 1, 16, 16], (BOXES, 4)) * [1, 1, SIDE, SIDE]
    found, extremes = bounds_and_extremes(functions, np.stack([low, low + np.array([0, 0, SIDE - 1, SIDE - 1])], -1))
    np.testing.assert_array_equal(found, extremes)
