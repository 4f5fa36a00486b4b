"""Inputs for the two prefill forms of MLA, dense and sparse, and their comparison with the oracle.

The oracle gathers nothing. It does plain attention on keys and queries that are joined to their rotary columns,
with the logarithm of how often a query lists each key as a bias.
"""

import jax.numpy as jnp
import numpy as np

import jaxattn
from tests.support import compare


def inputs(*, rotary_dim=64, shared=True, latent=False, seed=0, **sizes):
    """The float arguments by name. `latent` makes the key the value."""
    query, key, value = compare.inputs(seed=seed, **sizes)
    query_pe = compare.normal((*query.shape[:-1], rotary_dim), query.dtype, (seed, 3))
    key_pe = compare.normal((*key.shape[:-2], 1 if shared else key.shape[-2], rotary_dim), query.dtype, (seed, 4))
    return {"query": query, "query_pe": query_pe, "key": key, "key_pe": key_pe, "value": None if latent else value}


def lists(arrays, topk, *, margin=0, seed=0):
    """Random indices. Some repeat, and some lie up to `margin` outside the keys."""
    kv_len, kv_heads = arrays["key"].shape[-3:-1]
    shape = (*arrays["query"].shape[:-2], kv_heads, topk)
    return np.random.default_rng(seed).integers(-margin, kv_len + margin, shape, np.int32)


def _joined(x, rotary):
    return np.concatenate([x, np.broadcast_to(rotary, (*x.shape[:-1], rotary.shape[-1]))], -1)


def _log_counts(indices, kv_len, heads):
    counts = (np.asarray(indices)[..., None] == np.arange(kv_len)).sum(-2)
    with np.errstate(divide="ignore"):
        return np.log(np.swapaxes(counts, -2, -3).repeat(heads // counts.shape[-2], -3))


class _Split:
    """Wraps an oracle on joined columns, and splits its gradients into the main and the rotary columns."""

    def __init__(self, joined, head_dim, shared, latent):
        self._joined, self._form = joined, (head_dim, shared, latent)
        self.out, self.lse, self.score_size = joined.out, joined.lse, joined.score_size

    def gradients(self, **cotangents):
        return self._split(self._joined.gradients(**cotangents))

    def gradient_sizes(self, **cotangents):
        return self._split(self._joined.gradient_sizes(**cotangents))

    def _split(self, x):
        head_dim, shared, latent = self._form
        return x | {
            "query": x["query"][..., :head_dim],
            "query_pe": x["query"][..., head_dim:],
            "key": x["key"][..., :head_dim] + (x["value"] if latent else 0),
            "key_pe": x["key"][..., head_dim:].sum(-2, keepdims=True) if shared else x["key"][..., head_dim:],
        }


class Expected(compare.Expected):
    def __init__(self, query, query_pe, key, key_pe, value, indices=None, *, is_causal=True, **options):
        if indices is not None:
            options["bias"] = _log_counts(indices, key.shape[-3], query.shape[-2])
        operands = _joined(query, query_pe), _joined(key, key_pe), key if value is None else value
        super().__init__(*operands, is_causal=is_causal, **options)
        form = query.shape[-1], key_pe.shape[-2] == 1, value is None
        self.exact, self._plain = _Split(self.exact, *form), _Split(self._plain, *form)


def cotangents_for(arrays):
    value = arrays["key"] if arrays["value"] is None else arrays["value"]
    return compare.cotangents_for(arrays["query"], arrays["key"], value, "out", "lse")


def run(implementation, arguments, cotangents):
    """The results, and the gradients of all float arrays. With `indices` among the arguments the call is sparse."""
    op = jaxattn.sparse_mla_attention if "indices" in arguments else jaxattn.mla_attention

    def call(**given):
        return dict(zip(("out", "lse"), op(**given, implementation=implementation, return_residual=True), strict=True))

    return compare.differentiated(call, arguments)(arguments, cotangents)


def check(implementation, arrays, *, spoiled=None, for_oracle=None, scale=None, **options):
    """Checks one call. `spoiled` replaces arguments and cotangents, by name, for all but the oracle."""
    scale = (arrays["query"].shape[-1] + arrays["query_pe"].shape[-1]) ** -0.5 if scale is None else scale
    arguments, cotangents = {**arrays, "scale": scale, **options}, cotangents_for(arrays)
    given = ({name: (spoiled or {}).get(name, x) for name, x in xs.items()} for xs in (arguments, cotangents))
    results, gradients = run(implementation, *given)
    expected = Expected(**arguments | (for_oracle or {}), implementation=implementation)
    expected.check_results(**results)
    assert gradients.keys() >= {name for name, x in arrays.items() if x is not None}
    assert all(x.dtype == jnp.result_type(arguments[name]) for name, x in gradients.items())
    expected.check_gradients(gradients, cotangents)
    return results, gradients
