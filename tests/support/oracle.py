"""Plain attention in NumPy, with gradients derived by hand. It shares no code with jaxattn.

In float64 it is the reference. In any other `Arithmetic` it shows how much error that arithmetic costs by itself.
"""

import dataclasses
import functools

import ml_dtypes
import numpy as np


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """A program that keeps its arrays in the dtype `name`, or in float32 with "tf32" matmuls."""

    name: str

    @property
    def eps(self):
        return 2.0**-10 if self.name == "tf32" else float(ml_dtypes.finfo(self.name).eps)

    def widen(self, x):
        return np.asarray(x).astype(np.float64 if self.name == "float64" else np.float32)

    def store(self, x):
        return self.widen(x if self.name == "tf32" else x.astype(self.name))

    def matmul(self, a, b):
        if self.name == "tf32":
            a, b = (((self.widen(x).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for x in (a, b))
        return self.store(a @ b)


def _transpose(x):
    return np.swapaxes(x, -1, -2)


def _sum_to(x, shape):
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(i for i, size in enumerate(padded) if size == 1), keepdims=True).reshape(shape)


class Attention:
    """Takes `dot_product_attention`'s arguments, and holds `out`, `lse`, `max_logit` and `weights`.

    Modifiers get whole arrays. `score_mod_slope` is the derivative of `score_mod` in the score, with the same
    arguments. `dropout_keeps` is the dropout mask, which only the implementation can choose.
    """

    def __init__(
        self,
        query,
        key,
        value,
        bias=None,
        mask=None,
        *,
        scale=None,
        is_causal=False,
        query_seq_lengths=None,
        key_value_seq_lengths=None,
        local_window_size=None,
        q_offset=0,
        segment_ids=None,
        block_mask=None,
        block_size=128,
        soft_cap=None,
        sinks=None,
        score_mod=None,
        score_mod_slope=None,
        mask_mod=None,
        dropout_rate=0.0,
        dropout_keeps=True,
        arithmetic="float64",
    ):
        self._math = math = Arithmetic(arithmetic)
        *batch, q_len, heads, head_dim = query.shape
        kv_len, self._kv_heads = key.shape[-3:-1]
        self._shapes = {name: np.shape(x) for name, x in (("bias", bias), ("sinks", sinks)) if x is not None}

        def per_sequence(x, default):
            return np.asarray(default if x is None else x).astype(np.int64)[..., None, None, None]

        i, j = np.arange(q_len)[:, None], np.arange(kv_len)
        q_lengths = per_sequence(query_seq_lengths, q_len).clip(0, 2**30)
        kv_lengths = per_sequence(key_value_seq_lengths, kv_len).clip(0, 2**30)
        p = i + (kv_lengths - q_lengths if isinstance(q_offset, str) else per_sequence(q_offset, 0))
        counters = (per_sequence(np.arange(np.prod(batch)).reshape(batch), 0), np.arange(heads)[:, None, None], p, j)
        self._real_rows = i < q_lengths

        tests = [self._real_rows, j < kv_lengths]
        left, right = local_window_size if isinstance(local_window_size, tuple) else (local_window_size,) * 2
        tests += [j <= p] if is_causal else []
        tests += [] if left is None or left < 0 else [j >= p - int(left)]
        tests += [] if right is None or right < 0 else [j <= p + int(right)]
        if block_mask is not None:
            rows, columns = block_size if isinstance(block_size, tuple) else (block_size,) * 2
            table = np.array(block_mask, ndmin=2) != 0
            tests.append(table[..., i // rows % table.shape[-2], j // columns % table.shape[-1]])
        tests += [] if mask is None else [np.asarray(mask) != 0]
        tests += [] if mask_mod is None else [mask_mod(*counters)]
        if segment_ids is not None:
            q_ids, kv_ids = map(np.asarray, segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2)
            tests.append(q_ids[..., None, :, None] == kv_ids[..., None, None, :])
        visible = functools.reduce(np.logical_and, tests)

        def by_head(x, real):
            return np.where(real, np.swapaxes(math.widen(x), -2, -3).repeat(heads // x.shape[-2], -3), 0)

        self._as_query = functools.partial(by_head, real=self._real_rows)
        self._as_key = functools.partial(by_head, real=j[:, None] < kv_lengths)
        self._q, self._k, self._v = self._as_query(query), self._as_key(key), self._as_key(value)
        self._scale = head_dim**-0.5 if scale is None else float(scale)
        self._qk = math.matmul(self._q, _transpose(self._k))
        scores, self._slope = math.store(self._scale * self._qk), 1.0
        self._by_cap = 0.0
        if soft_cap := float(soft_cap or 0):
            squashed = np.tanh(scores / soft_cap)
            self._by_cap = squashed - scores / soft_cap * (1 - squashed**2)
            scores, self._slope = math.store(soft_cap * squashed), 1 - squashed**2
        if score_mod is not None:
            slope = math.widen(score_mod_slope(scores, *counters))
            self._slope, self._by_cap = self._slope * slope, self._by_cap * slope
            scores = math.store(score_mod(scores, *counters))
        if bias is not None:
            scores = scores + math.widen(bias)
        scores = np.where(visible, scores, -np.inf)
        self.max_logit = scores.max((-1, -2), initial=-np.inf)

        sink = math.widen(-np.inf if sinks is None else sinks)[..., None, None]
        row_max = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
        self._empty_rows = np.isneginf(row_max)
        shift = np.where(self._empty_rows, 0, row_max)
        exps, sink_exp = np.exp(scores - shift), np.exp(sink - shift)
        row_sum = np.where(self._empty_rows, 1, exps.sum(-1, keepdims=True) + sink_exp)
        self._sink_weight = sink_exp / row_sum
        self._kept = math.widen(np.asarray(dropout_keeps) / (1 - dropout_rate))
        self._softmax = exps / row_sum
        self.weights = math.store(self._softmax)
        self.lse = _transpose((row_max + np.log(row_sum))[..., 0])
        self.out = np.swapaxes(math.matmul(math.store(self.weights * self._kept), self._v), -2, -3)

    def score_size(self):
        """How large a score and its row's `lse` would be together if none of their addends cancelled."""
        scores = abs(self._scale) * (abs(self._q) @ _transpose(abs(self._k))) * np.maximum(abs(self._slope), 1)
        return scores.max(initial=0) + abs(self.lse[np.isfinite(self.lse)]).max(initial=0)

    def gradients(self, out, lse=None, weights=None):
        """The gradients by argument name, given the results' cotangents. "scores" is dS, taken after `score_mod`."""
        math = self._math
        d_out, d_lse, d_given = self._cotangents(out, lse, weights)
        d_weights = math.matmul(d_out, _transpose(self._v)) * self._kept + d_given
        shared = d_lse - (self.weights * d_weights).sum(-1, keepdims=True)
        return self._pull_back(math.store(self.weights * (d_weights + shared)), shared, d_out, lambda x: x)

    def gradient_sizes(self, out, lse=None, weights=None):
        """How large each gradient would be if none of its addends cancelled."""
        d_out, d_lse, d_given = self._cotangents(out, lse, weights)
        d_weights = np.sqrt(d_out**2 @ _transpose(self._v) ** 2) * self._kept + abs(d_given)
        shared = abs(d_lse) + (self.weights * d_weights).sum(-1, keepdims=True)
        return self._pull_back(self.weights * (d_weights + shared), shared, d_out, abs)

    def tangents(self, query=None, key=None, value=None, bias=0.0, scale=0.0, soft_cap=0.0, sinks=0.0):
        """The tangents of `out` and `lse`, given those of arguments. `size` is that of the addends of lse's."""
        math = self._math
        d_q = 0 * self._q if query is None else self._as_query(query)
        d_k, d_v = (0 * x if d is None else self._as_key(d) for x, d in ((self._k, key), (self._v, value)))
        d_qk = math.store(math.matmul(d_q, _transpose(self._k)) + math.matmul(self._q, _transpose(d_k)))
        d_scaled = math.store(self._scale * d_qk + float(scale) * self._qk)
        d_scores = self._slope * d_scaled + self._by_cap * float(soft_cap) + math.widen(bias)
        weighted = np.where(self._softmax == 0, 0, self._softmax * d_scores)
        from_sink = np.where(self._real_rows, self._sink_weight * math.widen(sinks)[..., None, None], 0)
        d_lse = weighted.sum(-1, keepdims=True) + from_sink
        d_weights = math.store((weighted - self._softmax * d_lse) * self._kept)
        d_out = math.store(math.matmul(d_weights, self._v) + math.matmul(math.store(self.weights * self._kept), d_v))
        size = (abs(weighted).sum(-1, keepdims=True) + abs(from_sink)).max(initial=0)
        return {"out": np.swapaxes(d_out, -2, -3), "lse": _transpose(d_lse[..., 0]), "size": size}

    def _cotangents(self, out, lse, weights):
        widen, counts = self._math.widen, self._real_rows & ~self._empty_rows
        d_lse = 0 if lse is None else np.where(counts, _transpose(widen(lse))[..., None], 0)
        return np.where(counts, np.swapaxes(widen(out), -2, -3), 0), d_lse, 0 if weights is None else widen(weights)

    def _pull_back(self, d_scores, shared, d_out, signed):
        math = self._math

        def by_kv_head(x):
            grouped = x.reshape(*x.shape[:-3], self._kv_heads, x.shape[-3] // self._kv_heads, *x.shape[-2:])
            return np.swapaxes(math.store(grouped.sum(-3)), -2, -3)

        d_scaled = d_scores * signed(self._slope)
        d_qk = math.store(d_scaled * signed(self._scale))
        gradients = {
            "query": np.swapaxes(math.matmul(d_qk, signed(self._k)), -2, -3),
            "key": by_kv_head(math.matmul(_transpose(d_qk), signed(self._q))),
            "value": by_kv_head(math.matmul(_transpose(math.store(self.weights * self._kept)), signed(d_out))),
            "scale": (d_scaled * signed(self._qk)).sum(),
            "soft_cap": (d_scores * signed(self._by_cap)).sum(),
            "scores": d_scores,
        }
        addends = {"bias": d_scores, "sinks": (self._sink_weight * shared).sum((-1, -2))}
        return gradients | {name: _sum_to(addends[name], shape) for name, shape in self._shapes.items()}
