"""One small, valid call of each public op, for the tests that hold every op to the same rule.

Where an op allows it, some query sees no key, so that `lse` is minus infinity there.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from jaxattn import gguf
from tests.support import compare, quants


@dataclasses.dataclass(frozen=True)
class Op:
    function: Callable
    """It takes the arrays by name, and `implementation`."""
    axes: dict[str, str]
    """Each array's shape, in which `b` is the batch, `t` the queries, `s` the keys and `p` the pages."""

    def arrays(self, dtype="float32", *, b=2, t=4, s=8, p=5):
        sizes = {"b": b, "t": t, "s": s, "p": p}
        shapes = {name: [sizes.get(x) or int(x) for x in axes.split()] for name, axes in self.axes.items()}
        return {name: _array(name, shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}

    def forward(self, implementation):
        return lambda arrays: self.function(**arrays, implementation=implementation)


def with_gradients(forward):
    """Makes `forward` also give the gradients of the float arrays, for a cotangent equal to the result."""

    def run(arrays):
        floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        out, pullback = jax.vjp(lambda moving: forward(arrays | moving), floats)
        return out, pullback(out)[0]

    return run


def _array(name, shape, dtype, seed):
    rng = np.random.default_rng(seed)
    if name.endswith("lengths") or name == "start":
        return np.resize(np.int32([3, 0, 2]), shape)
    if name in ("page_table", "indices", "segment_ids", "mask"):
        values = rng.integers(0, 2 if name in ("segment_ids", "mask") else 4, shape, np.int32)
        return np.where(np.arange(shape[1])[:, None, None] == 1, -1, values) if name == "indices" else values
    if name == "dropout_rng":
        return np.uint32([0, 7])
    x = compare.normal(shape, "float32" if name in ("bias", "lses") else dtype, seed)
    if name in ("bias", "lses"):
        x[..., 1, :] = -np.inf
    return x


def _attention(**arguments):
    options = {"is_causal": True, "q_offset": "end", "local_window_size": 5, "soft_cap": 9.0, "dropout_rate": 0.25}
    return jaxattn.dot_product_attention(**arguments, **options, scale=0.1)


def _ring(implementation, **arrays):
    def attend(query, key, value, segment_ids):
        ids = segment_ids, segment_ids - segment_ids  # A query whose id is 1 sees nothing.
        options = {"axis_name": "ring", "is_causal": True, "implementation": implementation}
        return jaxattn.ring_attention(query, key, value, segment_ids=ids, **options)

    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "ring"), jax.P(None, "ring")
    return jax.shard_map(lambda shards: attend(**shards), mesh=mesh, in_specs=spec, out_specs=spec)(arrays)


def _partials(**arguments):
    return jaxattn.merge_attention(*jaxattn.mla_decode_partials(**arguments, scale=0.1, num_splits=3))[0]


def _sparse(**arguments):
    return jaxattn.sparse_mla_attention(**arguments, value=None, scale=0.1, q_offset="end")


def _ragged(**arguments):
    return arguments | {"cu_q_lens": jax.jit(lambda x: jnp.pad(x, (1, 0)).cumsum())(arguments["lengths"])}


def _matmul(x, implementation):
    w = gguf.QuantizedMatrix.from_bytes(quants.random_bytes("Q8_0", (16, 64)), "Q8_0")
    return gguf.matmul(x, w, implementation=implementation)


_QKV = {"query": "b t 4 64", "key": "b s 2 64", "value": "b s 2 64"}
_MASKS = {"bias": "b 1 t s", "mask": "t s"}
_ROTARY = {"query_pe": "b t 4 64", "key_pe": "b s 1 64"}
_LATENT = {"query": "b t 4 64", "query_pe": "b t 4 64", "latent": "b s 64", "key_pe": "b s 64", "lengths": "b"}
_LENGTHS = {"query_seq_lengths": "b", "key_value_seq_lengths": "b"}
_POOLS = {"key_cache": "p 4 2 64", "value_cache": "p 4 2 64", "page_table": "b s"}

WITH_KERNELS = {
    "dot_product_attention": Op(_attention, _QKV | _MASKS | _LENGTHS | {"dropout_rng": "2"}),
    "attention_with_weights": Op(lambda **given: jaxattn.attention_with_weights(**given)[0], _QKV | _MASKS),
    "mla_attention": Op(functools.partial(jaxattn.mla_attention, scale=0.1, q_offset=-1), _QKV | _ROTARY),
    "sparse_mla_attention": Op(_sparse, {"query": "b t 4 128", "key": "b s 1 128", **_ROTARY, "indices": "b t 1 s"}),
    "ring_attention": Op(_ring, {"query": "b 4 4 64", "key": "b 4 2 64", "value": "b 4 2 64", "segment_ids": "b 4"}),
    "decode_attention": Op(
        functools.partial(jaxattn.decode_attention, key_scale=0.5),
        {"query": "b t 4 64", **_POOLS, "lengths": "b"},
    ),
    "ragged_paged_attention": Op(
        lambda **given: jaxattn.ragged_paged_attention(**_ragged(**given)),
        {"query": "t 4 64", **_POOLS, "lengths": "b"},
    ),
    "mla_decode": Op(functools.partial(jaxattn.mla_decode, scale=0.1, output_scale=2), _LATENT),
    "mla_decode_partials": Op(_partials, _LATENT),
    "gguf.matmul": Op(_matmul, {"x": "b 64"}),
}
OPS = WITH_KERNELS | {
    "merge_attention": Op(
        lambda implementation, **given: jaxattn.merge_attention(**given)[0], {"outs": "3 b t 4 8", "lses": "3 b t 4"}
    ),
    "update_cache": Op(
        lambda implementation, **given: jaxattn.update_cache(**given, lengths=2, scale=0.5),
        {"cache": "p 4 2 8", "new": "b t 2 8", "start": "b", "page_table": "b s"},
    ),
    "ragged_update_cache": Op(
        lambda implementation, **given: jaxattn.ragged_update_cache(**_ragged(**given), scale=0.5),
        {"cache": "p 4 2 8", "new": "t 2 8", "lengths": "b", "page_table": "b s"},
    ),
    "zigzag": Op(lambda x, implementation: jaxattn.zigzag(jnp.tile(x, (1, 4)), 2, axis=1), {"x": "b t"}),
}
