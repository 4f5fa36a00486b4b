"""The comparison of `ring_attention` with the oracle."""

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxattn
from tests.support import compare
from tests.support.meshes import AUTO, mesh_of
from tests.support.plain import jit

BY_SEQUENCE = P(None, "x")


def check(implementation, layout, shards, query, key, value, segment_ids=None, shared=None, for_oracle=None, **options):
    """Checks results and gradients. With too few devices, `vmap` stands in for the mesh and one GPU runs every step."""
    shared = shared or {}
    cotangents = compare.cotangents_for(query, key, value, "out", "lse")

    def local(floats, segment_ids, cotangents, shared):
        def attend(floats, shared):
            ring = {"axis_name": "x", "layout": layout, "implementation": implementation, "return_residual": True}
            out, lse = jaxattn.ring_attention(**floats, **shared, segment_ids=segment_ids, **ring, **options)
            return {"out": out, "lse": lse}

        results, pullback = jax.vjp(attend, floats, shared)
        return results, *pullback(cotangents)

    def by_vmap(*args):
        parts = jax.tree.map(lambda x: x.reshape(len(x), shards, -1, *x.shape[2:]), args[:-1])
        *split, summed = jax.vmap(local, (1, 1, 1, None), (1, 1, 0), axis_name="x")(*parts, args[-1])
        return *jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), split), jax.tree.map(lambda x: x.sum(0), summed)

    def reordered(reorder, tree):
        return jax.tree.map(lambda x: reorder(np.asarray(x), shards, 1), tree) if layout == "zigzag" else tree

    specs = {"in_specs": (*[BY_SEQUENCE] * 3, P()), "out_specs": (BY_SEQUENCE, BY_SEQUENCE, P())}
    run = by_vmap if jax.device_count() < shards else jax.shard_map(local, mesh=mesh_of(AUTO, (shards, 1)), **specs)
    split = reordered(jaxattn.zigzag, ({"query": query, "key": key, "value": value}, segment_ids, cotangents))
    *split, summed = jit(run)(*split, shared)
    results, gradients = reordered(jaxattn.unzigzag, split)
    options = options | shared | (for_oracle or {})
    expected = compare.Expected(query, key, value, implementation=implementation, segment_ids=segment_ids, **options)
    expected.check_results(**results)
    expected.check_gradients(gradients | summed, cotangents)
