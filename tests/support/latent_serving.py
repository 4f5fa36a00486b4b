"""`mla_decode` in its serving forms against the oracle. Every token that no query attends to holds junk.

ServedLatent([100, 0, 7], page_size=16, topk=40, scales=4, sinks=True).check("cuda")
"""

import jax.numpy as jnp
import numpy as np

import jaxattn
from tests.support import compare, decoding


class ServedLatent:
    """`scales` is a count for each token, "scalar", "none" for a float8 latent without any, or None for no float8."""

    def __init__(
        self,
        lengths,
        *,
        capacity=None,
        page_size=None,
        q_len=1,
        heads=16,
        latent_dim=512,
        rotary_dim=64,
        dtype="bfloat16",
        topk=None,
        scales=None,
        sinks=False,
        query_seq_lengths=None,
        lost_pages=0.0,
        seed=0,
    ):
        rng, batch = np.random.default_rng(seed), len(lengths)
        capacity = decoding.capacity_for(lengths, capacity, page_size)
        self.options = {"scale": (latent_dim + rotary_dim) ** -0.5}
        if sinks:
            self.options["sinks"] = compare.normal((heads,), seed=seed, deviation=3)
        if query_seq_lengths is not None:
            self.options["query_seq_lengths"] = np.int32(query_seq_lengths)

        ends = np.clip(lengths, 0, 2**30)[:, None]
        real = np.clip(self.options.get("query_seq_lengths", [q_len]), 0, 2**30)[:, None]
        positions = np.where(np.arange(q_len) < real, ends - real + np.arange(q_len), -1)
        # A query attends to each token so many times.
        self._counts = (np.arange(capacity) <= positions[..., None]).astype(np.int64)
        if topk is not None:
            self.options["indices"] = indices = _indices(rng, np.minimum(positions, capacity), topk)
            self._counts *= (indices[..., None] == np.arange(capacity)).sum(2)
        is_lost = rng.random((batch, capacity // (page_size or 1))) < (lost_pages if page_size else 0)
        is_in_pool = ~is_lost.repeat(page_size or 1, 1)
        self._counts *= is_in_pool[:, None]

        latent, key_pe = (compare.normal((batch, capacity, d), dtype, seed + d) for d in (latent_dim, rotary_dim))
        stored = [latent, key_pe]
        if scales is not None:
            latent, stored[0], factors = _quantized(rng, latent, scales)
            stored += [factors] * isinstance(scales, int)
            self.options |= {"latent_scale": factors} if scales == "scalar" else {}
        # Without indices, a token that only causality hides is read too.
        is_read = self._counts.any(1) if topk else (np.arange(capacity) < ends) & is_in_pool
        stored = [np.where(is_read[..., None], x, np.array(np.nan, x.dtype)) for x in stored]
        stored, table = decoding.stored(stored, lengths, page_size)
        self.options |= {"latent_scale": stored[2]} if isinstance(scales, int) else {}
        if page_size:
            wild = np.append(decoding.WILD_ENTRIES, np.int32(len(stored[0])))
            self.options["page_table"] = np.where(is_lost, np.resize(wild, table.shape), table)

        queries = [compare.normal((batch, q_len, heads, d), dtype, seed + d + 1) for d in (latent_dim, rotary_dim)]
        self._dense = np.concatenate(queries, -1), np.concatenate([latent, key_pe], -1), latent
        queries[0][np.broadcast_to(np.arange(q_len) >= real, (batch, q_len))] = np.nan
        self.arrays = (*queries, *stored[:2], np.int32(lengths))

    def check(self, implementation, **options):
        every = {**self.options, **options, "implementation": implementation, "return_residual": True}
        out, lse = decoding.call(jaxattn.mla_decode, *self.arrays, **every)
        self.check_results(implementation, out, lse, **options)
        return out, lse

    def check_results(self, implementation, out, lse, *, output_scale=1, num_splits=None, **options):
        """The oracle copies the keys for every head. So it gets one head, with a query for each of ours."""
        query, key, value = self._dense
        batch, q_len, heads, _ = query.shape
        with np.errstate(divide="ignore"):
            bias = np.log(self._counts).repeat(heads, 1)
        if "sinks" in self.options:  # A sink is one more key, of zeros.
            key, value = (np.concatenate([x, np.zeros_like(x[:, :1])], 1) for x in (key, value))
            sinks = np.broadcast_to(np.tile(self.options["sinks"], q_len)[:, None], (batch, q_len * heads, 1))
            bias = np.concatenate([bias, sinks], -1)
        compare.Expected(
            query.reshape(batch, q_len * heads, 1, -1),
            key[:, :, None],
            value[:, :, None].astype(np.float64) * output_scale,
            bias=bias[:, None].astype(np.float32),
            implementation=implementation,
            **{"scale": self.options["scale"], **options},
        ).check_results(out=out.reshape(batch, q_len * heads, 1, -1), lse=lse.reshape(batch, -1, 1))


def _indices(rng, positions, topk):
    """Lists with repeats, with entries past the query's position and wild ones among them, and some that end in -1."""
    shape = (*positions.shape, topk)
    indices = rng.integers(0, np.maximum(positions[..., None], 0) + 4, shape)
    is_wild = rng.random(shape) < 0.1 * (np.arange(topk) % 256 < 128)
    indices = np.where(is_wild, rng.choice(decoding.WILD_ENTRIES, shape), indices)
    used = np.where(np.arange(positions.size).reshape(positions.shape) % 3 == 2, topk // 3, topk)
    return np.where(np.arange(topk) < used[..., None], indices, -1).astype(np.int32)


def _quantized(rng, latent, scales):
    """Returns a latent of about this size as it must be read, then its float8 values and their scales."""
    shape = (*latent.shape[:2], scales) if isinstance(scales, int) else ()
    factors = np.array(1 if scales == "none" else 2 ** rng.uniform(-7, -5, shape) * rng.choice([-1, 1], shape), "f4")
    values = (latent.astype("f4") * (1 if scales == "none" else 64)).clip(-448, 448).astype(jnp.float8_e4m3fn)
    each = factors.repeat(latent.shape[-1] // scales, -1) if shape else factors
    return (values.astype("f4") * each).astype(latent.dtype), values, factors
