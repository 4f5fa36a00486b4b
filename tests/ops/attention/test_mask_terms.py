"""The terms of a `mask_mod` that become segment ids or a sliding window."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._transforms import autodiff
from tests import support
from tests.ops.attention.test_block_mask import transformed
from tests.support import compare

T, S = 70, 90
IDS = np.sort(np.random.default_rng(0).integers(0, 4, (2, 128)), -1).astype(np.int32)
NONE = (None, None)


def inputs(**changes):
    sizes = {"q_len": T, "kv_len": S, "heads": 2, "kv_heads": 1, "head_dim": 8, "dtype": "float32"}
    return compare.inputs(**sizes | changes)


def documents(ids):
    return lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i)


@pytest.fixture
def calls(monkeypatch):
    """Lists each call's window, and whether it has segment ids and a `mask_mod`."""
    found, apply = [], autodiff.apply

    def noting(problem, arrays):
        found.append((problem.window, "q_segments" in arrays, problem.mask_mod is not None))
        return apply(problem, arrays)

    monkeypatch.setattr(autodiff, "apply", noting)
    return found


CASES = {
    "documents": (documents, {"q_offset": 20}, ((None, 0), True, False)),
    "negative positions": (documents, {"q_offset": -5}, ((None, 0), True, False)),
    "swapped": (lambda x: lambda b, h, i, j: x[0, j] == x[1, i] + b, {}, (NONE, True, False)),
    "unsigned": (
        lambda x: lambda b, h, i, j: (-x).astype("u4")[b, i] == (-x).astype("u4")[b, j],
        {},
        (NONE, True, False),
    ),
    "dilated": (lambda x: lambda b, h, i, j: (i % 3 == j % 3) & (i - j < 20), {}, ((19, None), True, False)),
    "twice": (lambda x: lambda b, h, i, j: (x[b, i] == x[b, j]) & (i % 2 == j % 2), {}, (NONE, True, True)),
    "by head": (lambda x: lambda b, h, i, j: x[h, i] == x[h, j], {}, (NONE, False, True)),
    "floats": (lambda x: lambda b, h, i, j: x[b, i] / 2 == x[b, j] / 2, {}, (NONE, False, True)),
    "or": (lambda x: lambda b, h, i, j: (x[b, i] == x[b, j]) | (j <= i), {}, (NONE, False, True)),
    "used again": (lambda x: lambda b, h, i, j: (near := j <= i + 9) & (near ^ (j == 3)), {}, ((None, 9), False, True)),
    "beside ids": (documents, {"segment_ids": (IDS[::-1, :T], IDS[::-1, :S])}, ((None, 0), True, True)),
    "beside a window": (documents, {"local_window_size": (7, 5)}, ((7, 0), True, False)),
    "a window alone": (lambda x: lambda b, h, i, j: (i >= j) & (j + 30 > i), {}, ((29, 0), False, True)),
    "strictly causal": (lambda x: lambda b, h, i, j: j < i, {}, (NONE, False, True)),
    "twice the position": (lambda x: lambda b, h, i, j: j + j <= i + i + 1, {}, (NONE, False, True)),
    "overflow": (lambda x: lambda b, h, i, j: j <= i + (2**31 - 30), {}, (NONE, False, True)),
}


@pytest.mark.parametrize("name", CASES)
def test_what_a_mask_mod_becomes(calls, name):
    make, options, expected = CASES[name]
    arrays = inputs()
    out = jax.jit(lambda ids: jaxattn.dot_product_attention(*arrays, mask_mod=make(ids), **options))(IDS)
    positions = np.ogrid[:2, :2, options.get("q_offset", 0) : T + options.get("q_offset", 0), :S]
    keeps = np.asarray(make(jnp.asarray(IDS))(*(jnp.asarray(x, np.int32) for x in positions)))
    compare.Expected(*arrays, mask=keeps, **options).check_results(out=out)
    assert calls == [expected]


@pytest.mark.parametrize("compares", [operator.le, operator.lt, operator.ge, operator.gt])
def test_each_way_to_write_a_bound(calls, compares):
    arrays = inputs(q_len=6, kv_len=6)
    forms = [lambda i, j, n: (i - j, n), lambda i, j, n: (j + n, i), lambda i, j, n: (n - i, 0 - j)]
    for form, n in itertools.product(forms, (-2, 0, 1)):

        def mask_mod(b, h, i, j, form=form, n=n):
            return compares(*form(i, j, n)) & (j != 4)

        compare.Expected(*arrays, mask_mod=mask_mod).check_results(
            out=jaxattn.dot_product_attention(*arrays, mask_mod=mask_mod)
        )
    assert {window for window, _, _ in calls} > {NONE}


@pytest.mark.metal
@pytest.mark.parametrize("make", [documents, lambda _: lambda b, h, i, j: j <= i], ids=["documents", "causal"])
def test_nan_in_a_later_token_stays_hidden(implementation, make):
    query, key, value = inputs(q_len=S, head_dim=64, dtype="float16")
    mask_mod = make(jnp.zeros_like(IDS))
    attend = jax.jit(lambda q, k, v: jax.vjp(lambda q: support.bind(implementation)(q, k, v, mask_mod=mask_mod), q))
    is_last = (np.arange(S) == S - 1)[:, None, None]
    spoilt = (np.where(is_last, np.nan, x).astype(x.dtype) for x in (key, value))
    (clean, clean_back), (found, found_back) = attend(query, key, value), attend(query, *spoilt)
    for x, y in ((found, clean), (found_back(query)[0], clean_back(query)[0])):
        x, y = (np.asarray(z, np.float64)[:, :-1] for z in (x, y))
        compare.assert_within(x, y, 2**-8 * compare.largest(y))


@pytest.mark.parametrize("how", ["vmap", "shard_map", "explicit"])
def test_documents_under_transformations(calls, how):
    arrays = inputs()
    out = transformed(how, documents, arrays, IDS)
    compare.Expected(*arrays, mask_mod=documents(IDS)).check_results(out=out)
    assert calls == [((None, 0), True, False)]
